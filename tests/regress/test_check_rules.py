"""Each rule, with the nearest wrong answer that it must not excuse."""

import pytest

from pagelab.regress.classification import Classifier
from pagelab.regress.suite_results import crashes_in
from pagelab.regress.transcripts import Script, isolation_output_pairs

TOO_BIG = "ERROR:  row is too big: size 5000, maximum size 4064"
ABORTED = "ERROR:  current transaction is aborted, commands ignored until end of transaction block"


def table(header, *rows):
    """As psql aligns it. Cells are separated by commas."""
    grid = [line.split(",") for line in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
    first, *rest = (
        "|".join(f" {cell:{width}} " for cell, width in zip(row, widths, strict=True)) for row in grid
    )
    return "\n".join(
        [first, "+".join("-" * (width + 2) for width in widths), *rest, f"({len(rows)} rows)", ""]
    )


def plan(*rows):
    return table("QUERY PLAN", *rows)


def rules(*steps, block_size=4096):
    """A step is a statement; or a statement, its expected output and its actual one."""
    steps = [(step, "", "") if isinstance(step, str) else step for step in steps]
    script = Script("".join(f"{step[0]}\n\n" for step in steps))
    outputs = (
        "".join(f"{step[0]}\n" + f"{step[side]}\n" * bool(step[side]) for step in steps) for side in (1, 2)
    )
    return [found.rule for found in Classifier("s", block_size).classify("t", script.output_pairs(*outputs))]


ROWS, TIES_SWAPPED, REVERSED = (
    table("a,b", *rows) for rows in (("1,x", "1,y", "2,z"), ("1,y", "1,x", "2,z"), ("2,z", "1,y", "1,x"))
)


@pytest.mark.parametrize(
    ("statement", "actual", "rule"),
    [
        ("SELECT * FROM t;", REVERSED, "order"),
        ("SELECT a, rank() OVER (ORDER BY a) b FROM t; -- order by a", REVERSED, "order"),
        ("SELECT * FROM t\n  ORDER BY a;", TIES_SWAPPED, "order"),
        ("SELECT t.a, b FROM t ORDER BY t.a DESC NULLS LAST LIMIT 3;", TIES_SWAPPED, "order"),
        ("SELECT * FROM t ORDER BY a;", REVERSED, "unexplained"),
        ("(SELECT * FROM t ORDER BY 1);", REVERSED, "unexplained"),
        ("SELECT * FROM t ORDER BY 1, 2;", TIES_SWAPPED, "unexplained"),
        ("SELECT a, b FROM t ORDER BY hidden;", TIES_SWAPPED, "unexplained"),
        ("SELECT t.a, t.b FROM t, u ORDER BY u.a;", TIES_SWAPPED, "unexplained"),
        ("SELECT * FROM t;", table("a,b", "2,z", "1,y", "1,y"), "unexplained"),
        ("SELECT * FROM t;", table("a,b", "2,x", "1,y", "1,z"), "unexplained"),
        ("SELECT * FROM t;", table("a,b", "2,z", "1,y"), "unexplained"),
        ("SELECT * FROM t;", f"WARNING:  leak\n{REVERSED}", "unexplained"),
        ("\\dt", REVERSED, "unexplained"),
    ],
)
def test_order(statement, actual, rule):
    assert rules((statement, ROWS, actual)) == [rule]


@pytest.mark.parametrize(("ending", "rule"), [("", "order"), (" ORDER BY a", "unexplained")])
def test_order_through_cursors_prepared_statements_and_copy(ending, rule):
    query = f"SELECT * FROM t{ending}"
    assert rules(f"DECLARE c CURSOR FOR {query};", ("FETCH ALL c;", ROWS, REVERSED)) == [rule]
    assert rules(f"PREPARE p AS {query};", ("EXECUTE p;", ROWS, REVERSED)) == [rule]
    assert rules((f"COPY ({query}) TO stdout;", "1\n2", "2\n1")) == [rule]


@pytest.mark.parametrize(
    ("expected", "actual", "rule"),
    [
        (plan("Seq Scan on t"), plan("Index Scan using i on t"), "plan"),
        (plan("Gather", "Workers Planned: 1"), plan("Gather", "Workers Planned: 2"), "plan"),
        (plan("Seq Scan on t", "Filter: (a = 3)"), plan("Seq Scan on t", "Filter: (a = 4)"), "unexplained"),
        (plan("Sort (actual rows=5 loops=1)"), plan("Seq Scan (actual rows=4 loops=1)"), "unexplained"),
        (plan("Seq Scan on t"), "ERROR:  could not devise a query plan", "unexplained"),
    ],
)
def test_plan(expected, actual, rule):
    assert rules(("EXPLAIN SELECT * FROM t;", expected, actual)) == [rule]


@pytest.mark.parametrize(("row", "rule"), [("7,10", "plan"), ("10,9", "unexplained")])
def test_an_estimate_may_move_but_not_the_count_beside_it(row, rule):
    function = "CREATE FUNCTION f(text) RETURNS record AS $$\nBEGIN EXECUTE 'explain ' || $1; END;\n$$;"
    asked = ("SELECT * FROM f('q');", table("estimated,actual", "10,10"), table("estimated,actual", row))
    assert rules(function, asked) == [rule]


@pytest.mark.parametrize(
    ("block_size", "expected", "actual", "rule"),
    [
        (4096, "", TOO_BIG, "limit"),
        (4096, "", TOO_BIG.replace("4064", "4000"), "unexplained"),
        (4096, "", TOO_BIG.replace("5000", "4064"), "unexplained"),
        (4096, "", "ERROR:  division by zero", "unexplained"),
        (8192, "", TOO_BIG, "unexplained"),
        (32768, "", "ERROR:  row is too big: size 40000, maximum size 32736", "unexplained"),
        (32768, "ERROR:  row is too big: size 9000, maximum size 8160", "", "limit"),
        (32768, "ERROR:  row is too big: size 40000, maximum size 8160", "", "unexplained"),
        (32768, "ERROR:  index row requires 9000 bytes, maximum size is 8191", "", "unexplained"),
        (4096, "ERROR:  row is too big: size 9000, maximum size 8160", "", "unexplained"),
    ],
)
def test_limit(block_size, expected, actual, rule):
    assert rules(("INSERT INTO t VALUES (x);", expected, actual), block_size=block_size) == [rule]


def count(name):
    return f"SELECT count(*) FROM {name};", table("count", "1"), table("count", "0")


def test_a_limit_explains_only_what_it_touched_and_only_while_that_lasts():
    failed = ("INSERT INTO t SELECT * FROM source;", "", TOO_BIG)
    assert rules(count("t"), failed, count("t"), count("source")) == [
        "unexplained",
        "limit",
        "after-limit",
        "unexplained",
    ]
    assert rules(failed, "CREATE TABLE u AS TABLE t;", count("u")) == ["limit", "after-limit"]
    assert rules(failed, "DROP TABLE t;", "CREATE TABLE t (a int);", count("t")) == ["limit", "unexplained"]
    assert rules(failed, "TRUNCATE t;", count("t")) == ["limit", "unexplained"]
    no_index = (
        "CREATE INDEX i ON t (a);",
        "",
        "ERROR:  index row size 2000 exceeds btree version 4 maximum 1336",
    )
    assert rules(no_index, count("t")) == ["limit", "unexplained"]


def test_a_limit_explains_an_aborted_transaction_to_its_end():
    aborted = ("SELECT 1;", table("a", "1"), ABORTED)
    failed = ("INSERT INTO t VALUES (x);", "", TOO_BIG)
    assert rules("BEGIN;", failed, aborted, "END;", "BEGIN;", aborted) == [
        "limit",
        "after-limit",
        "unexplained",
    ]
    assert rules(failed, "BEGIN;", aborted) == ["limit", "unexplained"]


@pytest.mark.parametrize(
    ("block_size", "row", "rule"),
    [(4096, "t,2", "pages"), (4096, "u,2", "unexplained"), (8192, "t,2", "unexplained")],
)
def test_pages(block_size, row, rule):
    asked = (
        "SELECT relname, relpages FROM pg_class;",
        table("relname,relpages", "t,1"),
        table("relname,relpages", row),
    )
    assert rules(asked, block_size=block_size) == [rule]


@pytest.mark.parametrize(
    ("command", "row", "rule"),
    [
        ("\\dt+", "t,1024 bytes", "pages"),
        ("\\dt+", "u,1024 bytes", "unexplained"),
        ("\\dt", "t,1 kB", "unexplained"),
    ],
)
def test_psqls_listings_may_show_other_sizes(command, row, rule):
    assert rules((command, table("Name,Size", "t,0 bytes"), table("Name,Size", row))) == [rule]


@pytest.mark.parametrize(("said", "rule"), [("NOTICE:  saw: 2", "pages"), ("WARNING:  leak", "unexplained")])
def test_another_sample_brings_other_messages_of_the_same_kind(said, rule):
    expected, actual = f"NOTICE:  saw: 1\n{table('a', '1')}", f"{said}\n{table('a', '2')}"
    assert rules(("SELECT a FROM t TABLESAMPLE BERNOULLI (50) WHERE saw(a);", expected, actual)) == [rule]


def test_a_name_that_is_only_alike_reaches_no_definition():
    definitions = ("DECLARE a CURSOR FOR SELECT ctid FROM t;", "CREATE VIEW b AS SELECT ctid FROM t;")
    wrong = table("a", "1"), table("a", "2")
    assert rules(*definitions, ("""SELECT a FROM f('{"b": 1}');""", *wrong)) == ["unexplained"]
    assert rules(*definitions, ("FETCH NEXT FROM a;", *wrong), ("SELECT * FROM b;", *wrong)) == ["pages"] * 2


@pytest.mark.parametrize(("source", "rule"), [("pg_stat_io", "pages"), ("orders", "unexplained")])
def test_a_variable_counts_pages_if_its_query_did(source, rule):
    asked = ("SELECT :io_n > 0 AS a;", table("a", "t"), table("a", "f"))
    assert rules(f"SELECT sum(reads) AS n FROM {source} \\gset io_", asked) == [rule]


@pytest.mark.parametrize(
    ("added", "rule"), [('"i" btree (a)', "after-limit"), ('"j" btree (a)', "unexplained")]
)
def test_an_index_that_now_fits_shows_in_its_table(added, rule):
    made = (
        "CREATE INDEX i ON t (a);",
        "ERROR:  index row size 3000 exceeds btree version 4 maximum 2704",
        "",
    )
    assert rules(made, ("\\d t", "Indexes:", f"Indexes:\n{added}"), block_size=32768) == ["limit", rule]
    assert rules(made, ("\\d t", "", f"Indexes:\n{added}"), block_size=32768) == ["limit", rule]


@pytest.mark.parametrize(
    ("first", "second", "rule"),
    [("row: 1", "row: 2", "order"), ("trig1 fired", "trig2 fired", "unexplained")],
)
def test_messages_may_follow_their_rows_but_not_change_their_own_order(first, second, rule):
    outputs = (f"NOTICE:  {one}\nNOTICE:  {other}" for one, other in ((first, second), (second, first)))
    assert rules(("UPDATE t SET a = 1;", *outputs)) == [rule]


def test_output_that_stops_short_is_unexplained():
    script = Script("COPY t FROM stdin;\n1\n\\.\nSELECT * FROM t;\nSELECT 2;\n")
    start = "COPY t FROM stdin;\nSELECT * FROM t;\n"
    output_pairs = script.output_pairs(f"{start}{ROWS}\nSELECT 2;\n", f"{start}{REVERSED}\n")
    [found] = Classifier("s", 4096).classify("t", output_pairs)
    assert (found.rule, found.line, found.statement) == ("unexplained", 4, "SELECT * FROM t;")


def test_isolation_output_is_sorted_by_step_unless_the_steps_changed():
    def sort(actual):
        output_pairs = isolation_output_pairs(
            f"{start}step a: SELECT * FROM t;\nx\n-\n1\n2\n(2 rows)\n", start + actual
        )
        return [found.rule for found in Classifier("s", 4096).classify("t", output_pairs)]

    start = "Parsed test spec with 2 sessions\n\nstarting permutation: a\n"
    assert sort("step a: SELECT * FROM t;\nx\n-\n2\n1\n(2 rows)\n") == ["order"]
    assert sort("step a: SELECT * FROM t;\nx\n-\n1\n3\n(2 rows)\n") == ["unexplained"]
    assert sort("step a: SELECT * FROM t; <waiting ...>\nx\n-\n1\n2\n(2 rows)\n") == ["unexplained"]


def test_a_crash_is_what_the_server_reports_and_not_what_it_quotes():
    start = "2026-01-01 10:00:00.000 UTC [7] "
    assert crashes_in(f"{start}STATEMENT:  SELECT 'PANIC:  was terminated by signal'\n") == []
    assert crashes_in(f'{start}LOG:  background worker "w" (PID 8) exited with exit code 1\n') == []
    assert crashes_in(f"{start}PANIC:  stuck spinlock\n") == ["PANIC:  stuck spinlock"]
    assert crashes_in('TRAP: failed Assert("x"), File: "a.c"\n') == ['TRAP: failed Assert("x"), File: "a.c"']
