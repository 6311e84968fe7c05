"""Decide from a running server's evidence: stay, change a setting, or measure. It never says to move."""

import shlex
from collections.abc import Iterator

from pagelab.advice.live.activity import Activity
from pagelab.advice.live.evidence import ServerEvidence
from pagelab.advice.recommendation import Recommendation, setting_commands
from pagelab.advice.wal_savings import SMALL_BLOCK, WalSavings
from pagelab.base.units import KB, MB, format_seconds, format_size, parse_size, short_size
from pagelab.forecast import WalForecast

_LARGE_BLOCK = 32 * KB
_LEAST_ACCESSES_A_SECOND = 20
# A block from the disk costs about a hundred from the cache, and a scanned block dozens of lookups.
_NOTABLE_READ_PERCENT, _NOTABLE_SCAN_PERCENT, _NOTABLE_TOAST_PERCENT = 0.2, 10, 10
_NOTABLE_IMAGE_PERCENT, _NOTABLE_IMAGE_BYTES_A_SECOND = 25, MB
_NOTABLE_UNSEEN_PERCENT = 10


def judge_server(server: ServerEvidence, wal: WalForecast | None) -> Recommendation:
    size, name = server.block_size, short_size(server.block_size)
    savings = WalSavings.of(wal) if wal else None
    periods = [each for each in (server.window, server.history) if each and _is_busy(each)]
    reasons = [_describe(each, is_history=each is server.history) for each in periods]
    reasons += [savings.describe()] if savings else []

    def recommend(
        headline: str, *more: str, steps: tuple[str, ...] = (), settings: dict[str, str] | None = None
    ) -> Recommendation:
        is_decided = not headline.startswith("Undecided")
        sizes = size, int(server.settings["wal_block_size"])
        return Recommendation(
            *sizes, False, headline, (*more, *reasons), None, is_decided, settings or {}, steps
        )

    again = f"pagelab advise {shlex.quote(server.conninfo)}"
    unfinished = recommend(
        "Undecided: a long transaction is running, so ask again when it has ended.",
        "The statistics get a transaction's reads only at its end.",
        steps=(f"{again} --window 10min",),
    )
    if server.settings["track_counts"] == "off":
        return recommend(
            "Undecided: track_counts is off, so the server does not count its reads.",
            steps=(*setting_commands({"track_counts": "on"}), again),
        )
    if not periods and server.unfinished_transactions:
        return unfinished
    if not periods and server.is_standby:
        return recommend("Undecided: this standby's readers were idle, so ask its primary.")
    if not periods:
        return recommend(
            "Undecided: the server was idle, so ask again while it works.", steps=(f"{again} --window 1min",)
        )
    if server.unseen_percent > _NOTABLE_UNSEEN_PERCENT:
        return recommend(
            f"Undecided: {server.unseen_percent:.0f}% of the work is in databases that were not watched."
        )

    leads = dict(lead for period in periods for lead in _leads(server, period))
    candidates = [each for each in dict.fromkeys(leads.values()) if each != size]
    if server.unfinished_transactions and not candidates:
        return unfinished
    has_heavy_wal = size > SMALL_BLOCK and any(_has_heavy_images(period, wal) for period in periods)
    if (
        has_heavy_wal
        and not candidates
        and savings
        and (settings := savings.settings_as_good(server.settings))
    ):
        change = " and ".join(f"{key} = {value}" for key, value in settings.items())
        reason = (
            "The data is cached, so a smaller size could gain only in WAL, and a setting gains as much there."
        )
        return recommend(
            f"Stay at {name}, and set {change}.", reason, steps=setting_commands(settings), settings=settings
        )
    if has_heavy_wal and not candidates and not wal:
        reason = (
            "The data is cached, but much WAL is written. A setting may shrink that as well as a "
            "smaller size would."
        )
        return recommend("Undecided: forecast the WAL.", reason, steps=(f"{again} --wal PG_WAL_OR_ARCHIVE",))
    if has_heavy_wal:
        leads["Much of the WAL is page images, which smaller pages shrink."] = SMALL_BLOCK
        candidates = list(dict.fromkeys([*candidates, SMALL_BLOCK]))
    if candidates:
        listed = " and ".join(map(short_size, candidates))
        found = [text for text, each in leads.items() if each != size]
        steps = _measuring_steps(server, candidates)
        return recommend(
            f"Undecided: measure {listed} with a log of the statements.",
            *found,
            *_obstacles(server, candidates),
            "The commands for the log and the backup need a superuser.",
            steps=steps,
        )
    young = (
        []
        if server.history
        else ["The statistics are less than an hour old, so this holds if the window was typical."]
    )
    own = ["This is a standby, so the reads are its own. Ask the primary too."] if server.is_standby else []
    return recommend(
        f"Stay at {name}.", "Nothing here is of the kind that another block size speeds up.", *young, *own
    )


