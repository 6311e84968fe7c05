"""The result that a bundle carries, and which a run that repeats the bundle is shown beside.

It has only verdicts and figures. Plans, logs, settings and paths could tell of the author's data.
"""

import math
from pathlib import Path

from pagelab.build import short_hash
from pagelab.lab.analysis.result_types import Original, OriginalResult, Run
from pagelab.lab.bundle.manifest import MANIFEST, UNPACKED, parse_manifest
from pagelab.lab.runs.store import RunStore


def side_labels(run: Run) -> list[str]:
    """Return the labels in an order that a repetition shares, although its paths and commits differ."""
    return [short_hash(each.commit) for each in run.commits] or [each["label"] for each in run.variants]


def as_original(run: Run) -> Original:
    def finite(percent: float) -> float | None:
        return percent if math.isfinite(percent) else None

    labels = side_labels(run)
    results = [
        OriginalResult(
            label=each.full_label,
            measure=each.measure,
            baseline=labels.index(each.baseline),
            variant=labels.index(each.variant),
            change_percent=finite(each.change_percent),
            low_percent=finite(each.low_percent),
            high_percent=finite(each.high_percent),
            verdict=each.verdict,
            rounds=each.rounds,
        )
        for each in run.results
    ]
    machines = [host.environment for host in run.hosts] or [run.environment]
    return Original(
        results=tuple(results),
        failed=tuple(dict.fromkeys(each.full_label for each in run.failures)),
        culprits=tuple(f"{short_hash(each.commit)} ({each.subject})" for each in run.culprits),
        machine="; ".join(dict.fromkeys(f"{each['cpu']}, {each['cores']} cores" for each in machines)),
        compilers=tuple(dict.fromkeys(each["compiler"] for each in run.variants if each["compiler"])),
        started=run.environment["started"],
        seconds=run.seconds,
    )


def original_of(store: RunStore) -> Original | None:
    path = store.directory / UNPACKED / MANIFEST
    if Path(store.facts.study.get("directory", "")).name != UNPACKED or not path.is_file():
        return None
    return parse_manifest(path.read_bytes(), f'the bundle in "{path.parent}"').original
