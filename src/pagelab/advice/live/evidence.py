"""Watch a running server for a short window, and gather what bears on its block size. It is only read."""

import re
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass

from pagelab.advice.live.activity import (
    Activity,
    Reading,
    activity_between,
    checkpoint_spacing,
    reading_at_reset,
    take_reading,
)
from pagelab.advice.live.widths import WidthsAtSize, sample_tables, widths_by_size
from pagelab.errors import Refused
from pagelab.pgdata.majors import MAJORS
from pagelab.progress import Step, report_progress
from pagelab.server import LiveServer

_MOST_DATABASES, _MOST_SAMPLED_TABLES = 5, 20
_LEAST_HISTORY_SECONDS = 3600  # Younger statistics mostly show the server warming up.
_SETTINGS = """
    SELECT name, current_setting(name) FROM pg_settings WHERE name IN (
        'block_size', 'wal_block_size', 'shared_buffers', 'wal_compression', 'full_page_writes',
        'checkpoint_timeout', 'max_wal_size', 'shared_preload_libraries', 'log_min_duration_statement',
        'track_counts'
    )
"""
_BUSIEST_DATABASES = """
    SELECT d.datname, blks_hit + blks_read FROM pg_database d JOIN pg_stat_database s ON s.datid = d.oid
    WHERE datallowconn AND NOT datistemplate AND datconnlimit <> -2 ORDER BY 2 DESC
"""
# A transaction reports what it has read only when it ends. Any role may see its locks, but not its state.
_OPEN_TRANSACTIONS = """
    SELECT DISTINCT virtualtransaction FROM pg_locks JOIN pg_stat_activity USING (pid)
    WHERE relation >= 16384 AND usesysid IS NOT NULL
        AND (state IS NULL OR state = 'active' OR state_change > now() - interval '5 s')
"""
_PAGES = "SELECT coalesce(sum(relpages), 0) FROM pg_class"
_LARGEST_TABLES = (
    "SELECT oid FROM pg_class WHERE oid >= 16384 AND relkind = 'r' ORDER BY relpages DESC LIMIT 10"
)
_COMPILED_EXTENSIONS = """
    SELECT DISTINCT extname::text FROM pg_extension e
        JOIN pg_depend d ON refclassid = 'pg_extension'::regclass AND refobjid = e.oid AND deptype = 'e'
        JOIN pg_proc p ON classid = 'pg_proc'::regclass AND p.oid = objid
    WHERE probin IS NOT NULL
"""
# Every build has these, since they come with PostgreSQL's source.
_CONTRIB = re.compile(
    r"adminpack|amcheck|auth_delay|auto_explain|autoinc|bloom|btree_gi(n|st)|citext|cube|dblink|dict_(int|xsyn)"
    r"|earthdistance|file_fdw|fuzzystrmatch|hstore|insert_username|intagg|intarray|isn|lo|ltree|moddatetime"
    r"|pageinspect|passwordcheck|pg_(buffercache|freespacemap|logicalinspect|prewarm|stat_statements|surgery)"
    r"|pg_(trgm|visibility|walinspect)|pgcrypto|pgrowlocks|pgstattuple|plpgsql|postgres_fdw|refint|seg|sslinfo"
    r"|tablefunc|tcn|tsm_system_(rows|time)|unaccent|uuid-ossp|xml2|"
)


@dataclass(frozen=True)
class ServerEvidence:
    conninfo: str  # It has no password.
    major: int
    is_standby: bool
    settings: dict[str, str]
    data_bytes: int
    window: Activity
    history: Activity | None  # Since the statistics were reset, if that is an hour or more.
    checkpoint_seconds: float | None
    early_checkpoint_percent: float | None
    widths: tuple[WidthsAtSize, ...]
    extensions: tuple[str, ...]  # Those that another size needs built for it.
    unseen_percent: float  # The share of all block accesses that went to databases which were not watched.
    unfinished_transactions: int  # They ran through the window's second half, and their work is not counted.
    notes: tuple[str, ...]  # What was not seen, and which right would show it.

    @property
    def block_size(self) -> int:
        return int(self.settings["block_size"])


