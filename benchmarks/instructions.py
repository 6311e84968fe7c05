"""How surely and how quickly `--measure instructions` finds a planted 0.2%, while every core is busy.

    python benchmarks/instructions.py [planted] [unused-function] [itself] [RUNS]

Each case takes 10 runs by default, of well under a minute each. The benchmark keeps the cores busy itself.
"""

import os
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from harness import bindir, publish

import pagelab
from pagelab.base.processes import start_process
from pagelab.base.scratch import scratch_directory
from pagelab.report.tables.table import Table

PATCHES = Path(__file__).with_name("patches").absolute()
WORKLOAD = "index-only-scan"
PLANTED_PERCENT = 0.2
CALIBRATION_TURNS = 1_000_000
COLUMNS = [
    "case",
    "runs",
    "slower",
    "same",
    "faster",
    "unsure",
    "lowest",
    "highest",
    "median time",
    "longest",
]


def compare(variant):
    started = time.perf_counter()
    with scratch_directory(Path(tempfile.gettempdir())) as scratch:
        run = pagelab.compare(
            "8k", variant, workloads=[WORKLOAD], measure="instructions", out=scratch / "run"
        )
    [result], seconds = run.results, time.perf_counter() - started
    print(
        f"{Path(variant).name}: {result.change_percent:+.4f}% ({result.low_percent:+.4f} to "
        f"{result.high_percent:+.4f}) {result.verdict}, {result.rounds} rounds, {seconds:.0f} s, "
        f"load {os.getloadavg()[0]:.1f}",
        file=sys.stderr,
    )
    return result, seconds


def extra_work(turns):
    return f"8k,patch={PATCHES}/extra-work.patch,set.bench.extra_turns={round(turns)}"


def planted():
    """Every turn of the loop takes the same instructions, so one run with many of them calibrates it."""
    result, _ = compare(extra_work(CALIBRATION_TURNS))
    return extra_work(CALIBRATION_TURNS * PLANTED_PERCENT / result.change_percent)


CASES = {
    "planted": (f"a planted {PLANTED_PERCENT}%", planted),
    "unused-function": ("an unused function", lambda: f"8k,patch={PATCHES}/unused-function.patch"),
    "itself": ("a build against itself", lambda: "8k"),
}


@contextmanager
def busy_cores():
    with ExitStack() as stack:
        for core in os.sched_getaffinity(0):
            spinner = stack.enter_context(
                start_process([sys.executable, "-c", "while True: pass"], cores={core})
            )
            stack.callback(spinner.kill)
        yield


def measure(name, runs):
    case, make_variant = CASES[name]
    variant = make_variant()
    bindir(variant)
    with busy_cores():
        results, seconds = zip(*(compare(variant) for _ in range(runs)), strict=True)
    verdicts, changes = [each.verdict for each in results], [each.change_percent for each in results]
    return [
        case,
        str(runs),
        *(str(verdicts.count(verdict)) for verdict in COLUMNS[2:6]),
        *(f"{pick(changes):+.4f}%" for pick in (min, max)),
        *(f"{pick(seconds):.0f} s" for pick in (statistics.median, max)),
    ]


if __name__ == "__main__":
    names = [word for word in sys.argv[1:] if not word.isdigit()]
    if not set(names) <= set(CASES):
        sys.exit(__doc__)
    runs = next((int(word) for word in sys.argv[1:] if word.isdigit()), 10)
    rows = [measure(name, runs) for name in names or CASES]
    publish(Table(COLUMNS, rows, COLUMNS[1:], "Instructions, with every core busy"))
