import csv
import gzip
import io
import itertools
import json
import re

import pytest

import pagelab as library
from pagelab.server.private_server import Server, create_private_cluster
from support import EXTENSION, output_of
from support.stand_in import COST


def by_label(run):
    assert run.failures == ()
    return {result.label: result for result in run.results}


def test_block_sizes_through_the_command(lab, pagelab):
    options = ["--workload", "pgbench-write", "--workload", "wide-values:medium,rows=200", "--scale", "1"]
    done = pagelab(
        "compare",
        "8k",
        "4k",
        *options,
        "--budget",
        "1ms",
        "--set",
        "temp_buffers=2000",
        "--out",
        "run",
        "--json",
    )
    shown = json.loads(done.stdout)
    writes, wide = shown["results"]
    assert (writes["workload"], writes["variant"], writes["baseline"], writes["point"]) == (
        "pgbench-write",
        "4k",
        "8k",
        {},
    )
    assert writes["low_percent"] <= writes["change_percent"] <= writes["high_percent"]
    assert writes["rounds"] == 3
    assert [variant["relinked"] for variant in shown["variants"]] == [True, True]

    large, small = writes["on_baseline"], writes["on_variant"]
    assert small["counters"]["wal_bytes"] < 0.7 * large["counters"]["wal_bytes"]
    assert small["counters"]["wal_records.Heap"] >= 2
    assert small["load"]["latency_p50_seconds"] > 0
    assert ("latency_p99_seconds" in small["load"]) == (small["load"]["attempted_transactions"] >= 1000)
    differing = {name for name, value in large["settings"].items() if small["settings"][name] != value}
    assert differing == {"block_size"}
    assert (small["settings"]["effective_cache_size"], small["settings"]["temp_buffers"]) == (
        "4GB",
        "16000kB",
    )
    assert (
        wide["on_baseline"]["counters"]["toast_bytes"]
        < 200 * 1440
        < wide["on_variant"]["counters"]["toast_bytes"]
    )

    assert pagelab("report", "run", "--json").stdout == done.stdout
    text = pagelab("report", "run").stdout
    assert all(word in text for word in ("4k against 8k", "WAL", "TOAST size", "after a checkpoint"))
    assert max(map(len, text.splitlines())) <= 72


def test_verdicts_formats_and_exit_status_from_a_study_file(lab, installed, pagelab):
    (lab / "study").mkdir()
    (lab / "study/cost.sql").write_text(COST)
    costs = {"base": 4, "=up|<b>": 5, "down": 3, "nearly": 4.04}
    variants = json.dumps([f"set.random_page_cost={cost},name={name}" for name, cost in costs.items()])
    (lab / "study/s.toml").write_text(
        f'variants = {variants}\nbase = "{installed}"\n'
        'workloads = ["cost.sql"]\nmetric = "cost"\nbudget = "1ms"'
    )
    text = pagelab("run", "study/s.toml", "--out", "run", "--fail-on-slower", status=3).stdout
    assert "slower, within the margin" in " ".join(text.split())
    found = [(result.verdict, round(result.change_percent, 6)) for result in library.read_run("run").results]
    assert found == [("slower", 25), ("faster", -25), ("same", 1)]
    assert r"| cost | =up\|\<b\> |" in pagelab("report", "run", "--format", "markdown").stdout
    first = next(csv.DictReader(io.StringIO(pagelab("report", "run", "--format", "csv").stdout)))
    assert (first["variant"], float(first["variant_value"])) == ("'=up|<b>", pytest.approx(5))


def test_each_round_has_fresh_servers_a_shared_fresh_layout_and_swapped_data(compare, lab):
    # The servers themselves write down what they are.
    (lab / "diary").touch()
    (lab / "diary").chmod(0o666)
    facts = "$(readelf -n /proc/%s/exe | grep Build.ID | tr -d [:space:])"
    program = f"echo %s %s $PWD {facts} >> {lab}/diary"
    note = f"""DO $$ BEGIN EXECUTE format('COPY (SELECT LIMIT 0) TO PROGRAM %L',
        format('{program}', current_setting('work_mem'), pg_backend_pid(), pg_backend_pid())); END $$"""
    by_label(compare("8k", "8k,set.work_mem=8MB", files={"note.sql": note}, seed=1))

    lines = [line.split() for line in (lab / "diary").read_text().splitlines()]
    rounds = [list(turns) for _, turns in itertools.groupby(lines, key=lambda line: line[3])][1:]
    assert len(rounds) >= 3
    assert len({pid for turns in rounds for _, pid, _, _ in turns}) == 2 * len(rounds)
    baselines_data = [next(place for side, _, place, _ in turns if side == "4MB") for turns in rounds]
    assert baselines_data[0] != baselines_data[1] != baselines_data[2]
    assert {side for turns in rounds for side, _, _, _ in turns[::2]} == {"4MB", "8MB"}


