"""Each measure gets its own verdict. The server is given work whose cost is known."""

import csv
import io
import json
import math
from xml.etree import ElementTree

import pytest

import pagelab as library
from pagelab.base.units import MB
from pagelab.lab.runs.store import open_run
from pagelab.lab.study.model import make_study

# This setting stands in for a patch that doubles some cost.
FACTOR = "(current_setting('geqo_effort')::int - 4)"
# `hold` has two copies of its text at the peak.
# `burn` spins until its own process has used this much more CPU time, as the kernel counts it.
BURN = """CREATE FUNCTION used() RETURNS numeric PARALLEL SAFE LANGUAGE sql
        AS $$ SELECT split_part(pg_read_file('/proc/self/schedstat'), ' ', 1)::numeric / 1e9 $$;
    CREATE FUNCTION burn(seconds numeric) RETURNS int PARALLEL SAFE LANGUAGE plpgsql AS $$
    DECLARE done numeric := used() + seconds; BEGIN WHILE used() < done LOOP END LOOP; RETURN 1; END $$;
    CREATE FUNCTION hold(megabytes int) RETURNS int PARALLEL SAFE LANGUAGE plpgsql AS $$
    DECLARE held text := repeat('x', megabytes << 20); BEGIN PERFORM pg_sleep(0.1); RETURN 1; END $$;
"""
IN_A_WORKER = "SET debug_parallel_query = on;"


@pytest.fixture
def sides(installed):
    return f"{installed},name=base", f"{installed},set.geqo_effort=6,name=patched"


def by_measure(run):
    assert run.failures == ()
    return {(result.workload, result.measure): result for result in run.results}


def values(result):
    return result.on_baseline.value, result.on_variant.value


def test_cpu_counts_work_in_processes_that_exit_and_not_sleep(compare, sides):
    files = {
        "setup.psql": BURN,
        "backend.sql": f"SELECT burn(0.04 * {FACTOR}), pg_sleep(0.05)",
        "worker.sql": f"{IN_A_WORKER} SELECT burn(0.08 * {FACTOR})",
    }
    found = by_measure(compare(*sides, files=files, setup="setup.psql", measure=["cpu", "time"]))
    assert values(found["backend", "cpu"]) == pytest.approx((0.04, 0.08), abs=0.012)
    assert found["backend", "time"].on_baseline.value > 0.085
    assert "Gather" in found["worker", "cpu"].on_variant.plan
    assert values(found["worker", "cpu"]) == pytest.approx((0.085, 0.165), abs=0.025)


def test_memory_is_the_private_peak_of_backends_and_workers(compare, sides):
    files = {
        "setup.psql": f"{BURN} CREATE TABLE big AS SELECT repeat('x', 1000) FROM generate_series(1, 30000)",
        "brief.sql": f"SELECT length(repeat('x', (80 << 20) / {FACTOR})) > 0",
        "worker.sql": f"{IN_A_WORKER} SELECT hold(20 * {FACTOR})",
        "shared.sql": "SELECT count(*) FROM big",
    }
    run = compare(*sides, files=files, setup="setup.psql", measure="memory")
    found = by_measure(run)
    brief, worker, shared = (found[name, "memory"] for name in ("brief", "worker", "shared"))
    assert values(brief) == pytest.approx((83 * MB, 43 * MB), abs=3 * MB)
    assert values(worker) == pytest.approx((46 * MB, 86 * MB), abs=6 * MB)
    assert MB / 2 < shared.on_variant.value < 6 * MB
    assert (brief.verdict, worker.verdict, brief.unit) == ("smaller", "larger", "bytes")
    assert "faster" not in library.format_run(run)


def test_wal_is_exact_and_may_be_zero_on_either_side(compare, sides):
    def emit(condition, size):
        message = f"pg_logical_emit_message(false, 'p', repeat('x', {size}))"
        return f"SELECT count(CASE WHEN {condition} THEN {message} END) >= 0"

    files = {
        "double.sql": emit("true", f"200000 * {FACTOR}"),
        "none.sql": "SELECT 1",
        "new.sql": emit(f"{FACTOR} = 2", 100000),
        "gone.sql": emit(f"{FACTOR} = 1", 100000),
    }
    run = compare(*sides, files=files, measure="wal")
    double, none, new, gone = run.results
    assert values(double) == pytest.approx((200_000, 400_000), rel=0.005)
    assert [each.verdict for each in run.results] == ["larger", "same", "larger", "smaller"]
    assert (none.high_percent, new.change_percent, gone.change_percent) == (0, math.inf, -100)
    assert json.loads(library.format_run(run, "json"))["results"][2]["change_percent"] is None
    for form in ("text", "markdown", "html"):
        assert "just after a checkpoint" in " ".join(library.format_run(run, form).split())
    library.save_picture(run, "run.svg")


