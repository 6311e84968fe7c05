"""`pagelab advise`: find the block sizes that a cluster's data fits, then measure its queries at them."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pagelab.advice.candidates import BlockSizes, parse_candidates
from pagelab.advice.data_at_size import DataAtSize, data_at_size
from pagelab.advice.decision import Decision, decide
from pagelab.advice.limits import describe_limit_changes
from pagelab.advice.query_measurement import QueryMeasurement
from pagelab.base.units import KB, short_size
from pagelab.convert import find_cluster, survey_sizes
from pagelab.errors import Refused
from pagelab.geometry import BLOCK_SIZES
from pagelab.lab import Run
from pagelab.probe import probe_storage
from pagelab.progress import Progress, reporting_to
from pagelab.server import check_copyable

_USUAL_BLOCK_SIZES = (4 * KB, 8 * KB, 32 * KB)
_SMALL_WAL_BLOCK = 4 * KB
_NOTABLE_INLINE_PERCENT = 1


@dataclass(frozen=True)
class Recommendation:
    block_size: int
    wal_block_size: int
    is_change: bool
    headline: str
    reasons: tuple[str, ...]
    command: str | None  # The convert command to run; None if there is nothing to do.
    is_decided: bool = True


@dataclass(frozen=True)
class Advice:
    directory: Path
    block_size: int
    wal_block_size: int
    total_bytes: int
    sizes: tuple[DataAtSize, ...]
    run: Run | None
    recommendation: Recommendation


def advise(
    directory: str | Path,
    *,
    workloads: Sequence[str | Path] = (),
    candidates: Sequence[str] = (),
    memory: str | None = None,
    out: str | Path | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Advice:
    """Recommend a block size for a cluster, which is only read. `options` are the keys of a study."""
    with reporting_to(progress):
        directory = find_cluster(directory)
        control = check_copyable(directory)
        present = BlockSizes(control.format.block_size, control.format.wal_block_size)
        named = parse_candidates(candidates, present)
        if not workloads:
            _refuse_unused({"memory": memory, "out": out, **options})
        study = {"workloads": workloads, **options}
        measurement = QueryMeasurement.plan(directory, control, study, memory) if workloads else None

        block_sizes = sorted({each.block_size for each in (present, *named)}) if named else list(BLOCK_SIZES)
        surveys = survey_sizes(directory, block_sizes)
        verdicts = {size.block_size: size.verdict for size in probe_storage(directory).sizes}
        data_by_size = {size: data_at_size(surveys[size], verdicts[size]) for size in block_sizes}

        wanted = named or _usual_candidates(present, writes=bool(measurement and measurement.writes))
        possible = [each for each in wanted if not data_by_size[each.block_size].blockers]
        run = None
        if measurement and possible:
            run, remark = measurement.run([present, *possible], data_by_size, out)
            decision = decide(run, present, possible)
            decision = replace(decision, reasons=(*decision.reasons, remark))
        elif possible:
            reason = "No queries were measured, and disk usage alone does not justify a conversion."
            decision = Decision(present, (reason,), "measure your own queries with --workload FILE.sql")
        else:
            decision = Decision(present, ("The data fits none of the candidate sizes.",))
        recommendation = _recommend(directory, present, decision, data_by_size, options.get("base"))
        total_bytes = surveys[present.block_size].old_bytes
        return Advice(directory, *present, total_bytes, tuple(data_by_size.values()), run, recommendation)


def _refuse_unused(options: dict[str, Any]) -> None:
    if given := next((name for name, value in options.items() if value), None):
        option = "--" + given.replace("_", "-")
        raise Refused(f"{option} has no effect: there is no workload", hint="Add --workload FILE.sql.")


def _usual_candidates(present: BlockSizes, *, writes: bool) -> list[BlockSizes]:
    """Return the default candidates. Each costs a build and two copies, so unlikely sizes are left out."""
    candidates = [present._replace(block_size=size) for size in _USUAL_BLOCK_SIZES]
    candidates += [present._replace(wal_block_size=_SMALL_WAL_BLOCK)] if writes else []
    return [each for each in candidates if each != present]


def _recommend(
    directory: Path,
    present: BlockSizes,
    decision: Decision,
    data_by_size: Mapping[int, DataAtSize],
    base: str | None,
) -> Recommendation:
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
    if chosen == present:
        return Recommendation(*chosen, False, f"Stay at {block}.", tuple(reasons), None)

    reasons += _caveats(data_by_size[present.block_size], data_by_size[chosen.block_size])
    new = directory.with_name(f"{directory.name}-{block}")
    command = ["pagelab", "convert", str(directory), str(new), "--block-size", block]
    for link in sorted(filter(Path.is_symlink, directory.glob("pg_tblspc/*"))):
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
