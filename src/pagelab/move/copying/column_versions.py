"""Lets a copy be upgraded to a minor release from before PostgreSQL gave each column a version.

Minor releases such as 15.20 keep that version in the column's options, where an earlier pg_upgrade fails on
it. A stored composite value repeats the version. If the column lost it, that value would become unreadable at
the next minor update, so the versions are dropped only where no such value can be stored.
"""

from pathlib import Path

from pagelab.base.accounts import server_account
from pagelab.base.processes import Command, clean_environment, run_process
from pagelab.convert import Blocked, Finding, bindir_for
from pagelab.server import SingleUser, from_hex, hex_of

_SETTING = "composite_type_mismatch"  # It came with the versions.
_IS_VERSION = "starts_with(option, 'pg_attver=')"
_IS_VERSIONED = f"EXISTS (SELECT FROM unnest(attoptions) option WHERE {_IS_VERSION})"
_COMPOSITE_COLUMNS = f"""
    WITH RECURSIVE parts (whole, part) AS (
        SELECT oid, unnest(ARRAY[typelem, typbasetype]) FROM pg_type
        UNION ALL SELECT unnest(ARRAY[rngtypid, rngmultitypid]), rngsubtype FROM pg_range
        UNION ALL SELECT reltype, atttypid FROM pg_class JOIN pg_attribute ON attrelid = oid AND reltype <> 0
    ), versioned (type) AS (
        SELECT reltype FROM pg_class JOIN pg_attribute ON attrelid = oid AND reltype <> 0
        WHERE {_IS_VERSIONED}
        UNION SELECT whole FROM parts JOIN versioned ON part = type
    )
    SELECT {hex_of("attrelid::regclass || '.' || quote_ident(attname)")}
    FROM pg_attribute JOIN pg_class ON oid = attrelid JOIN versioned ON type = atttypid
    WHERE oid >= 16384 AND relkind IN ('r', 'm', 'i')
"""
_DROP = f"""
    UPDATE pg_attribute SET attoptions = (
        SELECT array_agg(option) FROM unnest(attoptions) option WHERE NOT {_IS_VERSION}
    ) WHERE {_IS_VERSIONED}
"""


def drop_versions_unknown_to(bindir: Path, new: Path, old: Path) -> None:
    """`new` is an empty cluster of the release in `bindir`."""
    asked: Command = [bindir / "postgres", "-C", _SETTING, "-D", new]
    options = {"capture_output": True, "cwd": "/", "env": clean_environment(), "account": server_account()}
    if run_process(asked, **options).returncode == 0:
        return
    old_bindir = bindir_for(old)
    with SingleUser(old_bindir, old, "template1", {}) as server:
        databases = server.run(f"SELECT {hex_of('datname')} FROM pg_database WHERE datallowconn")
    for database in (from_hex(name) for [name] in databases):
        with SingleUser(old_bindir, old, database, {}) as server:
            if columns := server.run(" ".join(_COMPOSITE_COLUMNS.split())):
                raise Blocked(_blocker(database, from_hex(column)) for [column] in columns)
            server.run(" ".join(_DROP.split()))


def _blocker(database: str, column: str) -> Finding:
    return Finding(
        "upgrade",
        f'column {column} in database "{database}" holds composite values of a later minor release',
        "The source gives them a version, which the new server's release does not keep.",
        "Upgrade to a minor release that came out with the source's or after it.",
        database,
    )
