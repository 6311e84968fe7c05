"""Run the two walk-throughs as they are written, with a pagelab that was installed from a wheel."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from pagelab.base.home import cache_directory
from pagelab.build import make_recipe, parse_spec
from support import REPOSITORY, output_of
from support.manual import examples, page
from support.moving import unused_port
from support.wheel import install_wheel, without_pythonpath

pytestmark = pytest.mark.wide

USUAL_CACHE = cache_directory()
NEXT_COMMAND = "--- the next command ---"
# These differ from run to run and from machine to machine: figures, names with digests, paths and verdicts.
VARIABLE = re.compile(r"\S*[\d/]\S*( (ms|us|s|min|[kMG]?B)\b)?|\b(slower|faster|same|unsure)\b.*|--+")


@pytest.fixture(scope="module")
def from_wheel(module_scratch):
    return install_wheel(module_scratch)


def wording(text):
    return " ".join(VARIABLE.sub(" ", text).split())


def walk_through(text, directory, programs):
    """Every command must succeed, and print the words that the page shows."""
    steps = [
        step.partition("\n")
        for block in examples(text, "console")
        for step in re.split(r"(?m)^\$ ", block)[1:]
    ]
    script = "".join(f"{command}\necho '{NEXT_COMMAND}'\n" for command, _, _ in steps)
    environment = without_pythonpath() | {
        "PATH": f"{programs}:{os.environ['PATH']}",
        "PAGELAB_CACHE": USUAL_CACHE,
    }
    with open(transcript := programs.with_name("transcript"), "w") as file:
        options = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
        done = subprocess.run(["bash", "-ec", script], cwd=directory, env=environment, **options)
    sys.stdout.write(transcript.read_text())  # `pytest -rP` shows it, for bringing the page up to date.
    assert done.returncode == 0
    for (command, _, shown), printed in zip(steps, transcript.read_text().split(NEXT_COMMAND), strict=False):
        lines = [wording(line) for line in shown.splitlines() if line != "..."]
        assert [line for line in lines if line not in wording(printed)] == [], command


def test_the_operators(from_wheel, home, scratch):
    text = page("operating")
    for port in ("5544", "5545"):
        text = text.replace(port, str(unused_port()))
    walk_through(text, scratch, from_wheel)


def test_the_developers(from_wheel, scratch, request):
    make_recipe(parse_spec("pg=18")).source.copy_to(clone := scratch / "postgres")
    request.getfixturevalue("empty_home")
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for arguments in (
        ["init", "-b", "master"],
        ["add", "--all", "--force"],
        [*identity, "commit", "-mRelease"],
    ):
        output_of("git", *arguments, cwd=clone)
    (scratch / "v1").mkdir()
    for patch in REPOSITORY.glob("studies/block-size/*.patch"):
        shutil.copy(patch, scratch / "v1")
    walk_through(page("developing"), clone, from_wheel)
