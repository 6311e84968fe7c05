"""A developer's waiting times: from an edit to the first round, and for a second block size.

    python benchmarks/daily_loop.py [edit] [second-size] [autoconf] [meson]

`edit` takes about 2 minutes for each build system once that has been built. `second-size` builds PostgreSQL
three times from nothing for each, and checks that borrowing objects changes no program's code or data.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import publish, seconds_of

from pagelab.base.files import file_sha256
from pagelab.base.scratch import scratch_directory
from pagelab.build import make_recipe, parse_spec
from pagelab.build.compile.toolchain import build_environment
from pagelab.build.compile.wrapper import wrap_compiler
from pagelab.build.sources.releases import choose_release, release_tarball
from pagelab.report.tables.table import Table

PAGELAB = Path(sys.executable).with_name("pagelab")
EDITED = "src/backend/access/heap/visibilitymap.c"
REPEATS = 5
JOBS = f"-j{len(os.sched_getaffinity(0))}"
PEERS = {"autoconf": ["make", JOBS, "world-bin"], "meson": ["ninja", JOBS, "-C", "meson-build"]}
# This is `pagelab compare`, which ends as soon as it reports its first round.
UNTIL_MEASURING = """
import os, sys, pagelab
from pagelab.lab.rounds.round import LocalRoundRunner
from pagelab.__main__ import main
def stop(*_, **__):
    print("measuring", flush=True)
    raise KeyboardInterrupt
LocalRoundRunner.__init__ = stop
main()
"""


def make_clone(directory):
    make_recipe(parse_spec("8k")).source.copy_to(directory)
    identity = ["-c", "user.name=benchmark", "-c", "user.email=benchmark@localhost"]
    for arguments in (
        ["init", "-b", "master"],
        ["add", "--all", "--force"],
        [*identity, "commit", "-mRelease"],
    ):
        seconds_of(["git", *arguments], cwd=directory)
    return directory


def write_edit(tree, original, *, has_typo):
    """Each edit is new, so that ccache cannot know it."""
    line = f"int edit_{time.time_ns()}(void) {{ return {'no_such_name' if has_typo else 1}; }}\n"
    (tree / EDITED).write_text(original + line)


def seconds_until(word, command, directory):
    started, seconds, printed = time.perf_counter(), None, ""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=directory, **options) as process:
        for line in process.stdout:
            printed += line
            if seconds is None and word in line:
                seconds = time.perf_counter() - started
    assert seconds, printed
    return seconds


def edits(scratch, systems):
    clone, rows = make_clone(scratch / "clone"), []
    original = (clone / EDITED).read_text()
    for system in systems:
        recipe = make_recipe(parse_spec(f"build={system}"))
        by_hand = scratch / system / "postgresql"
        recipe.source.copy_to(by_hand)
        seconds_of(recipe.configure_command(), cwd=by_hand, env=build_environment() | {"CC": "gcc"})
        # Only its first build goes through ccache, to save minutes. The timed ones use the bare compiler.
        _, cached = wrap_compiler(
            recipe.toolchain.compiler, by_hand, build_environment(), uses_meson=recipe.spec.uses_meson
        )
        seconds_of(PEERS[system], cwd=by_hand, env=cached | {"MESON_RSP_THRESHOLD": "120000"})
        compare = [sys.executable, "-c", UNTIL_MEASURING, "compare", "--base", f"build={system}"]
        compare += ["--workload", "index-only-scan"]
        times = []
        for _ in range(REPEATS + 1):
            for tree in (clone, by_hand):
                write_edit(tree, original, has_typo=True)
            errors = [
                seconds_until("no_such_name", *run) for run in ((PEERS[system], by_hand), (compare, clone))
            ]
            for tree in (clone, by_hand):
                write_edit(tree, original, has_typo=False)
            built = seconds_of(PEERS[system], cwd=by_hand)
            times.append([*errors, built, seconds_until("measuring", compare, clone)])
        rows.append([system, *(f"{statistics.median(each):.1f} s" for each in zip(*times[1:], strict=True))])
    columns = ["build", "error, by hand", "error, pagelab", "linked, by hand", "measuring, pagelab"]
    publish(Table(columns, rows, columns[1:]))


def digest_of_code(program, copy):
    """The debug data may list the types in another order, and the build id covers that too."""
    seconds_of(["objcopy", "--strip-debug", "--remove-section=.note.gnu.build-id", program, copy])
    return file_sha256(copy)


def second_size(scratch, systems):
    tarball, rows = release_tarball(choose_release("")), []

    def build(home, spec):
        environment = {name: os.environ[name] for name in os.environ.keys() - {"PAGELAB_CACHE", "CCACHE_DIR"}}
        environment["PAGELAB_HOME"] = str(scratch / home)
        seconds = seconds_of([PAGELAB, "builds", "add", f"{spec},source={tarball}"], env=environment)
        install = max((scratch / home / "builds").iterdir(), key=os.path.getmtime)
        files = [*install.glob("bin/*"), *install.glob("lib/*.so")]
        return seconds, {path.name: digest_of_code(path, scratch / "stripped") for path in files}

    for system in systems:
        clean_seconds, clean = build("clean", f"4k,build={system}")
        build("borrowing", f"8k,build={system}")
        seconds, borrowed = build("borrowing", f"4k,build={system}")
        same = f"{len(clean.items() & borrowed.items())} of {len(clean)}"
        rows.append(
            [system, f"{clean_seconds:.0f} s", f"{seconds:.0f} s", f"{seconds / clean_seconds:.2f}", same]
        )
    columns = ["build", "4k from nothing", "4k after 8k", "ratio", "identical programs and libraries"]
    publish(Table(columns, rows, columns[1:]))


if __name__ == "__main__":
    parts, words = {"edit": edits, "second-size": second_size}, set(sys.argv[1:])
    if not words <= {*parts, *PEERS}:
        sys.exit(__doc__)
    for part in [name for name in parts if name in words] or parts:
        with scratch_directory(Path(tempfile.gettempdir())) as directory:
            parts[part](directory, [name for name in PEERS if name in words] or list(PEERS))
