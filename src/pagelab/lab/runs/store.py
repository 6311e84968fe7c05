"""A run on disk: a directory with one SQLite file of raw samples. Summaries are computed when it is shown."""

import array
import datetime
import json
import secrets
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, NoReturn

from pydantic import ValidationError

from pagelab.base.scratch import locked
from pagelab.errors import Corrupt, Refused
from pagelab.lab.meters.profiling.recorded import Recorded
from pagelab.lab.runs.facts import RUN_VERSION, Facts
from pagelab.lab.runs.samples import Record, Round, Sample
from pagelab.lab.study.measures import measures_of

FILE_NAME = "run.sqlite"

_SCHEMA = f"""
    BEGIN;
    CREATE TABLE facts (name TEXT PRIMARY KEY, json TEXT NOT NULL);
    CREATE TABLE rounds (round INTEGER PRIMARY KEY, seconds REAL NOT NULL);
    CREATE TABLE samples (
        round INTEGER NOT NULL REFERENCES rounds, workload TEXT NOT NULL, variant INTEGER NOT NULL,
        turn INTEGER NOT NULL, value REAL NOT NULL, work INTEGER NOT NULL, latencies BLOB NOT NULL,
        PRIMARY KEY (workload, round, variant, turn)
    ) WITHOUT ROWID;
    PRAGMA user_version = {RUN_VERSION};
    COMMIT;
"""

# An older run may lack these. `samples` has the reading of the first measure, and `readings` the others.
_OPTIONAL_TABLES = """
    CREATE TABLE IF NOT EXISTS hosts (round INTEGER PRIMARY KEY REFERENCES rounds, host TEXT NOT NULL);
    CREATE TABLE IF NOT EXISTS readings (
        round INTEGER NOT NULL REFERENCES rounds, workload TEXT NOT NULL, variant INTEGER NOT NULL,
        turn INTEGER NOT NULL, meter TEXT NOT NULL, value REAL NOT NULL,
        PRIMARY KEY (workload, round, variant, turn, meter)
    ) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS records (
        round INTEGER NOT NULL REFERENCES rounds, workload TEXT NOT NULL, variant INTEGER NOT NULL,
        json TEXT NOT NULL, PRIMARY KEY (workload, round, variant)
    );
"""
_PROFILE = "profile of "  # With a workload's label after it, this names a row of `facts`.


