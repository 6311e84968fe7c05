"""Instructions are counted so exactly that a tiny change gets a verdict, and its function is named."""

import json
import os
import time
from contextlib import closing

import pytest

import pagelab as library
from pagelab.lab.meters.instructions import choice
from pagelab.lab.meters.instructions.hardware import Event, HardwareCounter, OpenEvent

TASK_CLOCK = Event(type=1, config=1)  # The kernel counts this in software, so every machine has it.
IS_PATCHED = "(current_setting('geqo_effort')::int - 5)"
# The variant hashes 20 more texts, beside 4,000 rows that both sides count.
QUERY = f"""SELECT count(md5(CASE WHEN n < 20 * (SELECT {IS_PATCHED}) THEN n::text END)) >= 0
    FROM generate_series(0, 3999) n"""


@pytest.fixture
def sides(installed):
    return f"{installed},name=base", f"{installed},set.geqo_effort=6,name=patched"


def test_a_tiny_change_is_found_and_its_function_named(compare, sides, monkeypatch):
    monkeypatch.setenv(choice.METHOD_VARIABLE, "valgrind")
    run = compare(*sides, files={"q.sql": QUERY}, measure="instructions", budget="2min", profile=True)
    [result] = run.results
    assert (result.verdict, result.unit, result.is_decided_early) == ("slower", "instructions", True)
    assert 0.1 < result.low_percent < result.high_percent < 10
    assert any("md5" in each.function.lower() for each in result.counted_suspects if each.change_count > 0)
    text = " ".join(library.format_run(run).split())
    assert "blind to caches" in text
    assert "in the functions that changed most" in text
    assert "Instructions by function" in library.format_run(run, "html")
    assert json.loads(library.format_run(run, "json"))["margin_percent"] == 0.1


def test_a_load_is_timed_and_counted_in_one_run(compare, sides):
    files = {"q.pgbench": "SELECT 1"}
    run = compare(*sides, files=files, workloads="q.pgbench:clients=2", measure=["time", "instructions"])
    timed, counted = run.results
    assert (timed.measure, counted.measure, counted.label, run.comparisons) == (
        "time",
        "instructions",
        "q:clients=2",
        2,
    )
    assert 10_000 < counted.on_baseline.value < 200_000
    assert abs(counted.change_percent) < 1


def test_without_a_way_to_count_nothing_is_built(compare, monkeypatch):
    monkeypatch.setenv(choice.METHOD_VARIABLE, "valgrind")
    monkeypatch.setattr(choice, "find_valgrind", lambda: None)
    with pytest.raises(library.Refused, match="needs valgrind"):
        compare("2k", "16k", workloads="seq-scan", measure="instructions")


def test_the_kernels_counters_follow_a_process():
    with closing(OpenEvent(TASK_CLOCK, os.getpid())) as event:
        started = time.thread_time()
        while time.thread_time() < started + 0.05:
            pass
        assert event.total() > 0.02e9


def test_the_kernels_counters_see_the_servers_work(compare, sides, monkeypatch):
    monkeypatch.delenv(choice.METHOD_VARIABLE, raising=False)
    monkeypatch.setattr(HardwareCounter, "event", TASK_CLOCK)
    monkeypatch.setattr(choice, "_has_hardware_counters", lambda _: True)
    query = f"SELECT count(*) > 0 FROM generate_series(1, 5000 + 95000 * {IS_PATCHED})"
    [result] = compare(*sides, files={"q.sql": query}, measure="instructions").results
    assert result.on_variant.value > 4 * result.on_baseline.value
