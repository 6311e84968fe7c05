"""Run the shell examples of the README and the reference, with a pagelab that was installed from a wheel."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from pagelab.base.home import cache_directory
from support import EXTENSION, REPOSITORY, copy_build
from support.manual import examples
from support.moving import unused_port
from support.wheel import install_wheel, without_pythonpath

pytestmark = pytest.mark.wide

USUAL_CACHE = cache_directory()
PRELUDE = REPOSITORY / "tests/support/examples.sh"
PATCH = REPOSITORY / "benchmarks/patches/unused-function.patch"

# These need more than a scratch directory. Each value says what runs such a command instead.
RUN_ELSEWHERE = {
    r"^scripts/|^cargo ": "they are not pagelab's commands",
    r"~/postgres|compare --workload hash-join": "test_walk_throughs.py and tests/lab/commits",
    r"run trend|report trend": "tests/lab/commits/test_history.py",
    r"--debian-cluster|^apt-get|^pg_c[rt]": "tests/debian",
    r"dask|--scheduler|^scp": "tests/lab/rounds/test_scheduler.py",
    r"pgvector|pgaudit|postgis": "scripts/compatibility",
    r"--block-size auto": "tests/advice/test_auto.py",
    r"pg_upgrade -d|^PGOPTIONS": "tests/dispatch and tests/move",
}
# Hosts become the test's own server, paths lead into its directory, and sizes are those that are built.
REPLACED = {
    r"watcher@db\.example\.com": "",
    r'"host=db( user=postgres)?"': "dbname=postgres",
    r"service=shop": "dbname=shop",
    r' --pgbouncer "[^"]*"| --start \w+/\w+ --end \S+': "",
    r"/srv/archive": "archive",
    r"/var/log/postgresql/|/srv/|/var/tmp/|/opt/": "",
    r"pg/data": "pg",
    r"(?<=--block-size 8k) --bindir \S+": "",
    r"\b(1k|32k)\b": "4k",
    r"--(budget|window) \w+": lambda found: "--window 2s" if found[1] == "window" else "",
    r"\.\.(16|64MB)": lambda found: "..2" + found[1][2:],
    r"--scale 20": "--scale 1",
    r"\| man -l -": "| groff -man -Tutf8",
    r"(?<=--fail-on-slower) --fail-on-unsure": " --fail-on-unsure || [ $? = 4 ]",
}
# What must exist beforehand, by a pattern in the block.
PREPARED = {
    r"builds prune": "own_home",
    r"\bRUN\b": "measured",
    r"convert OLD": "stopped OLD",
    r"(convert|advise) BACKUP": "stopped BACKUP",
    r"(advise|from-cluster) backup": "stopped backup",
    r"(advise|probe|vacuum|wal) pg\b": "stopped pg",
    r"postgresql://|dbname=|pg_basebackup|-D DIR": "running DIR",
    r"pg_basebackup": "echo port=$OTHER_PORT >>DIR/postgresql.conf",
    r"completion bash": "mkdir -p ~/.local/share/bash-completion/completions",
}
# Some lines of one block are alternatives, or need a step between them.
BEFORE_LINE = {
    r"move start": "rm -rf NEW",
    r"pg_ctl -D BACKUP": '[ "$(id -u)" != 0 ] || chown -R --reference=DIR BACKUP',
    r"move finish": "pagelab move switch new",
}


def blocks():
    for page in sorted([REPOSITORY / "README.md", *REPOSITORY.glob("docs/reference/*.md")]):
        for number, block in enumerate(examples(page.read_text(), "sh"), 1):
            lines = [line.partition(" #")[0].rstrip() for line in block.splitlines()]
            lines = [line for line in lines if not any(re.search(one, line) for one in RUN_ELSEWHERE)]
            if lines:
                yield pytest.param("\n".join(lines), id=f"{page.stem}-{number}")


def script_of(block):
    for pattern, replacement in REPLACED.items():
        block = re.sub(pattern, replacement, block)
    steps = [step for pattern, step in PREPARED.items() if re.search(pattern, block)]
    for line in block.splitlines():
        steps += [*(step for pattern, step in BEFORE_LINE.items() if re.search(pattern, line)), line]
    return "\n".join(steps)


@pytest.fixture(scope="module")
def shell(module_scratch, build, release_choices):
    programs, home, template = (
        install_wheel(module_scratch),
        module_scratch / "home",
        module_scratch / "template",
    )
    for spec in ("4k", "8k", "4k,pg=15", "8k,pg=15"):
        copy_build(build(spec), home)
    shutil.copy(release_choices, home)

    def run(script, directory):
        environment = without_pythonpath() | {
            "PATH": f"{programs}:{os.environ['PATH']}",
            "PAGELAB_HOME": str(home),
            "PAGELAB_CACHE": USUAL_CACHE,
            "TEMPLATE": str(template),
            "HOME": str(directory),
            "PGHOST": "/tmp",
            "PGUSER": "postgres",
            "PGPORT": str(unused_port()),
            "OTHER_PORT": str(unused_port()),
        }
        with open(transcript := module_scratch / "transcript", "w") as file:
            options = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
            command = ["bash", "-eo", "pipefail", "-c", f". {PRELUDE}\nset -x\n{script}"]
            done = subprocess.run(command, cwd=directory, env=environment, **options)
        assert done.returncode == 0, transcript.read_text()[-4000:]

    template.mkdir()
    run("make_template", template)
    for name in ("fix.patch", "redo.patch", "thread.mbox"):
        shutil.copy(PATCH, template / "files" / name)
    shutil.copytree(EXTENSION, template / "files/my_extension")
    return run


@pytest.mark.parametrize("block", list(blocks()))
@pytest.mark.usefixtures("empty_home")  # It stops the servers that an example leaves running.
def test_an_example(shell, module_scratch, scratch, block):
    shutil.copytree(Path(module_scratch, "template/files"), scratch, dirs_exist_ok=True)
    shell(script_of(block), scratch)