def test_data_that_a_setting_changes_is_not_shared(compare, installed):
    files = {
        "setup.psql": "CREATE TABLE t AS SELECT repeat('abc', 100000) AS v",
        "size.sql": "SELECT pg_column_size(v) AS bytes FROM t",
    }
    other = f"{installed},set.default_toast_compression=lz4"
    [result] = compare(installed, other, files=files, setup="setup.psql", metric="bytes").results
    assert result.verdict == "faster"
    assert result.low_percent == pytest.approx(result.high_percent)


def test_plans_and_counters_that_changed(compare, installed):
    other = f"{installed},set.work_mem=64kB,set.enable_seqscan=on"
    results = by_label(
        compare(installed, other, workloads=["sort:in-memory", "index-only-scan"], scale=0.1, out="run")
    )
    sort, scan = results["sort:in-memory"], results["index-only-scan"]
    assert (sort.on_baseline.counters["sort_runs"], sort.on_baseline.counters["temp_bytes"]) == (0, 0)
    assert sort.on_variant.counters["sort_runs"] > 1
    assert sort.on_variant.counters["temp_bytes"] > 5000 * 50
    assert any("has no Index Only Scan" in warning for warning in scan.warnings)
    assert (
        "Seq Scan on items"
        in library.format_run(library.read_run("run")).partition("plan of index-only-scan changed")[2]
    )


def test_a_users_files_as_people_save_them(compare, lab):
    (lab / "rows.csv").write_text("3,c\n")
    setup = (
        '\\set ON_ERROR_STOP on\nCREATE TABLE "Größe" (id int PRIMARY KEY, v text);\n'
        'ALTER TABLE "Größe" OWNER TO "some one";\nCOPY "Größe" FROM stdin;\n1\té;\n2\tb\n\\.\n'
        "\\copy \"Größe\" FROM 'rows.csv' (FORMAT csv)\n"
    )
    counted = "-- how many?\n\\timing\nDO $$ BEGIN PERFORM 1; END $$;\n"
    counted += 'COPY "Größe" TO STDOUT;\nSELECT count(*) AS n FROM "Größe"'
    files = {
        "setup.psql": setup.replace("\n", "\r\n").encode("utf-8-sig"),
        "count it.sql": counted.replace("\n", "\r\n").encode("utf-16"),
        "insert.sql": 'INSERT INTO "Größe" VALUES (9, \'x\'); SELECT count(*) AS n FROM "Größe";',
        "script.sql": '\ufeff\\set id random(1, 3)\r\nSELECT v FROM "Größe" WHERE id = :id',
    }
    results = by_label(compare(files=files, setup="setup.psql", metric="n"))
    assert results["count it"].on_variant.value == pytest.approx(3)
    assert results["insert"].on_variant.value == pytest.approx(4)  # Every round starts from the same data.
    assert "once a round" in results["insert"].warnings[0]
    assert results["script"].warnings == ()
    assert results["script"].on_variant.load["transactions_per_second"] > 0

    (lab / "rows.csv").write_text("3,c\n4,d\n")
    [result] = compare(workloads=["count it.sql"], setup="setup.psql", metric="n").results
    assert result.on_variant.value == pytest.approx(4)


@pytest.mark.parametrize(
    "form",
    ["plain", "custom", *(pytest.param(form, marks=pytest.mark.wide) for form in ("tar", "directory"))],
)
def test_a_dump_as_the_setup(compare, lab, bindir, form):
    create_private_cluster(bindir("4k"), lab / "c")
    with Server(bindir("4k"), lab / "c") as server:
        for statement in ("CREATE ROLE reader", "CREATE DATABASE shop"):
            server.connect().execute(statement)
        server.connect("shop").execute(
            "CREATE TABLE t AS SELECT generate_series(1, 7); GRANT ALL ON t TO reader"
        )
        output_of(bindir("4k") / "pg_dump", "-C", "-F", form, "-f", "dump", server.conninfo("shop"))
    if form == "plain":
        (lab / "dump").write_bytes(gzip.compress((lab / "dump").read_bytes()))
    files = {"n.sql": "SELECT count(*) AS n FROM t"}
    assert by_label(compare(files=files, setup="dump", metric="n"))["n"].on_variant.value == pytest.approx(7)


def test_work_that_is_used_up_runs_once_a_round_and_an_undone_setting_is_noted(compare):
    files = {
        "setup.psql": """CREATE TABLESPACE s LOCATION '';
            CREATE TABLE t TABLESPACE s AS SELECT generate_series(1, 9000) i;
            DELETE FROM t WHERE i % 2 = 0""",
        "vacuum.sql": "VACUUM t",
        "hidden.sql": "WITH gone AS (DELETE FROM t RETURNING i) SELECT count(*) FROM gone",
        "read.sql": "SET work_mem = '1MB'; SELECT count(*) FROM t",
    }
    results = by_label(compare(files=files, setup="setup.psql", set={"work_mem": "2MB"}))
    said = {label: " ".join(result.warnings) for label, result in results.items()}
    assert [label for label in said if "once a round" in said[label]] == ["vacuum", "hidden"]
    assert [label for label in said if "overrides work_mem" in said[label]] == ["read"]


