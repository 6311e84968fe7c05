import csv
import io
import json
import math
import random
import shlex

import pytest

import pagelab as library
from pagelab.errors import Refused
from pagelab.lab.analysis.cliffs import Trace, find_cliffs
from pagelab.lab.analysis.result_types import Axis, Measured, Result
from pagelab.lab.analysis.statistics import Ratios
from pagelab.lab.study.model import make_study, read_study
from pagelab.lab.study.repeat_command import command_for
from pagelab.lab.study.sweep_values import expand
from pagelab.lab.study.sweeps import Sweep
from pagelab.report.runs.wording import cliff_causes

# A larger geqo_effort sorts more rows. They spill at one point only, and the metric says so there.
SPOT = '''
metric = "cost"
run = """
SELECT repeat('x', {{width}}) || i, i
    FROM generate_series(1, 1000 * current_setting('geqo_effort')::int) i ORDER BY 1 OFFSET 100000;
SELECT CASE ({{width}}, current_setting('geqo_effort'), current_setting('work_mem'))::text
    WHEN '(100,10,1MB)' THEN 13 ELSE 10 END AS cost
"""
parameters.width = 1
'''


def study_of(*sweeps, **options):
    return make_study({"variants": ["8k", "4k"], "workloads": "sort", "sweep": sweeps} | options)


@pytest.mark.parametrize(
    ("written", "values"),
    [
        ("4MB..32MB", "4MB 8MB 16MB 32MB"),
        ("512 kb .. 3 MiB", "512kB 1MB 2MB 3MB"),
        ("64MB, 1024kB,1MB,2MB..4MB", "1MB 2MB 4MB 64MB"),
        ("1..1", "1"),
        ("0.25..1", "0.25 0.5 1"),
        ("10_000,-1,0", "-1 0 10000"),
        ("0,500ms..2s", "0 500ms 1s 2s"),
        ("pglz,lz4,off", "pglz lz4 off"),
    ],
)
def test_values_as_people_write_them(written, values):
    assert expand("x", study_of(f"X = {written}").sweep["x"]) == values.split()


@pytest.mark.parametrize(
    ("sweeps", "options", "said"),
    [
        (["work_mem"], {}, "lacks a value"),
        (["work_mem=4MB,"], {}, "lacks a value"),
        (["=4"], {}, "as a setting or a parameter"),
        (["work_mem=1GB..4MB"], {}, "not a range"),
        (["work_mem=0..4MB"], {}, "not a range"),
        (["work_mem=4..1GB"], {}, "not a range"),
        (["width=32...64"], {}, "not a range"),
        (["jit=on..off"], {}, "not a range"),
        (["width=64", "WIDTH=72"], {}, "twice"),
        (["a=1", "b=1", "c=1"], {}, "at most 2 sweeps"),
        (["rows=" + ",".join(map(str, range(1, 66)))], {}, "65 values"),
        (["rows=1..65536", "width=1..32768"], {}, "272 points"),
        (["width=wide,narrow"], {}, "must be a number"),
        (["width=64,72"], {"workloads": "quick"}, "These lack it: index-only-scan"),
        (["width=64,72"], {"workloads": "sort:width=80"}, "also given"),
        (["scale=1,2"], {"scale": 3}, "also given"),
        (["scale=1,2"], {"workloads": "own.sql"}, "changes nothing"),
    ],
)
def test_bad_sweeps(scratch, monkeypatch, sweeps, options, said):
    monkeypatch.chdir(scratch)
    (scratch / "own.sql").write_text("SELECT 1")
    with pytest.raises(Refused, match=said):
        Sweep(study_of(*sweeps, **options))


def test_the_largest_sweeps_are_taken():
    assert len(Sweep(study_of("rows=1..32768", "width=1..32768", workloads="sort:spilling")).workloads) == 256
    assert len(expand("x", map(str, range(64)))) == 64


def test_a_study_file_and_the_command_that_repeats_it(scratch):
    (scratch / "s.toml").write_text(
        'variants = ["8k", "4k"]\nworkloads = ["sort", "hash-join"]\nbudget = "90s"\n'
        '[sweep]\nwork_mem = "1MB..2MB"\nauto_explain.log_analyze = [true, false]'
    )
    study = read_study(scratch / "s.toml")
    workloads = Sweep(study).workloads
    assert [each.label for each in workloads[:2]] == [
        f"sort work_mem=1MB auto_explain.log_analyze={value}" for value in ("on", "off")
    ]
    assert len(workloads) == 8  # The two cases of sort differ only in work_mem.
    assert workloads[-1].settings["work_mem"] == "2MB"
    assert command_for(study) == (
        "pagelab compare 8k 4k --workload sort --workload hash-join --sweep work_mem=1MB..2MB "
        "--sweep auto_explain.log_analyze=on,off --budget 90s"
    )


def simulated_cliffs(rng, percents, noise=0.02):
    axis = Axis("x", tuple(map(str, range(len(percents)))), (), "", is_setting=True)
    traces = []
    for value, percent in zip(axis.values, percents, strict=True):
        sides = [
            Measured(1, {"sort_runs": runs, "buffers": int(value)}, {}, "", {}) for runs in (9, 9 + percent)
        ]
        sides[1].counters["merge_passes"] = 1 + bool(percent)  # As against PostgreSQL 14, which has none.
        result = Result("w", "", "b", "a", {"x": value}, 0, 0, 0, "same", 12, None, "seconds", *sides, 1, ())
        ratios, times = (
            [rng.gauss(math.log1p(mean / 100), noise) for _ in range(12)] for mean in (percent, 0)
        )
        traces.append(Trace(result, Ratios(ratios, False), list(map(math.exp, times))))
    return find_cliffs(traces, [axis], 2)


