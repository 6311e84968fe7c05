"""An error names its cause, once, with the line of the user's file."""

import json

import pytest

from pagelab.errors import Refused
from pagelab.server.private_server import Server, create_private_cluster
from pagelab.text.sql_scripts import is_pgbench_script, split_statements
from support import output_of

ASCII_LOCALE = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
PREAMBLE = "-- It's a comment;\n\\set a 1 + \\\n  2\nSELECT 1 AS one \\gset\nSELECT ';'; SELECT 2;;\n"
ABORTS = {
    "\\set k random_zipfian(1, 500, 0.99)": ":6: zipfian parameter must be in range",
    "\\set k random(1, :nrows)": ':6: undefined variable "nrows"',
    "SELECT 1\nLIMIT :nrows": ':7: ERROR: syntax error at or near ":". A variable that no \\set defines',
    "\\set k random(1,": ":6: syntax error",
    "\\endpipeline": ":6: not in pipeline mode",
    "\\startpipeline": ": end of script reached with pipeline open",
    "SELECT 1 AS n WHERE false \\gset": ":6: expected one row, got 0",
    "SELECT 1 \\; SELECT 2;\n/* ; */ SELECT 1 / 0;": ":7: ERROR: division by zero",
    "DO $$ BEGIN RAISE 'no' USING ERRCODE = '40001'; END $$": "every transaction failed: ERROR: no",
}


def test_a_pgbench_script_that_aborts_names_its_cause_and_line(compare):
    files = {f"s{number}.pgbench": PREAMBLE + script for number, script in enumerate(ABORTS)}
    run = compare(files=files, workloads=[f"{name}:clients=3,transactions=2" for name in files])
    for failure, name, said in zip(run.failures, files, ABORTS.values(), strict=True):
        assert failure.cause.startswith(name * said.startswith(":") + said)


def test_a_script_with_a_pipeline_is_measured(compare):
    script = "\\set i random(1, 9)\n\\startpipeline\nSELECT :i;\nSELECT :i + 1;\n\\endpipeline"
    [result] = compare(files={"piped.sql": script}).results
    assert (result.protocol, result.on_variant.load["failed_transactions"], result.warnings) == (
        "extended",
        0,
        (),
    )


def test_an_sql_error_is_printed_once_with_its_line(lab, installed, pagelab):
    (lab / "q.sql").write_text("-- A report.\nSELECT 1;\n\nSELECT 'é',\n  relnam\nFROM pg_class;")
    (lab / "w.toml").write_text('# Mine.\nrun = "SELECT 1"\ncheck = """\nSELECT 2;\nSELECT 1 / 0"""')
    (lab / "s.toml").write_text("run = 'SELECT 1'\nsetup = '''\nSELECT 1;\nSELECT\n  missing'''")
    (lab / "p.pgbench").write_text("SELECT 1;\nSELECT sqrt(-1);")
    workloads = [f"--workload={name}" for name in ("q.sql", "w.toml", "s.toml", "p.pgbench:clients=3")]
    done = pagelab("compare", installed, installed, *workloads, status=1)
    printed = " ".join((done.stdout + done.stderr).split())
    for place, error in {
        "q.sql:5": 'column "relnam" does not exist',
        "w.toml:5": "division by zero",
        "s.toml:5": 'column "missing" does not exist',
        "p.pgbench:2": "cannot take square root",
    }.items():
        assert f"{place}: ERROR: {error}" in printed
        assert printed.count(error) == 1
    assert "Perhaps you meant" in printed


@pytest.mark.parametrize(
    ("text", "is_pgbench"),
    [
        ("\\set who 'x'\nSELECT :'who'", False),
        ("\\set who 'random(1, 2)'\nSELECT :who", False),
        ("\\set source items\nSELECT * FROM :source", False),
        ("\\set day 2024-01-01\nSELECT :'day'::date", False),
        ("\\timing\n\\set n 5\nSELECT :n", False),
        ("\\set scale 'x'\nSELECT :scale", False),
        ("\\set n 5\nSELECT :n", True),
        ("\\set n CASE WHEN :scale > 1e3 THEN 1 ELSE 2 END\nSELECT :n", True),
        ("\\set ID random(1, 5)\nSELECT :ID", True),
        ("\\set n typo\n\\sleep 1 ms", True),
    ],
)
def test_psqls_set_is_told_from_pgbenchs(text, is_pgbench):
    assert is_pgbench_script(text, "x") == is_pgbench