def _is_busy(period: Activity) -> bool:
    return period.block_accesses >= _LEAST_ACCESSES_A_SECOND * min(period.seconds, 60)


def _describe(period: Activity, *, is_history: bool) -> str:
    when = (
        f"In the {format_seconds(round(period.seconds))} "
        f"{'since the statistics were reset' if is_history else 'watched'}"
    )
    parts = [
        f"{100 - period.read_percent:.2f}% of the blocks came from the cache",
        f"{period.scan_percent:.0f}% were for scans and {period.toast_percent:.0f}% for TOAST",
    ]
    if period.wal_bytes and period.image_percent is not None:
        rate = format_size(period.wal_bytes / period.seconds)
        parts.append(f"and page images were at most {period.image_percent:.0f}% of {rate} of WAL a second")
    return f"{when}, {', '.join(parts)}."


def _leads(server: ServerEvidence, period: Activity) -> Iterator[tuple[str, int]]:
    """Yield each reason to think that a size could gain, with that size."""
    # Reading all the data once is only a warm-up, over a server's life or if the cache can hold it all.
    is_warming = period is server.history or server.data_bytes <= parse_size(
        server.settings["shared_buffers"]
    )
    warm_up = server.data_bytes / server.block_size if is_warming else 0
    is_uncached = 100 * (period.blocks_read - warm_up) > _NOTABLE_READ_PERCENT * period.block_accesses
    if period.toast_percent >= _NOTABLE_TOAST_PERCENT:
        yield (
            "Many reads are of TOAST. Larger pages keep wide values in their rows, or in fewer chunks.",
            _LARGE_BLOCK,
        )
    if period.scan_percent >= _NOTABLE_SCAN_PERCENT:
        yield "Much of the work is scans, which larger pages do in fewer steps.", _LARGE_BLOCK
    if is_uncached and period.scan_percent + period.toast_percent < 50 and server.block_size > SMALL_BLOCK:
        yield (
            "Lookups miss the cache. With smaller pages, each miss reads less and each change writes less.",
            SMALL_BLOCK,
        )


def _has_heavy_images(period: Activity, wal: WalForecast | None) -> bool:
    """The WAL itself has the true share of images. On a standby without it, assume the worst."""
    percent = 100 * wal.image_bytes / wal.wal_bytes if wal else period.image_percent
    percent = 100 if percent is None else percent
    rate = period.wal_bytes / period.seconds * percent / 100
    return percent >= _NOTABLE_IMAGE_PERCENT and rate >= _NOTABLE_IMAGE_BYTES_A_SECOND


def _obstacles(server: ServerEvidence, candidates: list[int]) -> Iterator[str]:
    for widths in server.widths:
        if (
            widths.block_size in candidates
            and widths.block_size < server.block_size
            and widths.indexes_over_limit
        ):
            yield (
                f"Keys of {', '.join(widths.indexes_over_limit)} may not fit {short_size(widths.block_size)}."
            )
    if server.extensions:
        yield f"Another size needs its own build of {', '.join(server.extensions)}."


def _measuring_steps(server: ServerEvidence, candidates: list[int]) -> tuple[str, ...]:
    conninfo = shlex.quote(server.conninfo)

    def logging(value: str) -> str:
        return (
            f'psql {conninfo} -c "ALTER SYSTEM SET log_min_duration_statement = \'{value}\'" -c "SELECT '
            'pg_reload_conf()"'
        )

    return (
        logging("0"),
        f"pg_basebackup -d {conninfo} -D backup --format=tar --gzip",
        "sleep 600",
        logging(server.settings["log_min_duration_statement"]),
        "pagelab advise backup --workload SERVER_LOG "
        + " ".join(f"--candidate {short_size(each)}" for each in candidates),
    )
