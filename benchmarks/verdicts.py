"""How often `pagelab compare` is right, beside sequential best-of-three and hyperfine.

    python benchmarks/verdicts.py [false-alarms] [sensitivity] [one-percent] [precision] [speed]

All take about an hour, and need hyperfine and an otherwise idle machine.
"""

import json
import os
import shlex
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

from harness import bindir, publish, seconds_of
from scipy.stats import ttest_ind

import pagelab
from pagelab.base.home import cache_directory
from pagelab.base.scratch import scratch_directory
from pagelab.build.spec import parse_spec
from pagelab.lab.study.model import make_study
from pagelab.lab.study.settings import QUIET
from pagelab.lab.study.workload_files import resolve_workloads
from pagelab.report.tables.table import Table
from pagelab.server.private_server import Server, create_private_cluster

PATCHES = Path(__file__).with_name("patches").absolute()
WORKLOAD = "index-only-scan"
MARGIN_PERCENT = 2
PLANTED_PERCENT = 3
CALIBRATION_SLACK_PERCENT = 0.4
FIRST_GUESS_TURNS = 570_000
QUERIES_IN_A_PEER_RUN = 10
COLUMNS = ["case", "method", "runs", "slower", "faster", "lowest", "median", "highest"]


def compare(variant, budget, margin=MARGIN_PERCENT):
    with scratch_directory(Path(tempfile.gettempdir())) as scratch:
        run = pagelab.compare(
            "8k", variant, workloads=[WORKLOAD], budget=budget, margin=margin, out=scratch / "run"
        )
    [result] = run.results
    print(
        f"{time.strftime('%T')} {Path(variant).name}: {result.change_percent:+.2f}% "
        f"({result.low_percent:+.2f} to {result.high_percent:+.2f}) {result.verdict}, "
        f"{result.rounds} rounds in {run.seconds:.0f} s, {result.on_baseline.value * 1000:.1f} ms",
        file=sys.stderr,
    )
    return result


class Peers:
    """The usual ways: the binaries as built, restarted for each trial, one side after the other."""

    def __init__(self, variant, scratch):
        [workload] = resolve_workloads(make_study({"variants": ["8k", variant], "workloads": WORKLOAD}))
        self.scratch = scratch
        (scratch / "query.sql").write_text(workload.run[0])
        self.servers = []
        for side, spec in enumerate(["8k", variant]):
            create_private_cluster(bindir(spec), scratch / str(side))
            settings = QUIET | workload.settings | parse_spec(spec).settings
            self.servers.append(Server(bindir(spec), scratch / str(side), settings))
            with self.servers[-1] as server, server.connect() as connection:
                for statement in [*workload.dataset.setup, "VACUUM (FREEZE, ANALYZE)"]:
                    connection.execute(statement)

    def trial(self):
        with self.servers[0], self.servers[1]:
            load = ["-n", "-t", str(QUERIES_IN_A_PEER_RUN), "-f", str(self.scratch / "query.sql")]
            commands = [[str(bindir("8k") / "pgbench"), *load, server.conninfo()] for server in self.servers]
            return {"best of three": self.best_of_three(commands), "hyperfine": self.hyperfine(commands)}

    def best_of_three(self, commands):
        before, after = (min(seconds_of(command) for _ in range(3)) for command in commands)
        return judged(before, after, is_significant=True)

    def hyperfine(self, commands):
        """It gives no verdict, so Welch's test on its samples stands in for the reader."""
        export = self.scratch / "hyperfine.json"
        seconds_of(["hyperfine", "-N", "-w1", "-r10", "--export-json", export, *map(shlex.join, commands)])
        before, after = (side["times"] for side in json.loads(export.read_text())["results"])
        is_significant = ttest_ind(before, after, equal_var=False).pvalue < 0.05
        return judged(statistics.fmean(before), statistics.fmean(after), is_significant)


def judged(before, after, is_significant):
    change = 100 * (after / before - 1)
    is_alarm = is_significant and abs(change) > MARGIN_PERCENT
    return change, ("slower" if change > 0 else "faster") if is_alarm else "none"


