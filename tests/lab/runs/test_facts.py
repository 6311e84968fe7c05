import json
import sqlite3
from contextlib import closing
from dataclasses import dataclass

import pytest

import pagelab as library
from pagelab.errors import Corrupt
from pagelab.lab.runs.facts import StoredFailure
from pagelab.lab.runs.store import open_run
from support import REPOSITORY


@pytest.fixture
def version_1(scratch):
    with closing(sqlite3.connect(scratch / "run.sqlite", isolation_level=None)) as connection:
        connection.executescript((REPOSITORY / "tests/formats/v1/run.sql").read_text())
        yield connection


def assert_contains(new, old):
    if not isinstance(old, dict | list):
        assert new == old
        return
    for key in old if isinstance(old, dict) else range(len(old)):
        if key == "metric" and isinstance(new[key], list):  # A workload now has a list of them.
            assert "".join(new[key]) == old[key]
        elif key not in ("rows", "rows_summary"):  # Digests that nothing reads after the survey.
            assert_contains(new[key], old[key])


def test_every_fact_of_version_1_is_read_and_written_under_the_same_name(version_1, scratch):
    stored = {name: json.loads(text) for name, text in version_1.execute("SELECT * FROM facts")}
    with open_run(scratch) as store:
        assert_contains(store.facts.model_dump(mode="json", by_alias=True), stored)


def test_saving_writes_only_what_changed(version_1, scratch):
    before = dict(version_1.execute("SELECT * FROM facts"))
    with open_run(scratch, writing=True) as store:
        store.facts.turn_counts = {"seq-scan": (1, 9)}
        store.save_facts()
    assert dict(version_1.execute("SELECT * FROM facts")) == before | {"paces": '{"seq-scan": [1, 9]}'}


@pytest.mark.parametrize("text", ["{", "[1]"])
def test_a_damaged_fact_is_a_clean_error(version_1, scratch, text):
    version_1.execute("UPDATE facts SET json = ? WHERE name = 'surveys'", [text])
    with pytest.raises(Corrupt, match="is damaged"):
        library.read_run(scratch)


def test_a_field_that_the_format_lacks_is_not_dropped_silently():
    @dataclass
    class Failure:
        variant: str
        cause: str
        log: str
        added: str

    with pytest.raises(AssertionError, match="must store every field"):
        StoredFailure.of(Failure("a", "b", "c", "d"))