def test_a_copied_workload_file_and_cached_data(compare, lab, lab_cache, pagelab):
    copied = pagelab("workloads", "vacuum").stdout.replace("100_000", "2000")
    run = compare(files={"mine.toml": copied}, workloads=["mine.toml:dense"])
    assert by_label(run)["mine:dense"].on_variant.counters["index_passes"] == 1
    cached = {path: path.stat().st_ino for path in lab_cache.glob("data/*/cluster")}
    compare(workloads=["mine.toml:sparse"], set={"work_mem": "9MB"})
    assert {path: path.stat().st_ino for path in lab_cache.glob("data/*/cluster")} == cached


def test_replay_is_timed_on_each_variants_own_wal(compare, installed):
    run = compare(installed, f"{installed},set.full_page_writes=off", workloads=["wal-replay"], scale=0.02)
    [result] = by_label(run).values()
    assert result.on_variant.counters["wal_bytes"] < result.on_baseline.counters["wal_bytes"]


def test_an_extension_never_touches_the_users_install(compare, bindir):
    installed = f"bindir={bindir('4k')},extension={EXTENSION}"
    files = {"setup.psql": "CREATE EXTENSION page_size", "size.sql": "SELECT page_size()"}
    run = compare(installed, installed, files=files, setup="setup.psql", metric="page_size")
    assert by_label(run)["size"].on_variant.value == pytest.approx(4096)
    assert not (bindir("4k").parent / "lib/page_size.so").exists()


@pytest.mark.wide
@pytest.mark.parametrize("variants", [("8k", "32k"), ("4k,pg=15", "1k")])
def test_every_built_in_workload(compare, build, variants):
    for spec in variants:
        build(spec)
    results = by_label(compare(*variants, workloads=["all"], scale=0.1))
    assert len(results) == 19
    assert not [
        warning
        for result in results.values()
        for warning in result.warnings
        if re.search("has no|once a round", warning)
    ]
    logged, unlogged = (
        results[f"matview-refresh:{case}"].on_variant.counters for case in ("logged", "unlogged")
    )
    assert unlogged["wal_records"] < 100 < 5000 < logged["wal_records"]


@pytest.mark.wide
def test_tpch_and_direct_io(compare, lab):
    results = by_label(compare(workloads=["tpch:scale=0.01", "pgbench-read:uncached,scale=1"]))
    assert len(results) == 23
    uncached = results["pgbench-read:uncached,scale=1"]
    assert (
        uncached.on_variant.settings.get("debug_io_direct") == "data"
        or "Direct I/O is off" in uncached.warnings[0]
    )
    (lab / "own").mkdir()
    (lab / "own/q07.sql").write_text(
        "CREATE VIEW v AS SELECT * FROM nation; SELECT count(*) FROM v; DROP VIEW v;"
    )
    assert list(by_label(compare(workloads=["tpch:queries=own"], scale=0.01))) == ["tpch:q7"]


@pytest.mark.wide
def test_stock_releases_are_compared_with_a_warning(compare, build):
    for spec in ("stock=14", "stock=17"):
        build(spec)
    run = compare("stock=14", "stock=17", "8k", workloads=["vacuum:dense", "sort:spilling"], scale=0.5)
    assert run.failures == ()
    assert run.results[0].on_baseline.counters["index_passes"] == 1
    assert run.results[2].on_baseline.counters["sort_runs"] > 1
    assert any("may be code layout" in warning for warning in run.warnings)
    assert any("a stock binary and a local one" in warning for warning in run.warnings)


def test_the_command_line_can_replace_a_studys_length_but_not_a_runs(lab, installed, pagelab):
    (lab / "one.sql").write_text("SELECT 1")
    (lab / "s.toml").write_text(f'variants = {[installed] * 2}\nworkloads = "one.sql"\nrounds = 9000')
    assert json.loads(pagelab("run", "s.toml", "--budget=1ms", "--out=run", "--json").stdout)["rounds"] == 3
    assert "cannot be changed" in pagelab("run", "run", "--rounds=4", status=2).stderr


@pytest.mark.parametrize("size", [4, pytest.param(32, marks=pytest.mark.wide)])
def test_settings_counted_in_blocks_are_recorded_in_bytes(compare, bindir, size):
    variants = [f"bindir={bindir(spec)},set.temp_buffers=1000" for spec in (f"{size}k", "8k")]
    run = compare(*variants, files={"one.sql": "SELECT 1"}, set={"shared_buffers": "64MB"})
    [result] = library.read_run(run.directory).results
    for side in (result.on_baseline, result.on_variant):
        assert side.settings["shared_buffers"] == "64MB"
        assert side.settings["temp_buffers"] == f"{1000 * size}kB"
        assert side.settings["effective_cache_size"] == f"{size // 2}GB"
        assert side.settings["segment_size"] == "1GB"
