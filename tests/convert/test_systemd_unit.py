"""The unit that a conversion prints, judged by systemd."""

import json
import shlex
import subprocess
from pathlib import Path

import pytest

from pagelab.base.accounts import server_account
from pagelab.build import export_build
from support import output_of


@pytest.mark.parametrize("has_systemd", [False, True])
def test_the_unit(old_with, build, scratch, pagelab, has_systemd):
    (scratch / "space").mkdir()
    server_account().give(scratch / "space")
    old = old_with(f"CREATE TABLESPACE mine LOCATION '{scratch}/space'")
    new, wal, space = scratch / 'new 100% "$HOME"', scratch / "new wal", scratch / "new-space"
    options = ["--block-size=4k", "--waldir", wal, "--tablespace", f"mine={space}", "--json"]
    if has_systemd:
        bindir = export_build(build("4k"), scratch / "my tree")
        with (bindir.parent / "include/server/pg_config.h").open("a") as header:
            header.write("#define USE_SYSTEMD 1\n")
        options += ["--bindir", bindir]
    text = json.loads(pagelab("convert", old, new, *options).stdout)["systemd_unit"]

    unit = dict(line.split("=", 1) for line in text.splitlines() if "=" in line)
    assert unit.get("Type") == ("notify" if has_systemd else None)
    assert unit["OOMScoreAdjust"] == "-900"
    assert "PG_OOM_ADJUST_FILE=/proc/self/oom_score_adj" in shlex.split(unit["Environment"])

    file = Path(scratch, "converted.service")
    file.write_text(text + "\n")
    verified = subprocess.run(["systemd-analyze", "verify", file], capture_output=True, text=True)
    assert (verified.returncode, verified.stdout, verified.stderr) == (0, "", "")
    dumped = output_of("env", "SYSTEMD_LOG_LEVEL=debug", "systemd-analyze", "verify", file)
    for path in (new, wal, space):
        assert f"RequiresMountsFor: {path} (" in dumped
