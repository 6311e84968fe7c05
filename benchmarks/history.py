"""Whether `pagelab history` finds five planted steps of 1% in 40 real commits, beside `pagelab bisect`.

    python benchmarks/history.py [history | every-4 | bisect] [DIRECTORY]

Every commit changes the executor's source, and five of them add work to the workload's path. Both commands
count instructions, so the machine need not be idle. With DIRECTORY, the repository and the runs are kept
there, and the benchmark resumes if it is run again.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from harness import publish

import pagelab
from pagelab.base.scratch import scratch_directory
from pagelab.build.compile.recipe import make_recipe
from pagelab.build.inventory import remove_build
from pagelab.build.spec import parse_spec
from pagelab.report.tables.table import Table

COMMITS, PLANTED = 40, (4, 11, 12, 25, 37)
OPTIONS = {"workloads": "index-only-scan", "measure": "instructions", "scale": 0.02}
HOT_FILE = "src/backend/executor/nodeIndexonlyscan.c"
OTHER_FILES = [f"src/backend/executor/node{name}.c" for name in ("Agg", "Indexonlyscan", "Seqscan", "Sort")]
# This line runs once for each row, which takes about 650 instructions in all.
ANCHOR = "\t\tbool\t\ttuple_from_heap = false;\n\n"
EXTRA_WORK = '\t\t__asm__ __volatile__("nop; nop; nop; nop; nop; nop; nop");\n'
UNUSED = "\nextern int never_called_{0}(int x);\nint never_called_{0}(int x) {{ return x / (x + {0}); }}\n"


def git(tree, *arguments):
    command = ["git", "-c", "user.name=pagelab", "-c", "user.email=pagelab@localhost", *arguments]
    environment = os.environ | {"GIT_CONFIG_GLOBAL": os.devnull}
    return subprocess.run(
        command, cwd=tree, env=environment, check=True, capture_output=True, text=True
    ).stdout


def make_repository(tree):
    make_recipe(parse_spec("pg=18")).prepare_tree(tree)
    git(tree, "init")
    git(tree, "config", "gc.auto", "0")
    git(tree, "add", "--force", ".")
    git(tree, "commit", "--message", "PostgreSQL")
    for number in range(1, COMMITS + 1):
        path = tree / (HOT_FILE if number in PLANTED else OTHER_FILES[number % len(OTHER_FILES)])
        text = path.read_text()
        if number in PLANTED:
            assert text.count(ANCHOR) == 1
            path.write_text(text.replace(ANCHOR, ANCHOR + EXTRA_WORK))
        else:
            path.write_text(text + UNUSED.format(number))
        subject = "Add work for each row" if number in PLANTED else f"Add a function to {path.name}"
        git(tree, "commit", "--all", "--message", f"{subject} ({number})")


def show(event):
    if isinstance(event, pagelab.Notice):
        print(time.strftime("%T"), event.text, file=sys.stderr, flush=True)


def by_history(tree, commits, out, every=None):
    found = pagelab.history(
        tree, f"{commits[0]}..{commits[-1]}", out=out, every=every, progress=show, **OPTIONS
    )
    print(pagelab.format_history(found), file=sys.stderr)
    return found.steps, len(found.drifts), found.commits


def by_bisect(tree, commits, out):
    found = pagelab.bisect(tree, commits[0], commits[-1], out=out, rounds=3, progress=show, **OPTIONS)
    print(pagelab.format_run(found), file=sys.stderr)
    return found.culprits, 0, found.commits


COMMANDS = {"history": by_history, "every-4": partial(by_history, every=4), "bisect": by_bisect}


def builds_of(commits):
    return [build for build in pagelab.list_builds() if any(commit in build.spec for commit in commits)]


def main(names, directory):
    tree, rows = directory / "postgresql", []
    if not tree.exists():
        make_repository(tree)
    commits = git(tree, "rev-list", "--reverse", "HEAD").split()
    planted = {commits[number] for number in PLANTED}
    for name in names:
        started = time.monotonic()
        steps, drifts, tried = COMMANDS[name](tree, commits, directory / name)
        seconds, right = time.monotonic() - started, [each for each in steps if each.commit in planted]
        sizes = ", ".join(f"{each.change_percent:+.2f}%" for each in right)
        measured = sum(each.state == "measured" for each in tried[1:])
        counts = [len(steps) - len(right) + drifts, measured, len(builds_of(commits))]
        rows.append([name, f"{len(right)} of {len(PLANTED)}", sizes, *map(str, counts), f"{seconds:.0f} s"])
    for build in builds_of(commits):
        remove_build(build.name)
    columns = ["command", "found", "sizes", "invented", "commits measured", "builds left", "time"]
    publish(Table(columns, rows, columns[3:], f"Planted steps in {COMMITS} commits, by instructions"))


if __name__ == "__main__":
    chosen = [word for word in sys.argv[1:] if word in COMMANDS]
    places = [Path(word).absolute() for word in sys.argv[1:] if word not in COMMANDS]
    if len(places) > 1 or any(word.startswith("-") for word in sys.argv[1:]):
        sys.exit(__doc__)
    with contextlib.ExitStack() as stack:
        place = places[0] if places else stack.enter_context(scratch_directory(Path(tempfile.gettempdir())))
        place.mkdir(parents=True, exist_ok=True)
        main(chosen or list(COMMANDS), place)
