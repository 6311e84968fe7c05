"""Text for a mail: it fits 72 columns, loses nothing, and can be pasted."""

import random
import re
import subprocess

import pytest
from rich.cells import cell_len

from pagelab.report.pasteable import wrapped_command, wrapped_sql
from pagelab.report.tables.mail import to_mail
from pagelab.report.tables.table import Table, to_text
from pagelab.server.private_server import Server, create_private_cluster


def assert_fits(text):
    assert max(cell_len(line.expandtabs()) for line in text.split("\n")) <= 72, text


def test_a_table_that_fits_stays_as_it_is():
    table = Table(["name", "n"], [["a", "1"], ["", "10"]], ["n"], "Title", ["[1] " + "word " * 30 + "end"])
    assert to_mail(table) == to_text(table)


def test_long_names_go_above_their_figures():
    rows = [["w" * 60, "1.0 ms", "slower [1]"], ["w" * 60, "2.0 ms", "same"]]
    assert to_mail(Table(["workload", "time", "verdict"], rows, ["time"])).splitlines() == [
        "workload",
        "    time  verdict",
        "  ------  ----------",
        "w" * 60,
        "  1.0 ms  slower [1]",
        "  2.0 ms  same",
    ]


def test_any_table_fits_and_keeps_every_character():
    rng = random.Random(1)

    def text(longest):
        return "".join(rng.choices("abc/, 日", k=rng.randrange(rng.choice([2, 12, longest]))))

    for _ in range(150):
        columns = [f"h{number}" for number in range(rng.choice([1, 2, 4, 8, 27]))]
        rows = [[f"{row}{text(200)}" for _ in columns] for row in range(rng.randrange(1, 4))]
        table = Table(
            columns, rows, rng.sample(columns, rng.randrange(len(columns) + 1)), text(300), [text(300)]
        )
        shown = to_mail(table)
        assert_fits(shown)
        whole = "".join([table.title, *table.footnotes, *(cell for row in rows for cell in row)])
        assert all(shown.count(letter) == whole.count(letter) for letter in "abc/日")


def test_a_shell_reads_the_same_words_from_a_wrapped_command():
    rng = random.Random(2)
    letters = ["a", "b", "/", ",", "=", "-", " ", "'", '"', "$", "\\", "日", "~", "#", "\n", "\x1b"]
    commands = [
        ["x" * rng.randrange(1, 80)]
        + [
            rng.choice(["", "--"])
            + "".join(rng.choices(letters[: rng.randint(1, 16)], k=rng.choice([0, 5, 150])))
            for _ in range(rng.randrange(6))
        ]
        for _ in range(200)
    ]
    texts = [wrapped_command(["show", *words]) for words in commands]
    script = "\n".join(["""show() { printf '%s\\0' "$@"; }""", *texts])
    printed = subprocess.run(["bash"], input=script.encode(), capture_output=True, check=True).stdout
    assert printed.decode().split("\0")[:-1] == [word for words in commands for word in words]
    assert_fits("\n".join(texts))


QUERIES = [
    "SELECT " + ", ".join(f"{number} + 1.5e-3 AS column_{number}" for number in range(20)),
    "SELECT " + "||".join(["'a b'::text"] * 30),
    "SELECT 1 -- " + "a long comment " * 12 + "\n + 1",
    "SELECT 1 /* " + "a -- comment " * 12 + "*/ + 1 --" + "-" * 150 + "\n + 1",
    "SELECT '" + "it''s  a long string, " * 12 + "'",
    "SELECT '" + "x" * 200 + "', '" + "''" * 20 + "', '" + "\\" * 101 + "'",
    "SELECT E'" + r"tab\t quote\' \\ \u00e9\x41" * 12 + "'",
    "SELECT 'two\n\t" + "lines " * 30 + "'",
    "SELECT 1" + "+1.5e+2" * 40,
    "SELECT " + "AND".join(["(1<=2)", "(3<>4)", "(5>=5)"] * 12),
    "CREATE OR REPLACE FUNCTION f() RETURNS text LANGUAGE plpgsql AS $body$ BEGIN -- "
    + "a comment " * 12
    + f"\n\t\tRETURN '{'some text ' * 12}' || 'more'; END $body$; SELECT f()",
]


def test_the_server_answers_wrapped_sql_as_it_does_the_original(bindir, scratch):
    def answer(connection, query):
        cursor = connection.execute(query)
        while cursor.nextset():
            pass
        return cursor.fetchall()

    create_private_cluster(bindir("8k"), scratch / "c")
    with Server(bindir("8k"), scratch / "c") as server, server.connect() as connection:
        for query in QUERIES:
            for shift in range(12):
                shifted = query.replace(" ", " " * (shift + 1), 1)
                assert_fits(wrapped_sql(shifted))
                assert answer(connection, wrapped_sql(shifted)) == answer(connection, query), shifted


@pytest.mark.parametrize(
    "text", ["\\set id " + " + ".join(["random(1, 10)"] * 12), "\\set id " + "1+" * 80 + "1"]
)
def test_a_pgbench_command_is_continued(text):
    assert_fits(wrapped_sql(text))
    assert re.sub(r"\\\n| ", "", wrapped_sql(text)) == text.replace(" ", "")