def side_by_side(case, variant, runs, budget):
    outcomes = {f"pagelab, {budget}": [], "best of three": [], "hyperfine": []}
    with scratch_directory(Path(tempfile.gettempdir())) as scratch:
        peers = Peers(variant, scratch)
        for _ in range(runs):
            result = compare(variant, budget)
            outcomes[f"pagelab, {budget}"].append((result.change_percent, result.verdict))
            for method, outcome in peers.trial().items():
                outcomes[method].append(outcome)
    rows = []
    for method, found in outcomes.items():
        changes, verdicts = zip(*found, strict=True)
        counts = [str(runs), str(verdicts.count("slower")), str(verdicts.count("faster"))]
        rows.append(
            [case, method, *counts, *(f"{pick(changes):+.1f}%" for pick in (min, statistics.median, max))]
        )
    return rows


def false_alarms():
    rows = side_by_side("a build against itself", "8k", 20, "10s")
    rows += side_by_side("an unused function", f"8k,patch={PATCHES}/unused-function.patch", 20, "10s")
    publish(Table(COLUMNS, rows, COLUMNS[2:], "False alarms"))


def planted(turns):
    return f"8k,patch={PATCHES}/extra-work.patch,set.bench.extra_turns={round(turns)}"


def one_percent(runs=10):
    """Thirty times the work, whose cost is easy to measure, gives the amount that costs 1%."""
    turns = 10 * FIRST_GUESS_TURNS
    variant = planted(turns / compare(planted(turns), "20s").change_percent)
    results = [compare(variant, "2min", margin=0.5) for _ in range(runs)]
    changes, verdicts = [each.change_percent for each in results], [each.verdict for each in results]
    counts = map(str, (runs, verdicts.count("slower"), verdicts.count("faster")))
    row = [
        "+1%",
        "pagelab, 2min",
        *counts,
        *(f"{pick(changes):+.1f}%" for pick in (min, statistics.median, max)),
    ]
    publish(Table(COLUMNS, [row], COLUMNS[2:], "A planted 1%, at a margin of 0.5%"))


def sensitivity():
    turns = FIRST_GUESS_TURNS
    while True:
        variant = planted(turns)
        truth = compare(variant, "3min")
        if abs(truth.change_percent - PLANTED_PERCENT) <= CALIBRATION_SLACK_PERCENT:
            break
        turns *= PLANTED_PERCENT / max(truth.change_percent, CALIBRATION_SLACK_PERCENT)
    case = f"{truth.change_percent:+.2f}% ({truth.low_percent:+.2f} to {truth.high_percent:+.2f})"
    publish(Table(COLUMNS, side_by_side(case, variant, 10, "2min"), COLUMNS[2:], "Sensitivity"))


def precision():
    results = [compare("8k,set.deadlock_timeout=2s", "30s") for _ in range(4)]
    rows = [[f"{each.low_percent:+.2f}%", f"{each.high_percent:+.2f}%", each.verdict] for each in results]
    publish(Table(["from", "to", "verdict"], rows, title="A setting that changes nothing, 30 s"))


def speed():
    """Whole commands, with the builds there but no data loaded yet."""
    installed = f"bindir={bindir('8k')}"
    bindir("4k")
    rows = []
    for case, variants in (
        ("8k against 4k", ["8k", "4k"]),
        (
            "two settings, installed server",
            [f"{installed},set.work_mem={size},name={size}" for size in ("4MB", "64MB")],
        ),
    ):
        with scratch_directory(Path(tempfile.gettempdir())) as cache:
            (cache / "objects").symlink_to(Path(cache_directory(), "objects"))
            command = [sys.executable, "-m", "pagelab", "compare", *variants, "--out", cache / "run"]
            rows.append(
                [case, f"{seconds_of(command, env=os.environ | {'PAGELAB_CACHE': str(cache)}):.0f} s"]
            )
            print(pagelab.format_run(pagelab.read_run(cache / "run")), file=sys.stderr)
    publish(Table(["quick suite", "time"], rows, ["time"]))


if __name__ == "__main__":
    parts = {
        "false-alarms": false_alarms,
        "sensitivity": sensitivity,
        "one-percent": one_percent,
        "precision": precision,
        "speed": speed,
    }
    if not shutil.which("hyperfine") or not set(sys.argv[1:]) <= set(parts):
        sys.exit(__doc__)
    for name in sys.argv[1:] or parts:
        parts[name]()
