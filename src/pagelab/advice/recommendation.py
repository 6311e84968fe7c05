"""What advice comes down to, and how a decision from measurements is put into words and commands."""

import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from pagelab.advice.candidates import BlockSizes
from pagelab.advice.data_at_size import DataAtSize
from pagelab.advice.decision import Decision
from pagelab.advice.limits import describe_limit_changes
from pagelab.base.units import short_size

_NOTABLE_INLINE_PERCENT = 1


@dataclass(frozen=True)
class Recommendation:
    block_size: int
    wal_block_size: int
    is_change: bool  # Of a size, which needs a conversion.
    headline: str
    reasons: tuple[str, ...]
    command: str | None  # The convert command to run; None if there is nothing to convert.
    is_decided: bool = True
    settings: dict[str, str] = field(default_factory=dict)  # Those to change instead of the size.
    next_steps: tuple[str, ...] = ()  # Commands that change those settings, or that would decide.


def setting_commands(settings: Mapping[str, str]) -> tuple[str, ...]:
    statements = [
        *(f"ALTER SYSTEM SET {name} = '{value}'" for name, value in settings.items()),
        "SELECT pg_reload_conf()",
    ]
    return ("psql " + " ".join(f'-c "{statement}"' for statement in statements),)


def recommend(
    directory: Path | None,
    present: BlockSizes,
    decision: Decision,
    data_by_size: Mapping[int, DataAtSize],
    base: str | None,
) -> Recommendation:
    """`directory` is None if the data was a tar backup, so that the cluster's own is not known."""
    chosen = decision.sizes
    block, wal = map(short_size, chosen)
    blocked = ", ".join(short_size(size) for size, data in data_by_size.items() if data.blockers)
    reasons = list(decision.reasons)
    if blocked:
        reasons.append(f"With its present data, the cluster cannot be converted to {blocked}.")
    if decision.what_would_decide:
        reasons.append(f"Until it is decided, leave the cluster at {block}.")
        headline = f"Undecided: {decision.what_would_decide}."
        return Recommendation(*chosen, False, headline, tuple(reasons), None, is_decided=False)
    if alternative := decision.alternative:
        headline, settings = f"Stay at {block}, and {alternative.advice}.", alternative.in_production
        return Recommendation(
            *chosen, False, headline, tuple(reasons), None, True, settings, setting_commands(settings)
        )
    if chosen == present:
        return Recommendation(*chosen, False, f"Stay at {block}.", tuple(reasons), None)

    reasons += _caveats(data_by_size[present.block_size], data_by_size[chosen.block_size])
    old = directory or Path("DATA_DIRECTORY")
    command = [
        "pagelab",
        "convert",
        str(old),
        str(old.with_name(f"{old.name}-{block}")),
        "--block-size",
        block,
    ]
    for link in sorted(filter(Path.is_symlink, old.glob("pg_tblspc/*"))):
        command += ["--tablespace", f"{link.resolve()}={link.resolve()}-{block}"]
    command += ["--spec", base] if base else []
    headline = f"Move to {block}."
    if chosen.wal_block_size != present.wal_block_size:
        command += ["--wal-block-size", wal]
        verb = "Stay at" if chosen.block_size == present.block_size else "Move to"
        headline = f"{verb} {block}, with WAL blocks of {wal}."
    return Recommendation(*chosen, True, headline, tuple(reasons), shlex.join([*command, "--verify"]))


def _caveats(present: DataAtSize, chosen: DataAtSize) -> Iterator[str]:
    if chosen.inline_percent - present.inline_percent >= _NOTABLE_INLINE_PERCENT:
        yield (
            f"{chosen.inline_percent:.0f}% of the tables' bytes are in rows that "
            f"{short_size(chosen.block_size)} toasts when they are next written. They were measured toasted."
        )
    yield from describe_limit_changes(present.block_size, chosen.block_size)
    yield "Stop the cluster before you convert it. Afterwards, rebuild its standbys and take a new backup."
