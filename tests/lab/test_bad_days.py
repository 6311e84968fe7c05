import json
import os
import signal
import sqlite3
import subprocess
from pathlib import Path

import pytest

import pagelab as library
from pagelab.base.files import file_sha256
from pagelab.base.processes import start_process
from pagelab.errors import Refused
from pagelab.server.private_server import Server, create_private_cluster
from support import PAGELAB, output_of, wait_until


def servers_under(directory):
    """Every process of a server works in its data directory."""
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        try:
            found += [pid] * os.readlink(f"/proc/{pid}/cwd").startswith(str(directory))
        except OSError:
            continue
    return found


def stored_samples(directory):
    try:
        with sqlite3.connect(f"file:{directory}/run.sqlite?mode=ro", uri=True) as connection:
            return connection.execute("SELECT * FROM samples ORDER BY round").fetchall()
    except sqlite3.OperationalError:
        return []


def start_run(installed, out, rounds):
    Path("nap.sql").write_text("SELECT pg_sleep(0.1)")
    command = [
        PAGELAB,
        "compare",
        installed,
        installed,
        "--workload",
        "nap.sql",
        "--rounds",
        str(rounds),
        "--out",
        out,
    ]
    return start_process(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def test_a_workload_that_fails_is_marked_and_the_rest_go_on(compare, installed, lab_cache):
    files = {
        "error.sql": "SELECT 1 / (current_setting('work_mem') = '4MB')::int",
        "crash.sql": """DO $$ BEGIN
            EXECUTE format('COPY (SELECT) TO PROGRAM %L', 'kill -9 ' || pg_backend_pid()); END $$""",
        "slow.sql": "SELECT pg_sleep(30)",
        "rows.sql": "SHOW work_mem",
        "open.sql": "BEGIN; SELECT 1",
        "fine.sql": "SELECT i FROM generate_series(1, 50) i ORDER BY md5(i || current_setting('work_mem'))",
        "clock.sql": "SELECT clock_timestamp()",
        "broken.toml": 'setup = "CREATE TABEL t ()"\nrun = "SELECT 1"',
    }
    other = f"{installed},set.work_mem=8MB,name=other"
    run = compare(f"{installed},name=base", other, files=files, workloads=list(files), timeout="1s")
    failures = {failure.workload: failure for failure in run.failures}
    assert (failures["error"].variant, "division by zero" in failures["error"].log) == ("other", True)
    assert "crashed" in failures["crash"].cause
    assert "signal 9" in failures["crash"].log
    assert ("time limit" in failures["slow"].cause, "pg_sleep" in failures["slow"].log) == (True, True)
    assert "(8MB) instead of (4MB)" in failures["rows"].cause
    assert "transaction open" in failures["open"].cause
    assert "TABEL" in failures["broken"].cause
    assert [(result.workload, len(result.warnings)) for result in run.results] == [("fine", 0), ("clock", 1)]
    assert "division by zero" in library.format_run(run)
    assert servers_under(lab_cache) == []


@pytest.mark.parametrize(
    ("variant", "said"),
    [
        ("8k,set.work_mam=1MB", 'Did you mean "work_mem"'),
        ("8k,set.work_mem=lots", "lots"),
        ("8k,set.shared_buffers=7TB", "more memory than this machine has"),
        ("8k,set.temp_file_limit=0,set.work_mem=64kB", "stop the lab's own queries"),
        ("8k,set.data_directory=/tmp", "the lab needs"),
        ("8k,set.shared_preload_libraries=nothing", "nothing"),
        ("8k,patch=bad.patch", "does not apply"),
        ("bindir=/nowhere", "has no postgres"),
    ],
)
def test_refused_before_measuring(compare, lab, variant, said):
    (lab / "bad.patch").write_text("--- a/src/none.c\n+++ b/src/none.c\n@@ -1 +1 @@\n-a\n+b\n")
    with pytest.raises(Refused, match=said):
        compare("8k", variant, workloads=["seq-scan"], out="run")
    assert not (lab / "run").exists()


def test_a_statement_too_long_for_the_budget_is_pointed_out_while_it_runs(compare, lab_cache):
    def listen(event):
        if "too long for a budget" in getattr(event, "text", ""):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        compare(files={"long.sql": "SELECT pg_sleep(600)"}, budget="5s", progress=listen)
    assert servers_under(lab_cache) == []


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_run_leaves_no_server_and_goes_on(lab, lab_cache, installed, pagelab, stop):
    process = start_run(installed, "run", rounds=3)
    finished = wait_until(lambda: servers_under(lab_cache) and stored_samples("run"))
    os.killpg(process.pid, stop)
    said = process.communicate()[1]
    assert stop == signal.SIGKILL or (process.returncode, "pagelab run" in said) == (128 + stop, True)
    wait_until(lambda: not servers_under(lab_cache))
    assert "unfinished" in pagelab("report", "run").stdout

    if stop == signal.SIGKILL:
        (lab / "nap.sql").write_text("SELECT 2")
        assert "differs from this one in its workloads" in pagelab("run", "run", status=2).stderr
        (lab / "nap.sql").write_text("SELECT pg_sleep(0.1)")
        assert json.loads(pagelab("run", lab / "run", "--json", cwd="/").stdout)["results"][0]["rounds"] == 3
        assert stored_samples("run")[: len(finished)] == finished
        assert os.listdir(lab_cache / "work") == []


def test_two_runs_at_once_warn_about_each_other(lab, installed, compare, pagelab):
    first = start_run(installed, "first", rounds=1000)
    try:
        wait_until(lambda: stored_samples("first"))
        second = compare(files={"one.sql": "SELECT 1"})
        assert any(str(first.pid) in warning for warning in second.warnings)
        wait_until(
            lambda: any("Another pagelab run" in warning for warning in library.read_run("first").warnings)
        )
        assert "another pagelab is measuring" in pagelab("run", "first", status=2).stderr
    finally:
        first.terminate()
        first.communicate()
    assert (len(second.results), second.failures) == (1, ())


def test_a_stored_run_answers_only_for_its_own_inputs(compare):
    assert compare(files={"q.sql": "SELEC 1"}, out="run").failures
    finished = compare(files={"q.sql": "SELECT 1"}, out="run")  # The first attempt measured nothing.
    assert compare(files={"q.sql": "SELECT 1"}, out="run").results == finished.results != ()
    with pytest.raises(Refused, match="differs from this one in its workloads"):
        compare(files={"q.sql": "SELECT 2"}, out="run")


def test_a_setup_file_makes_no_tablespace_outside(compare, lab):
    files = {"setup.psql": f"create tablespace s\nlocation '{lab}';", "q.sql": "SELECT 1"}
    with pytest.raises(Refused, match="would make a tablespace"):
        compare(files=files, setup="setup.psql")


def test_what_is_not_a_run_is_left_alone(lab, compare, pagelab):
    (lab / "run.sqlite").write_text("not a database, and long enough for SQLite to be sure of it" * 9)
    assert "run.sqlite" in pagelab("report", lab, status=1).stderr
    assert "not a run" in pagelab("report", "missing", status=2).stderr
    (lab / "run.sqlite").rename("mine")
    with pytest.raises(Refused, match="neither a run nor empty"):
        compare(workloads=["sort"], out=lab)


@pytest.mark.parametrize("origin", ["cluster", "backup"])
def test_the_users_cluster_is_only_ever_copied(compare, lab, lab_cache, bindir, origin):
    def fingerprint():
        return {
            path: (file_sha256(path), path.stat().st_mtime_ns)
            for path in lab.glob("[cbs][alp]*/**/*")
            if path.is_file()
        }

    create_private_cluster(bindir("4k"), lab / "cluster", superuser="dba")
    (lab / "space").mkdir(mode=0o700)
    files = {"write.sql": "INSERT INTO t VALUES (0); DELETE FROM t WHERE i = 0; SELECT count(*) AS n FROM t"}
    with Server(bindir("4k"), lab / "cluster", superuser="dba") as server:
        server.account.give(lab / "space")
        for statement in (f"CREATE TABLESPACE s LOCATION '{lab}/space'", 'CREATE DATABASE "my shop"'):
            server.connect().execute(statement)
        server.connect("my shop").execute("CREATE TABLE t TABLESPACE s AS SELECT generate_series(1, 42) i")
        mapping = f"{lab}/space={lab}/space-copy"
        output_of(
            bindir("4k") / "pg_basebackup",
            "-d",
            server.conninfo(),
            "-D",
            "backup",
            "-RNc",
            "fast",
            "-T",
            mapping,
        )
        with pytest.raises(Refused, match="is running"):
            compare("4k", "4k", files=files, from_cluster="cluster")
    with (lab / origin / "postgresql.auto.conf").open("a") as file:
        file.write(f"data_directory = '{lab / origin}'\nshared_preload_libraries = 'missing'\n")

    before, cached_tablespaces = fingerprint(), set(lab_cache.glob("**/pg_tblspc/*"))
    run = compare(
        f"bindir={bindir('4k')}", "name=sized like the cluster", files=files, from_cluster=origin, metric="n"
    )
    assert (run.failures, run.results[0].on_variant.value) == ((), pytest.approx(42))
    assert fingerprint() == before
    assert set(lab_cache.glob("**/pg_tblspc/*")) == cached_tablespaces
    if origin == "backup":
        run = compare("4k", "8k", files=files, from_cluster=origin, metric="n", out=lab / "converted")
        assert (run.failures, run.results[0].on_variant.value) == ((), pytest.approx(42))
        assert run.results[0].on_variant.settings["block_size"] == "8192"
        assert fingerprint() == before
