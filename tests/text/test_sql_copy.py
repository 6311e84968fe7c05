"""Reading COPY and \\copy in a workload."""

import pytest

from pagelab.errors import Refused
from pagelab.text.sql_scripts import Origin, is_pgbench_script, split_statements


def sent(statement):
    return statement.partition(" /* data ")[0]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("COPY t FROM stdin;\n1\tit's; /* $$\n\\N\t:a\n\\.\nSELECT 1", [b"1\tit's; /* $$\n\\N\t:a\n", None]),
        ("copy t (a)\n from STDIN csv; -- rows\n1\n\\.", [b"1\n"]),
        ("\\COPY t from stdin\n1\n  \\. \nSELECT 1;", [b"1\n", None]),
        ("COPY a FROM stdin; SELECT 1; COPY b FROM stdin;\n1\n\\.\n2\n\\.\n", [b"1\n", None, b"2\n"]),
        ("COPY a FROM stdin;\n\\.\nCOPY b FROM stdin;\n\n\\.\n", [b"", b"\n"]),
        ("COPY t FROM stdin;\n1\n2", [b"1\n2\n"]),
        ("COPY t FROM stdin;\n1\n2\n\n\n", [b"1\n2\n"]),
        ("COPY t FROM stdin;\nSELECT 1;\n\\.\n", [b"SELECT 1;\n"]),
        ("\\set t orders\nCOPY :t FROM stdin;\n:t\n\\.\n", [b":t\n"]),
        ("SELECT 'COPY t FROM stdin;\n';\nCOPY (SELECT * FROM stdin) TO STDOUT;\nSELECT 2", [None] * 3),
    ],
)
def test_inline_data_goes_to_its_statement(text, expected):
    assert [each.data and each.data.rows for each in split_statements(text, "w")] == expected
    assert not is_pgbench_script(text, "w")


def test_statements_after_data_know_their_line():
    copy, after = split_statements("\nCOPY t FROM stdin;\n1\n2\n\\.\nSELECT 1", "w")
    assert (copy.line, copy.data.first_line, after.line) == (2, 3, 6)


@pytest.mark.parametrize(
    ("command", "sql", "file"),
    [
        ("\\copy t from rows.csv", "COPY t FROM STDIN", "rows.csv"),
        ("\\copy t from rows.csv;", "COPY t FROM STDIN", "rows.csv"),
        (
            "\\copy s.t(a, b) FROM 'it''s a.csv' csv header; -- why",
            "COPY s.t(a, b) FROM STDIN csv header",
            "it's a.csv",
        ),
        ("\\copy \"to\" from'../up' (DELIMITER ';')", "COPY \"to\" FROM STDIN (DELIMITER ';')", "../up"),
    ],
)
def test_a_file_is_found_beside_the_workload(scratch, command, sql, file):
    (scratch / "w").mkdir()
    (scratch / "w" / file).write_text("1\n")
    [statement] = split_statements(command, "w", Origin(str(scratch / "w" / "load.sql")))
    assert sent(statement) == sql
    assert statement.data.path == str((scratch / "w" / file).resolve())


def test_a_query_is_copied_out():
    [statement] = split_statements("\\copy (SELECT ') to x' FROM t) to /tmp/out.csv csv", "w")
    assert (statement, statement.output) == ("COPY (SELECT ') to x' FROM t) TO STDOUT csv", "/tmp/out.csv")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("COPY t FROM stdin;\n1\nCOMMIT;\n", "the data of the COPY in line 1 of w has no end"),
        ("SELECT 1;\nCOPY t FROM stdin;\n\n", "the COPY in line 2 of w has no data"),
        ("COPY t FROM stdin", "has no data"),
        ("\\copy t", "cannot be read"),
        ("\\copy t from 'open", "cannot be read"),
        ("\\copy t from program 'cat x'", "uses program"),
        ("\\copy t from pstdin", "uses pstdin"),
        ("\\copy t from /no/such.csv", 'cannot read "/no/such.csv"'),
        ("\\copy t from /", "not a regular file"),
        ("SELECT 1\n\\copy t to x", "within a statement, in line 2"),
    ],
)
def test_what_cannot_be_copied_is_refused(text, message):
    with pytest.raises(Refused, match=message):
        split_statements(text, "w")
