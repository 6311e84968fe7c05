"""A history as its first format stored it, and the forms in which a history is shown."""

import csv
import json
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import pagelab
from pagelab.errors import Corrupt, Refused

STORED = Path(__file__).with_name("history_v1")
SUBJECT = "=<script>alert(1)</script> | *Fix* \x1b[31m the 表 that is very long, " + "and longer " * 9


@pytest.fixture
def directory(tmp_path):
    shutil.copy(STORED / "history.json", tmp_path)
    for dump in STORED.glob("*.sql"):
        (tmp_path / "commits" / dump.stem).mkdir(parents=True)
        with closing(sqlite3.connect(tmp_path / "commits" / dump.stem / "run.sqlite")) as connection:
            connection.executescript(dump.read_text())
    return tmp_path


def test_it_opens(directory):
    history = pagelab.read_history(directory)
    assert [(each.subject, round(each.change_percent, 6)) for each in history.steps] == [
        ("Mend it, slowly", 15)
    ]
    assert [each.state for each in history.commits] == ["measured", "skipped", "measured"]


@pytest.mark.parametrize(
    ("change", "error", "said"),
    [({"format_version": 2}, Refused, "newer pagelab"), ({"commits": [{}]}, Corrupt, "is damaged")],
)
def test_a_newer_or_damaged_one_is_named(directory, change, error, said):
    path = directory / "history.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(error, match=said):
        pagelab.read_history(directory)


@pytest.mark.parametrize("count", [2, 40, 1000])
def test_every_form_shows_each_step_and_keeps_a_subject_as_text(directory, count):
    stored = pagelab.read_history(directory)
    [trend], [step] = stored.trends, stored.steps
    commits = [replace(stored.commits[0], commit=f"{at:012}", subject=SUBJECT) for at in range(count + 1)]
    places = sorted({1, count // 2, count})
    levels = [15.0 * sum(at >= place for place in places) for at in range(count + 1)]
    points = [
        replace(trend.points[0], commit=each.commit, position=at, change_percent=level, fitted_percent=level)
        for at, (each, level) in enumerate(zip(commits, levels, strict=True))
    ]
    hashes = [commits[place].commit for place in places]
    history = replace(
        stored,
        commits=commits,
        trends=[replace(trend, points=points[1:])],
        steps=[replace(step, commit=each, suspects=(each,), subject=SUBJECT) for each in hashes],
    )
    text, markdown, html = (pagelab.format_history(history, form) for form in ("text", "markdown", "html"))
    assert max(map(len, text.splitlines())) <= 72
    [axis] = [line for line in text.splitlines() if line.lstrip().startswith(("+-", "+^"))]
    assert (axis.count("^"), html.count('class="step slower"')) == (len(places), len(places))
    for shown in (text, MarkdownIt("gfm-like", {"linkify": False}).render(markdown), html):
        assert all(each in shown for each in hashes)
        assert "\x1b" not in shown
        assert shown is text or "<script>" not in shown
    rows = list(csv.DictReader(pagelab.format_history(history, "csv").splitlines()))
    assert [row["commit"] for row in rows if row["step_percent"]] == hashes
    assert (len(rows), rows[1]["subject"][:2]) == (count + 1, "'=")