def watch_server(conninfo: str, window_seconds: float) -> ServerEvidence:
    with ExitStack() as stack:
        first = stack.enter_context(LiveServer(conninfo))
        if first.major < MAJORS[0].number:
            hint = "Give a base backup after an upgrade, or `pagelab compare` with a dump."
            raise Refused(
                f"PostgreSQL {first.major} has too few statistics; {MAJORS[0].number} is needed", hint=hint
            )
        accesses: dict[str, int] = dict(first.rows(_BUSIEST_DATABASES))
        servers, notes = _connect_to_busiest(first, conninfo, list(accesses), stack)
        settings: dict[str, str] = dict(first.rows(_SETTINGS))
        [(is_standby,)], block_size = first.rows("SELECT pg_is_in_recovery()"), int(settings["block_size"])

        before = take_reading(servers)
        _watch_until(before.moment, window_seconds / 2, window_seconds)
        open_halfway = set(first.rows(_OPEN_TRANSACTIONS))
        _watch_until(before.moment, window_seconds, window_seconds)
        unfinished = open_halfway & set(first.rows(_OPEN_TRANSACTIONS))
        after = take_reading(servers)
        at_reset = reading_at_reset(first, after, is_standby=is_standby)
        window, history = (
            activity_between(each, after, block_size, is_standby=is_standby) for each in (before, at_reset)
        )

        report_progress(Step("Sampling the widths of rows"))
        samples = list(sample_tables(servers, _tables_to_sample(servers, after)))
        notes += _what_rights_would_add(settings, samples.count(None), len(samples))
        checkpoint_seconds, early_percent = (None, None) if is_standby else checkpoint_spacing(first)
        return ServerEvidence(
            conninfo=first.public_conninfo,
            major=first.major,
            is_standby=is_standby,
            settings=settings,
            data_bytes=block_size * sum(server.rows(_PAGES)[0][0] for server in servers.values()),
            window=window,
            history=history if history.seconds >= _LEAST_HISTORY_SECONDS else None,
            checkpoint_seconds=checkpoint_seconds,
            early_checkpoint_percent=early_percent,
            widths=tuple(widths_by_size([each for each in samples if each])),
            extensions=_extensions(servers, settings),
            unseen_percent=100
            * sum(accesses[name] for name in accesses.keys() - servers.keys())
            / max(sum(accesses.values()), 1),
            unfinished_transactions=len(unfinished),
            notes=tuple(notes),
        )


def _watch_until(start: float, seconds: float, window_seconds: float) -> None:
    while (waited := time.monotonic() - start) < seconds:
        report_progress(Step("Watching the server", waited, window_seconds, window_seconds - waited))
        time.sleep(min(seconds - waited, 0.5))


def _connect_to_busiest(
    first: LiveServer, conninfo: str, databases: list[str], stack: ExitStack
) -> tuple[dict[str, LiveServer], list[str]]:
    servers, notes = {first.rows("SELECT current_database()")[0][0]: first}, []
    for name in (each for each in databases[:_MOST_DATABASES] if each not in servers):
        try:
            servers[name] = stack.enter_context(LiveServer(conninfo, name))
        except Refused as error:
            notes.append(
                f'Database "{name}" was not watched. The right to connect would add it. {error.detail}'
            )
    if len(databases) > _MOST_DATABASES:
        notes.append(
            f"Only the {_MOST_DATABASES} busiest of {len(databases)} databases were watched, and "
            "the one named."
        )
    return servers, notes


def _tables_to_sample(servers: Mapping[str, LiveServer], reading: Reading) -> list[tuple[str, int]]:
    busiest = sorted(reading.tables, key=lambda key: -reading.tables[key].hit - reading.tables[key].read)
    largest = [(name, oid) for name, server in servers.items() for (oid,) in server.rows(_LARGEST_TABLES)]
    return list(dict.fromkeys([*busiest[: _MOST_SAMPLED_TABLES // 2], *largest]))[:_MOST_SAMPLED_TABLES]


def _extensions(servers: Mapping[str, LiveServer], settings: Mapping[str, str]) -> tuple[str, ...]:
    names = {name for server in servers.values() for (name,) in server.rows(_COMPILED_EXTENSIONS)}
    names |= {
        each.strip('" ').rpartition("/")[2]
        for each in settings.get("shared_preload_libraries", "").split(",")
    }
    return tuple(sorted(name for name in names if not _CONTRIB.fullmatch(name)))


def _what_rights_would_add(settings: Mapping[str, str], unread: int, wanted: int) -> Iterator[str]:
    if "shared_preload_libraries" not in settings:
        yield "The role pg_monitor would add the preloaded libraries, which may need a build."
    if unread:
        yield (
            f"{unread} of {wanted} tables could not be sampled. SELECT on them, or the role "
            "pg_read_all_data, would "
            "add the widths of their rows and keys, unless they are locked or have row security."
        )
