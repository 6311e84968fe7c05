"""Summarise a stored bisection from the runs of its steps."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Literal

from pagelab.build import Revision, short_hash
from pagelab.lab.analysis.result_types import Commit, Culprit, Host, Result, Run
from pagelab.lab.analysis.run_summary import bare_run, chief_suspects, host_warnings, summarise
from pagelab.lab.runs.store import RunStore, open_run


def step_directory(store: RunStore, name: str) -> Path:
    return store.directory / "steps" / name


def read_step(store: RunStore, name: str) -> Run:
    with open_run(step_directory(store, name)) as step:
        return summarise(step)


def summarise_bisection(store: RunStore) -> Run:
    """Return a run whose results are those of the whole range, then of each confirmation."""
    run, steps, skipped = bare_run(store), store.facts.steps, store.facts.skipped
    chain = [Revision(**dict(each)) for each in store.facts.commits]
    runs = {name: read_step(store, name) for name in steps}
    whole = [runs[name] for name, step in steps.items() if step["purpose"] == "range"]
    confirmed = {name: step for name, step in steps.items() if step["purpose"] == "confirm"}
    shown = [*whole, *(runs[name] for name in confirmed)]
    culprits = [culprit for name, step in confirmed.items() for culprit in _culprit(runs[name], step, chain)]
    states: dict[str, Literal["measured", "skipped"]] = {}
    states |= {step[end]: "measured" for step in steps.values() for end in ("old", "new")}
    states |= dict.fromkeys(skipped, "skipped")
    results = tuple(result for each in shown for result in each.results)
    hosts = _hosts(list(runs.values()))
    warnings = [text for each in (run, *runs.values()) for text in each.warnings]
    warnings += [*host_warnings(hosts), *_merge_warnings(culprits, chain)]
    if run.is_complete:
        warnings += _unexplained_warnings(whole[0].results, results[len(whole[0].results) :])
    else:
        warnings.append(f"This bisection is unfinished after {len(steps)} steps; `pagelab run` resumes it.")
    skipped_labels = set(map(short_hash, skipped))
    failures = [failure for each in runs.values() for failure in each.failures]
    commits = [
        Commit(each.commit, each.subject, states.get(each.commit, "untested"), skipped.get(each.commit, ""))
        for each in chain
    ]
    return replace(
        run,
        rounds=sum(each.rounds for each in runs.values()),
        seconds=sum(each.seconds for each in runs.values()),
        results=results,
        failures=tuple(failure for failure in failures if failure.variant not in skipped_labels),
        warnings=tuple(dict.fromkeys(warnings)),
        variants=tuple({variant["label"]: variant for each in shown for variant in each.variants}.values()),
        commits=tuple(commits),
        culprits=tuple(culprits),
        hosts=hosts,
        suspects=chief_suspects(results),
    )


def _culprit(confirmation: Run, step: dict[str, str], chain: list[Revision]) -> Iterator[Culprit]:
    """Yield the step's commit if it is confirmed as slower, with the workload that it slows most."""
    if slower := [result for result in confirmation.results if result.tone == "slower"]:
        worst = max(slower, key=lambda result: result.worsening.change)
        hashes = [each.commit for each in chain]
        old, new = hashes.index(step["old"]), hashes.index(step["new"])
        yield Culprit(
            workload=worst.workload,
            case=worst.case,
            commit=step["new"],
            subject=chain[new].subject,
            parent=step["old"],
            change_percent=worst.change_percent,
            low_percent=worst.low_percent,
            high_percent=worst.high_percent,
            rounds=worst.rounds,
            or_skipped=tuple(hashes[old + 1 : new]),
            run=confirmation.directory,
            measure=worst.measure,
        )


def merge_note(short: str) -> str:
    return f"{short} is a merge. To look inside it, bisect from its merge base to {short}^2."


def _merge_warnings(culprits: list[Culprit], chain: list[Revision]) -> Iterator[str]:
    for each in chain:
        if each.is_merge and any(culprit.commit == each.commit for culprit in culprits):
            yield merge_note(each.short)


def _unexplained_warnings(whole: tuple[Result, ...], confirmations: tuple[Result, ...]) -> Iterator[str]:
    for total in whole:
        label = total.measured_label
        parts = [each for each in confirmations if each.measured_label == label and each.tone == "slower"]
        if total.quantity == "score":  # It got worse by falling.
            least_left = math.prod(1 + part.low_percent / 100 for part in parts)
            unexplained = least_left - (1 + total.high_percent / 100)
        else:
            most_explained = math.prod(1 + part.high_percent / 100 for part in parts)
            unexplained = 1 + total.low_percent / 100 - most_explained
        if total.tone == "slower" and round(unexplained, 6) > 0:
            yield (
                f"{label} is {total.direction} over the whole range by more than confirmed commits explain. "
                "The rest may be spread over commits that each stay within the margin."
            )


def _hosts(runs: list[Run]) -> tuple[Host, ...]:
    rounds: Counter[str] = Counter()
    environments = {}
    for host in (host for run in runs for host in run.hosts):
        rounds[host.name] += host.rounds
        environments[host.name] = host.environment
    return tuple(Host(name, rounds[name], environments[name]) for name in sorted(rounds))