def test_several_metrics_each_have_a_verdict_in_every_output(pagelab, lab, sides):
    (lab / "bench.sql").write_text(
        f"SELECT 4096 / {FACTOR} AS mem_allocated, 5 * {FACTOR} AS load_ms, 0 AS misses, "
        f"100 / {FACTOR} AS rate, 'the same' AS checked"
    )
    metrics = ["mem_allocated", "load_ms", "misses", "rate:higher"]
    words = ["compare", *sides, "--workload", "bench.sql", "--budget", "1ms", "--out", "run"]
    words += [word for metric in metrics for word in ("--metric", metric)]
    finished = pagelab(
        *words, "--measure", "wal", "--json", "--fail-on-slower", "--picture", "run.svg", status=3
    )
    expected = [
        ("wal", "same"),
        ("mem_allocated", "smaller"),
        ("load_ms", "slower"),
        ("misses", "same"),
        ("rate", "worse"),
    ]
    printed = json.loads(finished.stdout)
    assert [(each["measure"], each["verdict"]) for each in printed["results"]] == expected
    assert [round(each["change_percent"]) for each in printed["results"]] == [0, -50, 100, 0, -50]
    assert "--measure wal --metric mem_allocated --metric load_ms" in printed["command"]
    assert printed["comparisons"] == 5

    run = library.read_run("run")
    rows = csv.DictReader(io.StringIO(library.format_run(run, "csv")))
    assert [(row["measure"], row["verdict"]) for row in rows] == expected
    lines = library.format_run(run).splitlines()
    assert all(any(f" {name} " in line and f" {word}" in line for line in lines) for name, word in expected)
    drawn = [each.text for each in ElementTree.parse("run.svg").iter()]
    assert {"bench (mem_allocated)", "smaller", "worse"} <= set(drawn)
    assert "1 smaller" in library.format_run(run, "html")


def test_a_lone_metric_keeps_its_json_and_is_shown_as_a_size(compare, sides):
    run = compare(*sides, files={"q.sql": f"SELECT 64 / {FACTOR} AS peak_kb"}, metric="peak_kb")
    printed = json.loads(library.format_run(run, "json"))
    assert (printed["results"][0]["verdict"], printed["study"]["metric"]) == ("faster", "peak_kb")
    assert "smaller" in library.format_run(run)


def test_a_sweep_has_curves_and_cliffs_for_each_measure(compare, sides):
    is_late = "(current_setting('geqo_pool_size')::int > 1)::int"
    query = f"SELECT 10 + 10 * {is_late} * ({FACTOR} - 1) AS bytes, 7 * {is_late} AS hits"
    run = compare(*sides, files={"q.sql": query}, metric=["bytes", "hits"], sweep="geqo_pool_size=1,2")
    assert [(cliff.measure, cliff.kind, cliff.jump_percent) for cliff in run.cliffs] == [
        ("bytes", "change", pytest.approx(100)),
        ("hits", "time", math.inf),
    ]
    page = library.format_run(run, "html")
    assert all(f"<summary>q ({name})</summary>" in page for name in ("bytes", "hits"))


def test_primary_comparisons_are_not_widened_by_the_others(compare, sides):
    files = {f"{name}.sql": "SELECT 1" for name in ("a", "b")}
    run = compare(*sides, files=files, measure=["time", "cpu"], primary=["a patched time"], out="run")
    assert [result.is_primary for result in run.results] == [True, False, False, False]
    assert (run.comparisons, "--primary 'a patched time'" in run.command) == (1, True)
    assert "corrected for 1 primary comparison." in " ".join(library.format_run(run).split())

    def widths(found):
        return [math.log((100 + each.high_percent) / (100 + each.low_percent)) for each in found.results]

    with open_run(run.directory, writing=True) as store:
        store.facts.study["primary"] = []
        store.save_facts()
    named, unnamed = widths(run), widths(library.read_run("run"))
    # These are Student's quantiles for three rounds, and for 1, 3 and 4 comparisons.
    assert named[0] / unnamed[0] == pytest.approx(4.303 / 8.860, rel=1e-3)
    assert named[2] / unnamed[2] == pytest.approx(7.649 / 8.860, rel=1e-3)


@pytest.mark.parametrize("selector", ["base", "a cpu", "a b", ""])
def test_a_primary_that_names_nothing_is_refused(compare, sides, selector):
    with pytest.raises(library.Refused, match="names no comparison"):
        compare(*sides, files={"a.sql": "SELECT 1", "b.sql": "SELECT 1"}, primary=selector)


@pytest.mark.parametrize(
    ("options", "said"),
    [({"measure": "speed"}, "cannot be used"), ({"measure": "wal", "metric": "wal:size"}, "names both")],
)
def test_a_bad_measure_is_refused(options, said):
    with pytest.raises(library.Refused, match=said):
        make_study({"variants": ["8k", "4k"], **options})


def test_having_a_setting_at_all_changes_no_memory(compare, installed):
    sides = f"{installed},name=base", f"{installed},set.geqo_effort=5,name=alike"
    [result] = compare(*sides, files={"q.sql": "SELECT 1"}, measure="memory").results
    assert abs(result.change_percent) < 2
