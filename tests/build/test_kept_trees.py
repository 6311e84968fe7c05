"""A build from a kept tree, or from another size's objects, must be the build that a clean tree gives."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from pagelab.base.home import cache_directory
from pagelab.build.builder import ensure_build, ensure_draft
from pagelab.build.layouts.relink import Relinking
from pagelab.build.spec import parse_spec
from pagelab.errors import BuildFailed, Refused
from pagelab.registry.builds import list_builds
from support import MINIATURE, PAGELAB, output_of, wait_until

SYSTEMS = ["autoconf", "meson"]
EDITS = {
    "plain": "src/backend/plain.c",
    "included": "src/backend/included.c",
    "common": "src/common/common.c",
    "header": "src/include/postgres.h",
    "generated": "src/include/generated.dat",
}


@pytest.fixture
def parts(source):
    return shutil.copytree(MINIATURE.with_name("miniature_parts"), source, dirs_exist_ok=True)


def edit(path, old, new):
    """The file's time stays, as after `cp -p` or `rsync`."""
    before = path.stat()
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def printed(build, program="postgres"):
    return output_of(Path(build.bindir, program))


def log_of(build):
    return Path(cache_directory(), "logs", f"{build.key}.log").read_text()


def was_configured(build):
    return "./configure" in log_of(build) or "meson setup" in log_of(build)


