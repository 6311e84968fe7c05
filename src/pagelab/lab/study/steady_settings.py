"""The settings of a server under --steady, whose background processes are on.

The sides take turns, so each gets only its share of the wall clock. A server's timers know nothing of that.
They are stretched by the number of sides, and so keep their rate on the side's own clock.
"""

from collections.abc import Mapping, Sequence

from pagelab.errors import Refused
from pagelab.lab.study.workload import Workload

SPACING = ("checkpoint_timeout", "max_wal_size")
TIMERS = ("checkpoint_timeout", "autovacuum_naptime", "bgwriter_delay", "wal_writer_delay")
SPACING_FACTOR = "pagelab.checkpoint_spacing"  # The lab spaces this side's checkpoints so many times as far.
# The lab learns of checkpoints from the server's log.
REQUIRED = {"log_checkpoints": "on", "lc_messages": "C", "log_min_messages": "warning"}

_BACKGROUND_OFF = ("autovacuum", "bgwriter_lru_maxpages")
_LEAST_CHECKPOINT_TIMEOUT_SECONDS = 30  # PostgreSQL allows no less.
_SHORTEST_TIMED_CYCLE_SECONDS = 7.5
_NAPTIME = "1s"  # With the usual minute, autovacuum would not wake up during a round.
_UNLIMITED_WAL = "256GB"


def steady_defaults(quiet: Mapping[str, str], *, is_spacing_given: bool) -> dict[str, str]:
    """Return the lab's settings for --steady. If the user spaces the checkpoints, the lab adds nothing."""
    kept = {name: value for name, value in quiet.items() if name not in (*_BACKGROUND_OFF, *SPACING)}
    return (
        kept
        | {"autovacuum_naptime": _NAPTIME}
        | ({} if is_spacing_given else {"max_wal_size": _UNLIMITED_WAL})
    )


def spacing_factor(settings: Mapping[str, str]) -> int:
    if (factor := settings.get(SPACING_FACTOR, "1")) not in ("1", "2", "4", "8"):
        raise Refused(f'{SPACING_FACTOR} is "{factor}"', hint="Set it to 1, 2, 4 or 8.")
    return int(factor)


def stretch_of(workload: Workload, sides: int) -> int:
    """Return how many seconds pass for each one that a side runs. Some loads run without a break."""
    return 1 if workload.follows_the_wall_clock else sides


def default_checkpoint_timeout(workload: Workload, sides: int) -> int:
    """Return the seconds between checkpoints on the wall clock, unless the user has spaced them."""
    stretched = round(_SHORTEST_TIMED_CYCLE_SECONDS * stretch_of(workload, sides))
    return max(stretched, _LEAST_CHECKPOINT_TIMEOUT_SECONDS)


def own_checkpoint_timeout(workload: Workload, sides: int, settings: Mapping[str, str]) -> str:
    """Return a side's checkpoint_timeout, unless the user has set one. A log's checkpoints go by its work."""
    return (
        "1d" if workload.log else f"{default_checkpoint_timeout(workload, sides) * spacing_factor(settings)}s"
    )


def has_default_spacing(workload: Workload, settings: Sequence[Mapping[str, str]]) -> bool:
    return all(
        [each.get(name) for name in SPACING]
        == [own_checkpoint_timeout(workload, len(settings), each), _UNLIMITED_WAL]
        for each in settings
    )
