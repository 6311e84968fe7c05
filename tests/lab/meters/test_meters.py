import logging

from pagelab.lab.meters.clock import Clock
from pagelab.lab.meters.meter import Meter
from pagelab.lab.rounds import round as round_module
from pagelab.lab.runs.store import open_run


def stored_samples(run, workload):
    with open_run(run.directory) as store:
        return [sample for sides in store.rounds_of(workload) for side in sides for sample in side]


def test_a_sample_keeps_the_reading_of_each_meter(compare):
    run = compare(files={"q.sql": "SELECT 7 AS cost, pg_sleep(0.01)"}, metric="cost")
    samples = stored_samples(run, "q")
    assert len(samples) == 6
    assert all(sample.readings["metric cost"] == 7 for sample in samples)
    assert all(sample.readings["time"] >= 0.01 for sample in samples)


def test_statements_are_logged_before_the_meters_start(compare, caplog, monkeypatch):
    class LogLines(Meter):
        name = "log_lines"

        def start(self, client):
            assert caplog.messages[-1] == "statement: SELECT 41 + 1"
            self.before = len(caplog.records)

        def read(self, client, operation):
            return len(caplog.records) - self.before

    monkeypatch.setattr(round_module, "meters_for", lambda _: [LogLines(), Clock()])
    with caplog.at_level(logging.DEBUG, "pagelab"):
        run = compare(files={"q.sql": "SELECT 41 + 1"})
    assert [sample.readings["log_lines"] for sample in stored_samples(run, "q")] == [0] * 6
    assert "statement: EXPLAIN (FORMAT JSON, COSTS OFF) SELECT 41 + 1" in caplog.messages
