import csv
import io

from pagelab.report.tables.table import Table, to_csv, to_markdown, to_text

TABLE = Table(["name", "n"], [["=cmd|<b>*x*\n\x1b[2J", "-1.5"], ["日本", "10"]], right_aligned=["n"])


def test_text_is_aligned_and_cannot_drive_a_terminal():
    assert to_text(TABLE).splitlines()[2:] == ["=cmd|<b>*x*\\n\\x1b[2J  -1.5", "日本" + " " * 20 + "10"]


def test_markdown_stays_text():
    assert to_markdown(TABLE).splitlines()[2] == r"| =cmd\|\<b\>\*x\*\\n\\x1b\[2J | -1.5 |"


def test_csv_defuses_formulas_but_not_numbers():
    name, number = list(csv.reader(io.StringIO(to_csv(TABLE))))[1]
    assert (name[:5], number) == ("'=cmd", "-1.5")
