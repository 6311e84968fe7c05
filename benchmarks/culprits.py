"""Whether `pagelab bisect` names three planted slowdowns in real builds, with one broken commit among them.

    python benchmarks/culprits.py [build]

The six builds take about four minutes through ccache, once 8k exists; `build` makes them and stops.
The search needs an otherwise idle machine.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import publish

import pagelab
from pagelab.base.scratch import scratch_directory
from pagelab.build.compile.recipe import make_recipe
from pagelab.build.spec import parse_spec
from pagelab.errors import BuildFailed
from pagelab.report.tables.table import Table

WORKLOAD = "index-only-scan"
FILE = "src/backend/executor/nodeIndexonlyscan.c"
STALL = Path(__file__).with_name("patches") / "proportional-stall.patch"
MARK = "\t/* further factors */\n"
UNUSED = "\nextern int never_called(int x);\nint never_called(int x) { return x / (x + 3); }\n"
TYPO = "\nthis is not C\n"
# Each commit's subject, the percent that it adds, and what it does to the end of the file.
COMMITS = [
    ("Add 4%", 4, lambda text: text),
    ("Add an unused function", 0, lambda text: text + UNUSED),
    ("Break the build", 0, lambda text: text + TYPO),
    ("Mend the build", 0, lambda text: text.removesuffix(TYPO)),
    ("Add 15%", 15, lambda text: text),
    ("Add 8%", 8, lambda text: text),
]


def make_history(tree):
    """Returns the commits, the good one first."""

    def git(*arguments):
        command = ["git", "-c", "user.name=pagelab", "-c", "user.email=pagelab@localhost", *arguments]
        environment = os.environ | {"GIT_CONFIG_GLOBAL": os.devnull}
        return subprocess.run(
            command, cwd=tree, env=environment, check=True, capture_output=True, text=True
        ).stdout

    make_recipe(parse_spec(f"pg=18,patch={STALL}")).prepare_tree(tree)
    git("init")
    git("config", "gc.auto", "0")
    git("add", "--force", ".")
    git("commit", "--message", "PostgreSQL")
    for subject, percent, change in COMMITS:
        factor = f"\tfactor *= {1 + percent / 100};\n" * bool(percent)
        (tree / FILE).write_text(change((tree / FILE).read_text().replace(MARK, factor + MARK)))
        git("commit", "--all", "--message", subject)
    return git("rev-list", "--reverse", "HEAD").split()


def show(event):
    if isinstance(event, pagelab.Notice):
        print(time.strftime("%T"), event.text, file=sys.stderr)


def main(only_build):
    with scratch_directory(Path(tempfile.gettempdir())) as scratch:
        tree = scratch / "postgresql"
        commits = make_history(tree)
        if only_build:
            for commit in commits:
                with contextlib.suppress(BuildFailed):
                    pagelab.ensure_build(f"source={tree}@{commit}", show)
            return
        started = time.monotonic()
        run = pagelab.bisect(
            tree, commits[0], commits[-1], workloads=WORKLOAD, out=scratch / "run", progress=show
        )
        seconds = time.monotonic() - started
    print(pagelab.format_run(run), file=sys.stderr)
    found = {
        each.commit: f"{each.change_percent:+.1f}% ({each.low_percent:+.1f} to {each.high_percent:+.1f}), "
        f"{each.rounds} rounds"
        for each in run.culprits
    }
    rows = [[each.subject, each.state, found.get(each.commit, "")] for each in run.commits[1:]]
    title = f"Bisecting {WORKLOAD}: {run.rounds} rounds, {seconds:.0f} s in all"
    publish(Table(["commit", "state", "named as a culprit"], rows, title=title))


if __name__ == "__main__":
    if sys.argv[1:] not in ([], ["build"]):
        sys.exit(__doc__)
    main(only_build=bool(sys.argv[1:]))
