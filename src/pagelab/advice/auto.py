"""Choose the block size of a new cluster, by measuring on the filesystem that it will live on."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from pagelab.advice.alternatives import alternatives_for
from pagelab.advice.candidates import BlockSizes, parse_candidates
from pagelab.advice.decision import decide
from pagelab.advice.limits import describe_limit_changes
from pagelab.advice.time_estimate import require_space, time_notice
from pagelab.base.accounts import server_account
from pagelab.base.files import nearest_existing
from pagelab.base.home import cache_directory
from pagelab.base.units import MB, short_size
from pagelab.build import Spec, parse_spec
from pagelab.dispatch.launch import REACH_HINT
from pagelab.errors import PagelabError, Refused
from pagelab.geometry import DEFAULT_BLOCK_SIZE
from pagelab.lab import make_study, new_run_name, run_experiment
from pagelab.probe import StorageProbe, probe_storage
from pagelab.progress import Notice, report_progress
from pagelab.server import check_request

Purpose = Literal["oltp", "analytics", "mixed"]

DEFAULT_BUDGET = "2min"

_WORKLOADS = Path(__file__).with_name("workloads")
# These workloads share 45 MB of data, eleven times their shared_buffers, and read it with direct I/O.
_OLTP = [str(_WORKLOADS / f"{name}.toml") for name in ("lookups", "updates")]
_ANALYTICS = [str(_WORKLOADS / f"{name}.toml") for name in ("scan", "range")]
_CANDIDATES_AND_WORKLOADS: dict[Purpose, tuple[list[str], list[str]]] = {
    "oltp": (["4k"], _OLTP),
    "analytics": (["32k"], _ANALYTICS),
    "mixed": (["4k", "32k"], _OLTP + _ANALYTICS),
}
_COPY_BYTES = 150 * MB
_LOADING_SECONDS = 15


@dataclass(frozen=True)
class Choice:
    block_size: int
    wal_block_size: int
    tune_for: Purpose
    reasons: tuple[str, ...]
    run: Path
    is_decided: bool = True


def choose_block_size(
    directory: str | Path,
    spec: Spec,
    initdb_options: Sequence[str] = (),
    *,
    tune_for: Purpose = "mixed",
    candidates: Sequence[str] = (),
    budget: str | float | None = None,
    margin: str | float | None = None,
) -> Choice:
    """Measure the build `spec` at each candidate block size and choose one. This creates no cluster."""
    if spec.stock or spec.bindir:
        raise Refused("a ready-made PostgreSQL has only one block size", hint="Leave out --block-size auto.")
    usual, workloads = _CANDIDATES_AND_WORKLOADS[tune_for]
    baseline = BlockSizes(DEFAULT_BLOCK_SIZE, spec.wal_block_size)
    others = parse_candidates(candidates or usual, baseline)
    writes = tune_for != "analytics"
    alternatives = alternatives_for(spec.settings, is_steady=True) if writes else []
    sized = [sizes.variant(baseline) for sizes in (baseline, *others)]
    variants = [*sized, *(f"{baseline.spec},{each.variant}" for each in alternatives)]
    base = str(spec.build_only())
    options = {"workloads": workloads, "base": base, "budget": budget or DEFAULT_BUDGET, "margin": margin}
    study = make_study({"variants": variants, "steady": writes, **options})

    target = Path(os.path.abspath(directory))
    check_request(target, initdb_options, server_account(target))
    place = _place_beside(target)
    probe = probe_storage(place)
    require_space(place, len(variants) * len(workloads) * _COPY_BYTES, "Free space, or name a block size.")
    specs = [parse_spec(base, variant) for variant in sized]
    labels = ", ".join(sizes.label(baseline) for sizes in others)
    cost = time_notice(specs, len(specs) * _LOADING_SECONDS, study.budget)
    report_progress(Notice(f"Comparing {labels} with {baseline.label(baseline)} in {place}. {cost}"))

    out = Path(cache_directory(), "logs", f"auto-{new_run_name()}")
    run = run_experiment(study, out, None, place=place)
    if run.failures:
        failure = run.failures[0]
        raise PagelabError(
            f"the workload {failure.label} failed on {failure.variant}",
            detail=failure.cause,
            hint="No cluster was created. Fix the cause, or name a block size.",
        )
    decision = decide(run, baseline, others, alternatives)
    block_size = decision.sizes.block_size
    caveats = [*run.warnings, *(warning for warning in run.results[0].warnings if "Direct I/O" in warning)]
    undecided = f"Undecided, so the cluster gets {short_size(block_size)}. To decide,"
    reasons = (
        *([f"{undecided} {decision.what_would_decide}."] if decision.what_would_decide else []),
        *decision.reasons,
        *([f"To get that gain, {decision.alternative.advice}."] if decision.alternative else []),
        *caveats,
        *describe_limit_changes(DEFAULT_BLOCK_SIZE, block_size),
        _torn_page_note(probe, block_size),
    )
    return Choice(*decision.sizes, tune_for, reasons, run.directory, not decision.what_would_decide)


def with_choice(spec: Spec, choice: Choice) -> Spec:
    return replace(spec, block_size=choice.block_size, wal_block_size=choice.wal_block_size)


def _place_beside(target: Path) -> Path:
    """Choose a directory on the target's filesystem, outside the target if possible: that must stay empty."""
    nearest = nearest_existing(target).resolve()
    parent = nearest.parent
    can_use_parent = parent.stat().st_dev == nearest.stat().st_dev and os.access(parent, os.W_OK)
    place = parent if target.exists() and can_use_parent else nearest
    server_account().require_reach(place, "the place to measure in,", REACH_HINT)
    return place


def _torn_page_note(probe: StorageProbe, block_size: int) -> str:
    size = next(size for size in probe.sizes if size.block_size == block_size)
    safe = [size.block_size for size in probe.sizes if size.verdict == "safe"]
    finding = f"The torn-page verdict at {short_size(block_size)} is {size.verdict} ({size.reason})"
    if not safe:
        return f"{finding}. full_page_writes stays on."
    largest = short_size(max(safe))
    return f"{finding}. full_page_writes stays on; `pagelab probe` explains turning it off at {largest}."