class RunStore:
    def __init__(self, directory: Path, connection: sqlite3.Connection) -> None:
        self.directory = directory
        self._connection = connection
        rows = self._select("SELECT name, json FROM facts WHERE name NOT LIKE ?", f"{_PROFILE}%")
        self.facts = Facts.model_validate({name: json.loads(text) for name, text in rows})
        self._saved = self.facts.model_dump(by_alias=True, exclude_none=True)

    def save_facts(self) -> None:
        """Write the changes to `facts` in one transaction."""
        current = self.facts.model_dump(by_alias=True, exclude_none=True)
        self._put({name: value for name, value in current.items() if self._saved.get(name) != value})
        self._saved = current

    def start_or_resume(self, facts: Facts) -> None:
        """Start over with `facts` if nothing has been measured. Otherwise require the same inputs."""
        if not self.has_begun():
            self._connection.executescript(
                "BEGIN; DELETE FROM hosts; DELETE FROM records; DELETE FROM rounds; DELETE FROM facts;"
                f"PRAGMA user_version = {RUN_VERSION}; COMMIT"
            )
            self.facts, self._saved = facts, {}
            self.save_facts()
            return
        is_outdated = self.version < RUN_VERSION and not self.facts.is_complete
        if is_outdated:
            self._refuse_earlier_loads()
        if name := self.facts.differing_input(facts):
            raise self.differs(name)
        if is_outdated:
            self._connection.execute(f"PRAGMA user_version = {RUN_VERSION}")

    @property
    def version(self) -> int:
        [(version,)] = self._select("PRAGMA user_version")
        return int(version)

    def has_begun(self) -> bool:
        """Return whether anything has been measured. A bisection keeps its samples in its steps."""
        return self.facts.has_steps or bool(self._select("SELECT 1 FROM samples LIMIT 1"))

    def differs(self, name: str) -> Refused:
        return Refused(
            f'the run in "{self.directory}" differs from this one in its {name}',
            detail="Its rounds cannot be pooled with new ones.",
            hint="Choose another --out. `pagelab report` still shows that run.",
        )

    def add_round(
        self,
        number: int,
        seconds: float,
        by_workload: dict[str, Round],
        host: str = "",
        records: Mapping[str, list[Record]] | None = None,
    ) -> None:
        """Store a round in one transaction. The primary key rejects a round that is already there."""
        samples, readings = [], []
        for workload, sides in by_workload.items():
            judged = self._judged_meter(workload)
            for variant, taken in enumerate(sides):
                for turn, sample in enumerate(taken):
                    key, latencies = (number, workload, variant, turn), array.array("f", sample.latencies)
                    samples.append((*key, sample.readings[judged], sample.work, latencies.tobytes()))
                    readings += [(*key, *item) for item in sample.readings.items() if item[0] != judged]
        with self._connection:
            self._connection.execute("INSERT INTO rounds VALUES (?, ?)", [number, seconds])
            self._connection.executemany("INSERT INTO samples VALUES (?, ?, ?, ?, ?, ?, ?)", samples)
            self._connection.executemany("INSERT INTO readings VALUES (?, ?, ?, ?, ?, ?)", readings)
            for workload, by_variant in (records or {}).items():
                rows = [
                    (number, workload, variant, json.dumps(each)) for variant, each in enumerate(by_variant)
                ]
                self._connection.executemany("INSERT INTO records VALUES (?, ?, ?, ?)", rows)
            if host:
                self._connection.execute("INSERT INTO hosts VALUES (?, ?)", [number, host])

    def rounds_of(self, workload: str) -> list[Round]:
        rounds: dict[int, dict[int, list[Sample]]] = {}
        judged = self._judged_meter(workload)
        query = "SELECT * FROM samples WHERE workload = ? ORDER BY round, variant, turn"
        for number, _, variant, _, value, work, latencies in self._select(query, workload):
            sample = Sample({judged: value}, work, array.array("f", latencies))
            rounds.setdefault(number, {}).setdefault(variant, []).append(sample)
        if self._has_table("readings"):
            query = "SELECT * FROM readings WHERE workload = ?"
            for number, _, variant, turn, meter, value in self._select(query, workload):
                if number in rounds:  # A run that is still going may have added a round meanwhile.
                    rounds[number][variant][turn].readings[meter] = value
        return [list(sides.values()) for sides in rounds.values()]

    def records_of(self, workload: str) -> list[list[Record]]:
        """Return each round's records by variant, in the order of `rounds_of`. Format 1 has none."""
        rounds: dict[int, list[Record]] = {}
        query = "SELECT round, json FROM records WHERE workload = ? ORDER BY round, variant"
        for number, text in self._select(query, workload) if self._has_table("records") else ():
            rounds.setdefault(number, []).append(json.loads(text))
        return list(rounds.values())

    def round_seconds(self) -> list[float]:
        return [seconds for (seconds,) in self._select("SELECT seconds FROM rounds ORDER BY round")]

    def round_numbers(self) -> set[int]:
        return {number for (number,) in self._select("SELECT round FROM rounds")}

    def rounds_by_host(self) -> dict[str, int]:
        query = "SELECT host, count(*) FROM hosts GROUP BY 1 ORDER BY 1"
        rows = self._select(query) if self.facts.hosts else []
        return {host: rounds for host, rounds in rows if host in self.facts.hosts}

    def add_profile(self, workload: str, recorded: Recorded) -> None:
        positions = sorted(map(int, recorded["sides"]))
        self._put({_PROFILE + workload: {"positions": positions, "recorded": recorded}})

    def profile_of(self, workload: str) -> Recorded | None:
        rows = self._select("SELECT json FROM facts WHERE name = ?", _PROFILE + workload)
        return json.loads(rows[0][0])["recorded"] if rows else None

    def _refuse_earlier_loads(self) -> None:
        for label, workload in self.facts.workloads.items():
            if workload.kind == "pgbench" and label not in self.facts.failures:
                raise Refused(
                    f'the run in "{self.directory}" cannot go on, because an earlier pagelab began it',
                    detail=f"{label} is now measured in another way, so old and new rounds cannot be pooled.",
                    hint="`pagelab report` still shows it, and with --json gives the command to repeat it.",
                )

    def _judged_meter(self, workload: str) -> str:
        return measures_of(self.facts.workloads[workload])[0].reading

    def _has_table(self, name: str) -> bool:
        return bool(self._select("SELECT 1 FROM sqlite_master WHERE name = ?", name))

    def _select(self, query: str, *parameters: object) -> list[Any]:
        return self._connection.execute(query, parameters).fetchall()

    def _put(self, facts: dict[str, Any]) -> None:
        with self._connection:
            rows = [(name, json.dumps(value)) for name, value in facts.items()]
            self._connection.executemany("INSERT OR REPLACE INTO facts VALUES (?, ?)", rows)


def new_run_name() -> str:
    return f"{datetime.datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"


def holds_run(directory: Path) -> bool:
    return (directory / FILE_NAME).is_file()


@contextmanager
def open_run(directory: Path, *, writing: bool = False) -> Iterator[RunStore]:
    """Open a run. With `writing`, create it if it is missing, and lock out other writers."""

    def refuse_second_writer() -> NoReturn:
        raise Refused(
            f'another pagelab is measuring into "{directory}"', hint="Wait for it, or choose another --out."
        )

    if not writing and not holds_run(directory):
        raise Refused(f'"{directory}" is not a run', detail=f"It has no {FILE_NAME}.", hint="Check the path.")
    with ExitStack() as stack:
        if writing:
            stack.enter_context(locked(directory / "lock", refuse_second_writer))
        try:
            connection = stack.enter_context(closing(sqlite3.connect(directory / FILE_NAME, timeout=60)))
            [(version,)] = connection.execute("PRAGMA user_version").fetchall()
            if version > RUN_VERSION:
                raise Refused(f'the run in "{directory}" is from a newer pagelab', hint="Upgrade pagelab.")
            if writing and version == 0:
                connection.executescript(_SCHEMA)
            if writing:
                connection.executescript(_OPTIONAL_TABLES)
            try:
                store = RunStore(directory, connection)
            except (ValidationError, json.JSONDecodeError) as error:
                raise Corrupt(f'the run in "{directory}" is damaged', detail=str(error)) from None
            yield store
        except sqlite3.Error as error:
            hint = "Check the file and the free disk space. Finished rounds are kept."
            raise Corrupt(f'cannot use "{directory / FILE_NAME}"', detail=f"{error}.", hint=hint) from None
