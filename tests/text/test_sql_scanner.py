import pytest

from pagelab.text.sql_scanner import script_parts

COPY = [("sql", "COPY t FROM stdin;\n"), ("data", "it's;\n\\.\n")]


@pytest.mark.parametrize(
    "parts",
    [
        [("sql", "SELECT 'a;\nCOPY t FROM stdin;\n\\c x\n';\n")],
        [("sql", "SELECT E'a\\';\nCOPY t FROM stdin;\n';\n")],
        [("sql", "DO $x$ BEGIN $$;\nCOPY t FROM stdin;\nEND $x$;\n")],
        [("sql", "/* a /* b;\n*/ COPY t FROM stdin;\n*/\n"), ("sql", "-- it's; COPY t FROM stdin;\n")],
        [("sql", "CREATE FUNCTION f() BEGIN ATOMIC\nSELECT CASE WHEN a THEN 1 END AS end;\nEND;\n")],
        [("sql", "CREATE RULE r AS ON INSERT TO t DO (\nINSERT INTO u VALUES (1);\nSELECT 2);\n")],
        [
            ("sql", "INSERT INTO t VALUES (-1, 'a;''', '\\');\n"),
            ("sql", "INSERT INTO t VALUES (E'\\';\n');\n"),
        ],
        [("sql", "INSERT INTO t VALUES\n(1, 'a;\nb'),\n(2, 'c') -- it's;\n;\n")],
        [("sql", "copy t /* ; */\n  from stdin (DELIMITER ';'); -- rows\n"), ("data", "'\n\\.\n")],
        [("command", "\\copy t from stdin\n"), ("data", "'\n\\.\r\n"), ("command", "SELECT 1\n\\gset\n")],
        [("sql", "COPY t FROM stdin; COPY u FROM stdin;\n"), ("data", "'\n\\.\n"), ("data", "'\n\\.\n")],
    ],
)
def test_a_script_is_cut_into_statements_commands_and_data(tmp_path, parts):
    (tmp_path / "script").write_bytes("".join(text for _, text in parts + COPY).encode())
    found = [(kind, b"".join(lines).decode()) for kind, lines in script_parts(tmp_path / "script") if lines]
    assert found == parts + COPY
