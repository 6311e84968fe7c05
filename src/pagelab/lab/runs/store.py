"""A run on disk: a directory with one SQLite file of raw samples. Summaries are computed when it is shown."""

import array
import datetime
import json
import secrets
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, NoReturn

from pagelab.base.scratch import locked
from pagelab.errors import Corrupt, Refused
from pagelab.lab.load.side import Sample

RUN_VERSION = 1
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

_HOSTS_TABLE = (
    "CREATE TABLE IF NOT EXISTS hosts (round INTEGER PRIMARY KEY REFERENCES rounds, host TEXT NOT NULL)"
)

Round = list[list[Sample]]  # For each variant, for each turn.


class RunStore:
    def __init__(self, directory: Path, connection: sqlite3.Connection) -> None:
        self.directory = directory
        self._connection = connection

    def get(self, name: str, default: Any = None) -> Any:
        row = self._connection.execute("SELECT json FROM facts WHERE name = ?", [name]).fetchone()
        return json.loads(row[0]) if row else default

    def put(self, **facts: object) -> None:
        with self._connection:
            rows = [(name, json.dumps(value)) for name, value in facts.items()]
            self._connection.executemany("INSERT OR REPLACE INTO facts VALUES (?, ?)", rows)

    def add_entry(self, name: str, key: str, value: object) -> None:
        """To a fact that is a mapping."""
        self.put(**{name: self.get(name, {}) | {key: value}})

    def add_round(self, number: int, seconds: float, by_workload: dict[str, Round], host: str = "") -> None:
        """Whole or not at all, and only once."""
        rows = [
            (number, workload, variant, turn, value, work, array.array("f", latencies).tobytes())
            for workload, sides in by_workload.items()
            for variant, samples in enumerate(sides)
            for turn, (value, work, latencies) in enumerate(samples)
        ]
        with self._connection:
            self._connection.execute("INSERT INTO rounds VALUES (?, ?)", [number, seconds])
            self._connection.executemany("INSERT INTO samples VALUES (?, ?, ?, ?, ?, ?, ?)", rows)
            if host:
                self._connection.execute("INSERT INTO hosts VALUES (?, ?)", [number, host])

    def has_begun(self) -> bool:
        """Whether it holds any measurement. Those of a bisection are in its steps."""
        return bool(
            self._connection.execute("SELECT 1 FROM samples LIMIT 1").fetchone() or self.get("has_steps")
        )

    def clear(self) -> None:
        self._connection.executescript(
            "BEGIN; DELETE FROM samples; DELETE FROM hosts; DELETE FROM rounds; DELETE FROM facts; COMMIT"
        )

    def round_seconds(self) -> list[float]:
        return [
            seconds for (seconds,) in self._connection.execute("SELECT seconds FROM rounds ORDER BY round")
        ]

    def round_numbers(self) -> set[int]:
        return {number for (number,) in self._connection.execute("SELECT round FROM rounds")}

    def rounds_by_host(self) -> dict[str, int]:
        if not self.get("hosts"):  # Then the table may be missing too.
            return {}
        return dict(self._connection.execute("SELECT host, count(*) FROM hosts GROUP BY 1 ORDER BY 1"))

    def require_same(self, **facts: object) -> None:
        for name, value in facts.items():
            if self.get(name) not in (None, json.loads(json.dumps(value))):
                raise self.differs(name)

    def differs(self, name: str) -> Refused:
        return Refused(
            f'the run in "{self.directory}" differs from this one in its {name.replace("_", " ")}',
            detail="Its rounds cannot be pooled with new ones.",
            hint="Choose another --out. `pagelab report` still shows that run.",
        )

    def rounds_of(self, workload: str) -> list[Round]:
        rounds: dict[int, dict[int, list[Sample]]] = {}
        query = "SELECT round, variant, value, work, latencies FROM samples WHERE workload = ?"
        for number, variant, value, work, latencies in self._connection.execute(
            f"{query} ORDER BY round, variant, turn", [workload]
        ):
            sample = Sample(value, work, array.array("f", latencies))
            rounds.setdefault(number, {}).setdefault(variant, []).append(sample)
        return [list(sides.values()) for sides in rounds.values()]


def new_run_name() -> str:
    return f"{datetime.datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"


def holds_run(directory: Path) -> bool:
    return (directory / FILE_NAME).is_file()


@contextmanager
def open_run(directory: Path, *, writing: bool = False) -> Iterator[RunStore]:
    """Writing makes the run if need be, and keeps other writers out."""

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
                connection.execute(_HOSTS_TABLE)
            yield RunStore(directory, connection)
        except sqlite3.Error as error:
            hint = "Check the file and the free disk space. Finished rounds are kept."
            raise Corrupt(f'cannot use "{directory / FILE_NAME}"', detail=f"{error}.", hint=hint) from None