def test_variables_get_the_values_that_psql_gives_them(bindir, scratch):
    text = r"""\set who 'O''Neil \\ \101\tb'
\set n 1 2
\set both :n '+' :n
\set name 'a "b'
SELECT :'who', ':who', :both, 1::int, (ARRAY[5, 6])[1:m] AS :"name" FROM (SELECT 1 AS m) t;
\set n 3
SELECT :n
"""
    (scratch / "q.sql").write_text(text)
    create_private_cluster(bindir("8k"), scratch / "c")
    with Server(bindir("8k"), scratch / "c") as server:
        psql = [bindir("8k") / "psql", "-XA", "-d", server.conninfo()]
        ours = [word for statement in split_statements(text, "x") for word in ("-c", statement)]
        assert output_of(*psql, *ours) == output_of(*psql, "-f", scratch / "q.sql")
    with pytest.raises(Refused, match="line 2 of x runs another command"):
        split_statements("\n\\set today `date`", "x")


def test_a_file_with_psqls_variables_is_measured_as_sql(compare):
    [result] = compare(files={"q.sql": "\\set who 'xyz'\nSELECT length(:'who') AS n"}, metric="n").results
    assert (result.on_variant.value, result.on_variant.load) == (3, {})


def test_accented_names_and_values_in_an_ascii_locale(lab, installed, pagelab):
    query = "SELECT 1 + (current_setting('app.who') || current_setting('app.own') = 'Zoëñ')::int AS n"
    (lab / "größe.sql").write_text(query, encoding="utf-8")
    (lab / "s.toml").write_text(
        f'base = "{installed},set.app.own=ñ"\nvariants = ["name=é", "name=è"]\nworkloads = ["größe.sql"]\n'
        'metric = "n"\nbudget = "1ms"\n[set]\napp.who = "Zoë"',
        encoding="utf-8",
    )
    [result] = json.loads(pagelab("run", "s.toml", "--json", env=ASCII_LOCALE).stdout)["results"]
    assert (result["workload"], result["variant"], result["on_variant"]["value"]) == ("größe", "è", 2)


def test_the_callers_libpq_variables_do_not_reach_the_labs_connections(compare, monkeypatch):
    monkeypatch.setenv("PGSERVICE", "undefined")
    monkeypatch.setenv("PGCHANNELBINDING", "require")
    files = {"setup.psql": "CREATE TABLE only_here ()", "q.sql": "SELECT 1", "p.pgbench": "SELECT 1"}
    run = compare(files=files, setup="setup.psql", workloads=["q.sql", "p.pgbench"])
    assert (len(run.results), run.failures) == (2, ())


@pytest.mark.parametrize("command", ["report", "run", "workloads"])
def test_an_argument_too_many_is_named(pagelab, command):
    said = pagelab(command, "A", "B", status=2).stderr
    assert said.startswith(f'error: too many arguments for `pagelab {command}`: "B"')


def test_a_misspelt_setting_of_a_library_is_refused(compare, installed):
    loaded = f"{installed},set.shared_preload_libraries=auto_explain"
    with pytest.raises(Refused, match=r'Did you mean "auto_explain\.log_analyze"'):
        compare(loaded, f"{loaded},set.auto_explain.log_analyse=on", files={"q.sql": "SELECT 1"})


def test_a_setting_that_one_side_lacks_is_swept_on_the_other(compare, installed, build):
    # PostgreSQL 15 has no scram_iterations, so it stands in for the server without the patch.
    older = f"bindir={build('4k,pg=15').bindir},name=older"
    files = {"q.sql": "SELECT coalesce(current_setting('scram_iterations', true), '100')::int AS n"}
    run = compare(older, installed, files=files, metric="n", sweep="scram_iterations=100,200")
    shown = [(each.on_baseline.value, each.on_variant.value, each.verdict) for each in run.results]
    assert shown == [(100, 100, "same"), (100, 200, "slower")]
    assert '"older" has no scram_iterations' in " ".join(run.results[0].warnings)
    with pytest.raises(Refused, match='Did you mean "scram_iterations"'):
        compare(older, installed, files=files, sweep="scram_iteration=100,200")