def clean_build(spec, scratch, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("PAGELAB_HOME", str(scratch / "clean"))
        return ensure_build(spec)


def programs(build):
    return {path.name: path.read_bytes() for path in Path(build.bindir).iterdir()}


@pytest.mark.parametrize("system", SYSTEMS)
def test_every_kind_of_edit_reaches_the_programs_without_configuring(parts, scratch, monkeypatch, system):
    spec = f"source={parts},build={system}"
    first = ensure_build(spec)
    for word, name in EDITS.items():
        edit(parts / name, f"{word}-1", f"{word}-2")
        build = ensure_build(spec)
        assert f"{word}-2" in printed(build)
        assert not was_configured(build) or (system, word) == ("meson", "generated")
    assert printed(build, "client") == "common-2"
    assert programs(build) == programs(clean_build(spec, scratch, monkeypatch))
    assert printed(first) == "8192 plain-1 included-1 common-1 header-1 generated-1"
    for seed, linked in enumerate((first, build)):
        relinked = Relinking(linked, scratch / f"layout-{seed}", seed).wait()
        assert output_of(relinked / "postgres") == printed(linked)


def test_an_edit_of_the_servers_code_needs_no_make(parts):
    ensure_build(f"source={parts}")
    edit(parts / EDITS["included"], "included-1", "included-2")
    commands = [line for line in log_of(ensure_build(f"source={parts}")).splitlines() if line.startswith("$")]
    assert [("plain.c" in line, "-o postgres" in line) for line in commands] == [(True, False), (False, True)]


@pytest.mark.parametrize("system", SYSTEMS)
def test_edits_made_beside_a_typo_are_not_lost(parts, system):
    spec = f"source={parts},build={system}"
    ensure_build(spec)
    edit(parts / "src/backend/main.c", "printf(", "no_such_name printf(")
    edit(parts / EDITS["plain"], "plain-1", "plain-2")
    with pytest.raises(BuildFailed) as failure:
        ensure_build(spec)
    assert "main.c:6" in failure.value.detail
    edit(parts / "src/backend/main.c", "no_such_name ", "")
    build = ensure_build(spec)
    assert ("plain-2" in printed(build), was_configured(build)) == (True, False)


def test_changed_makefiles_and_removed_files_start_anew(parts):
    spec = f"source={parts}"
    ensure_build(spec)
    edit(parts / "Makefile", "-O2", "-O2 -Dcommon=renamed")
    assert "renamed" in output_of("nm", Path(ensure_build(spec).bindir, "postgres"))
    (parts / "src/backend/page.c").unlink()
    with pytest.raises(BuildFailed, match="make failed"):
        ensure_build(spec)


def test_a_tree_whose_build_was_killed_is_not_trusted(parts, scratch):
    ensure_build(f"source={parts}")
    [tree] = Path(cache_directory(), "trees").glob("*/")
    os.mkfifo(gate := scratch / "gate.h")  # The compiler waits here.
    edit(parts / EDITS["plain"], '#include "included.c"', f'#include "{gate}"')
    with subprocess.Popen([PAGELAB, "builds", "add", f"source={parts}"]) as building:
        with gate.open("w"):
            building.send_signal(signal.SIGKILL)
            building.wait()
            gate.unlink()
        wait_until(lambda: building.poll() is not None)
    (tree / "postgresql/src/backend/page.o").write_bytes(b"half written")
    edit(parts / EDITS["plain"], f'#include "{gate}"', '#define INCLUDED "direct"')
    assert printed(ensure_build(f"source={parts}")).startswith("8192 plain-1 direct")


def test_commits_and_patches_share_the_working_trees_tree(parts, scratch):
    for arguments in (["init"], ["add", "."], ["-c", "user.name=t", "-c", "user.email=t@t", "commit", "-m."]):
        output_of("git", *arguments, cwd=parts)
    edit(parts / EDITS["plain"], "plain-1", "plain-2")
    (parts / EDITS["plain"]).touch()  # git goes by the time.
    (scratch / "fix.patch").write_text(
        output_of("git", "diff", cwd=parts).replace("plain-2", "plain-3") + "\n"
    )
    before = {path: path.stat().st_mtime_ns for path in parts.rglob("*")}
    specs = [f"source={parts}@HEAD", f"source={parts}", f"source={parts}@HEAD,patch={scratch}/fix.patch"]
    builds = [ensure_build(spec) for spec in specs]
    assert [printed(build).split()[1] for build in builds] == ["plain-1", "plain-2", "plain-3"]
    assert list(map(was_configured, builds)) == [True, False, False]
    assert {path: path.stat().st_mtime_ns for path in parts.rglob("*")} == before


@pytest.mark.parametrize("system", SYSTEMS)
def test_a_second_size_compiles_only_what_uses_the_size(parts, scratch, monkeypatch, system):
    ensure_build(f"source={parts},build={system}")
    monkeypatch.setenv("CCACHE_STATSLOG", str(scratch / "statistics"))
    spec = f"4k,source={parts},build={system}"
    build = ensure_build(spec)
    entries = (scratch / "statistics").read_text().split("# ")[1:]
    assert [Path(entry.split()[0]).name for entry in entries if "\ncache_miss" in entry] == ["page.c"]
    assert printed(build).startswith("4096 ")
    assert programs(build) == programs(clean_build(spec, scratch, monkeypatch))


def test_an_assertion_about_the_size_still_stops_the_second_build(parts):
    edit(
        parts / EDITS["plain"],
        "const char *",
        '_Static_assert(BLCKSZ == 8192, "it assumes 8k");\nconst char *',
    )
    ensure_build(f"source={parts}")
    with pytest.raises(BuildFailed) as failure:
        ensure_build(f"4k,source={parts}")
    assert "it assumes 8k" in failure.value.detail


def test_only_the_latest_drafts_stay_and_builds_that_were_asked_for(parts):
    def after_edit(number, ensure):
        edit(parts / EDITS["plain"], f"plain-{number}", f"plain-{number + 1}")
        return ensure(parse_spec(f"source={parts}"))

    added = after_edit(1, ensure_build)
    adopted = after_edit(2, ensure_draft)
    assert ensure_build(f"source={parts}") == adopted
    drafts = [after_edit(number, ensure_draft) for number in range(3, 8)]
    assert {build.name for build in list_builds()} == {build.name for build in (added, adopted, *drafts[-3:])}


def test_meson_is_refused_before_16_and_its_own_errors_are_shown(parts):
    with pytest.raises(BuildFailed, match="meson failed") as failure:
        ensure_build(f"source={parts},meson=-Dno_such_option=1")
    assert "no_such_option" in failure.value.detail
    edit(parts / "configure", "18.1", "15.1")
    with pytest.raises(Refused, match="15 cannot be built with meson"):
        ensure_build(f"source={parts},build=meson")