def test_a_cliff_is_a_jump_and_neither_noise_nor_a_slope():
    rng = random.Random(1)
    alarms = sum(bool(simulated_cliffs(rng, [10] * 9, noise=0.15)) for _ in range(300))
    assert alarms <= 300 * 0.05 + 2 * math.sqrt(300 * 0.05 * 0.95)  # 5%, and two deviations of the count.
    assert simulated_cliffs(rng, [0, 10, 21, 33, 46]) == ()
    up, down = simulated_cliffs(rng, [0, 0, 0, 30, 0])
    assert (up.after, down.before, up.low_percent < 30 < up.high_percent) == ({"x": "3"}, {"x": "3"}, True)
    # Buffers move alike on both sides.
    assert cliff_causes(up) == ["merge passes 1 to 2", "sort runs 9 to 39 (baseline 9 to 9)"]


@pytest.mark.wide
def test_a_grid_finds_the_one_point_and_its_counter(lab, installed, pagelab):
    (lab / "spot.toml").write_text(SPOT)
    variants = ["set.geqo_effort=1,name=old", "set.geqo_effort=10,name=new"]
    sweeps = ["--sweep", "work_mem=1MB..2MB", "--sweep", "width=100,1"]
    options = ["--base", installed, "--workload", "spot.toml", "--budget", "1ms"]
    shown = json.loads(pagelab("compare", *variants, *options, *sweeps, "--out", "run", "--json").stdout)

    found = [(*each["point"].values(), round(each["change_percent"])) for each in shown["results"]]
    assert found == [("1MB", "1", 0), ("1MB", "100", 30), ("2MB", "1", 0), ("2MB", "100", 0)]
    assert [(axis["positions"], axis["unit"]) for axis in shown["sweeps"]] == [
        ([2**20, 2**21], "bytes"),
        ([1, 100], ""),
    ]
    cliffs = [
        (each["axis"], round(each["jump_percent"]), each["counters"][0]["name"]) for each in shown["cliffs"]
    ]
    assert cliffs == [("work_mem", -23, "merge_passes"), ("width", 30, "merge_passes")]
    run = library.read_run("run")
    assert "merge passes 0 to 1 (baseline 0 to 0)" in library.format_run(run)
    rows = list(csv.DictReader(io.StringIO(library.format_run(run, "csv"))))
    assert (rows[1]["point_work_mem"], rows[1]["point_width"], rows[1]["verdict"]) == ("1MB", "100", "slower")
    assert shlex.split(run.command)[-2:] == ["--seed", str(run.study["seed"])]


def test_the_forecast_adds_the_points_where_the_real_sort_gains_a_pass(compare):
    run = compare(workloads=["sort:rows=3000"], sweep={"work_mem": "256kB..384kB"})
    low, below, at, high = run.results
    assert [each.is_forecast_point for each in run.results] == [False, True, True, False]
    assert int(at.point["work_mem"][:-2]) - int(below.point["work_mem"][:-2]) == 1
    assert [each.on_variant.counters["merge_passes"] for each in (low, below, at, high)] == [1, 1, 0, 0]
    for side in (each.on_variant for each in run.results):
        assert side.forecast == {
            name: side.counters[name] for name in ("sort_runs", "merge_passes", "temp_bytes")
        }
    assert "2/1 (2/1)" in library.format_run(run)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"sweep": "widht=64,72"}, 'Did you mean "width"'),
        ({"sweep": "work_mem=1MB,2MB", "set": {"work_mem": "8MB"}}, "also set for variant"),
        pytest.param({"sweep": "work_mem=1kB..64kB"}, "outside the valid range", marks=pytest.mark.wide),
    ],
)
def test_refused_before_measuring(compare, lab, options, said):
    with pytest.raises(Refused, match=said):
        compare(workloads=["sort"], out="run", **options)
    assert not (lab / "run").exists()


@pytest.mark.wide
def test_a_sweep_resumes_and_loses_only_the_point_that_fails(compare, pagelab):
    def interrupt(event):
        if getattr(event, "done", 0) >= 1 and event.label.startswith("Measuring"):
            raise KeyboardInterrupt

    files = {"q.sql": "SELECT 100 / (current_setting('geqo_effort')::int - 1) AS cost"}
    with pytest.raises(KeyboardInterrupt):
        compare(files=files, metric="cost", sweep="geqo_effort=1..4", rounds=3, out="run", progress=interrupt)
    assert library.read_run("run").rounds == 1
    shown = json.loads(pagelab("run", "run", "--json", status=1).stdout)
    assert [each["point"] for each in shown["failures"]] == [{"geqo_effort": "1"}]
    assert [each["rounds"] for each in shown["results"]] == [3, 3]
    assert [(each["kind"], round(each["jump_percent"])) for each in shown["cliffs"]] == [("time", -67)]
    again = json.loads(pagelab(*shlex.split(shown["command"])[1:], "--json", status=1).stdout)
    assert again["study"] == shown["study"]
