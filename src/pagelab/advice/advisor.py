"""`pagelab advise`: weigh what there is of a running server, its WAL, its data and its queries."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pagelab.advice.candidates import BlockSizes, parse_candidates
from pagelab.advice.data_at_size import DataAtSize, data_at_size
from pagelab.advice.decision import Decision
from pagelab.advice.live.evidence import ServerEvidence, watch_server
from pagelab.advice.live.verdict import judge_server
from pagelab.advice.query_measurement import QueryMeasurement
from pagelab.advice.recommendation import Recommendation, recommend
from pagelab.advice.wal_savings import WalSavings
from pagelab.base.units import KB, parse_seconds
from pagelab.convert import find_cluster, survey_sizes
from pagelab.errors import Refused
from pagelab.forecast import WalForecast, forecast_wal
from pagelab.geometry import BLOCK_SIZES
from pagelab.lab import Run
from pagelab.probe import probe_storage
from pagelab.progress import Progress, reporting_to
from pagelab.server import check_copyable, is_conninfo, unpacked

_USUAL_BLOCK_SIZES = (4 * KB, 8 * KB, 32 * KB)
_SMALL_WAL_BLOCK = 4 * KB
_WINDOW_SECONDS, _LEAST_WINDOW_SECONDS = 15, 2  # A session reports its statistics once a second at most.


@dataclass(frozen=True)
class Advice:
    directory: Path | None  # It is None for a running server.
    block_size: int
    wal_block_size: int
    total_bytes: int
    sizes: tuple[DataAtSize, ...]
    run: Run | None
    recommendation: Recommendation
    server: ServerEvidence | None = None
    wal: WalForecast | None = None


def advise(
    directory: str | Path,
    *,
    workloads: Sequence[str | Path] = (),
    candidates: Sequence[str] = (),
    memory: str | None = None,
    wal: str | Path | None = None,
    window: str | float | None = None,
    out: str | Path | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Advice:
    """Recommend a block size for a cluster, which is only read.

    `directory` may also be a base backup, or the connection string of a running server. `options` are the
    keys of a study.
    """
    measuring = {"memory": memory, "out": out, **options}
    with reporting_to(progress):
        if is_conninfo(directory):
            hint = "Queries are measured on copies, so give a base backup instead: pg_basebackup -D BACKUP"
            _refuse_unused(
                {"workload": workloads, "candidate": candidates, **measuring}, "on a running server", hint
            )
            return _from_server(os.fspath(directory), wal, window)
        _refuse_unused(
            {"window": window}, "without a running server", "Give its connection string, or leave that out."
        )
        if not workloads:
            _refuse_unused(
                measuring, "since there is no workload", "Add --workload with the server's log, or FILE.sql."
            )
        named = find_cluster(directory)
        with unpacked(named) as data:
            try:
                advice = _from_data(data, workloads, candidates, wal, measuring, is_unpacked=data != named)
            except KeyboardInterrupt as interrupt:
                if data != named and getattr(interrupt, "__notes__", None):  # `pagelab run` cannot unpack it.
                    interrupt.__notes__ = [
                        "To resume, repeat the command with --out and the run's directory."
                    ]
                raise
        return replace(advice, directory=named)


def _from_server(conninfo: str, wal: str | Path | None, window: str | float | None) -> Advice:
    seconds = _WINDOW_SECONDS if window is None else parse_seconds(window)
    if seconds < _LEAST_WINDOW_SECONDS:
        raise Refused(
            f'--window "{window}" is too short', hint=f"Watch for at least {_LEAST_WINDOW_SECONDS}s."
        )
    forecast = forecast_wal(wal, cluster=conninfo) if wal else None
    server = watch_server(conninfo, seconds)
    chosen = judge_server(server, forecast)
    return Advice(
        None, chosen.block_size, chosen.wal_block_size, server.data_bytes, (), None, chosen, server, forecast
    )


def _from_data(
    directory: Path,
    workloads: Sequence[str | Path],
    candidates: Sequence[str],
    wal: str | Path | None,
    measuring: dict[str, Any],
    *,
    is_unpacked: bool,
) -> Advice:
    control = check_copyable(directory)
    present = BlockSizes(control.format.block_size, control.format.wal_block_size)
    named = parse_candidates(candidates, present)
    measurement = (
        QueryMeasurement.plan(directory, control, {"workloads": workloads, **measuring})
        if workloads
        else None
    )
    forecast = forecast_wal(wal, cluster=directory) if wal else None

    block_sizes = sorted({each.block_size for each in (present, *named)}) if named else list(BLOCK_SIZES)
    surveys = survey_sizes(directory, block_sizes)
    verdicts = {size.block_size: size.verdict for size in probe_storage(directory).sizes}
    data_by_size = {size: data_at_size(surveys[size], verdicts[size]) for size in block_sizes}

    wanted = named or _usual_candidates(present, writes=bool(measurement and measurement.writes))
    possible = [each for each in wanted if not data_by_size[each.block_size].blockers]
    run = None
    if measurement and possible:
        run, decision = measurement.run(present, possible, data_by_size)
    elif possible:
        reason = (
            "No queries were measured, and disk usage alone does not justify a conversion. --workload also "
            "takes the server's log of statements."
        )
        decision = Decision(present, (reason,), "measure your own queries with --workload FILE.sql")
    else:
        decision = Decision(present, ("The data fits none of the candidate sizes.",))
    if forecast:
        decision = replace(decision, reasons=(*decision.reasons, WalSavings.of(forecast).describe()))
    chosen = recommend(
        None if is_unpacked else directory, present, decision, data_by_size, measuring.get("base")
    )
    total_bytes = surveys[present.block_size].old_bytes
    return Advice(directory, *present, total_bytes, tuple(data_by_size.values()), run, chosen, wal=forecast)


def _refuse_unused(options: dict[str, Any], circumstance: str, hint: str) -> None:
    if given := next((name for name, value in options.items() if value), None):
        raise Refused(f"--{given.replace('_', '-')} has no effect {circumstance}", hint=hint)


def _usual_candidates(present: BlockSizes, *, writes: bool) -> list[BlockSizes]:
    """Return the default candidates. Each costs a build and two copies, so unlikely sizes are left out."""
    candidates = [present._replace(block_size=size) for size in _USUAL_BLOCK_SIZES]
    candidates += [present._replace(wal_block_size=_SMALL_WAL_BLOCK)] if writes else []
    return [each for each in candidates if each != present]
