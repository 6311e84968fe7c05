"""The summary tables of a patch series and of a bisection, which come before the verdicts."""

from pagelab.build import short_hash
from pagelab.lab import Result, Run
from pagelab.report.runs.wording import STYLES, interval_text, shortened, signed
from pagelab.report.tables.table import Styled, Table

_LONGEST_SUBJECT = 50


def step_tables(run: Run, names: dict[str, str]) -> list[Table]:
    if run.commits:
        return [_culprits_table(run)]
    return [_series_table(run, names)] if run.series and run.results else []


def _series_table(run: Run, names: dict[str, str]) -> Table:
    rows: list[list[str | Styled]] = []
    for step in run.series:
        results = [
            each for each in run.results if (each.variant, each.baseline) == (step.variant, step.previous)
        ]
        start = [names[step.variant], shortened(step.title or step.variant, _LONGEST_SUBJECT)]
        rows += [[*(["", ""] if line else start), effect] for line, effect in enumerate(_effects(results))]
    return Table(
        ["", "subject", "effect"], rows, title="The effect of each patch, compared with the one before it"
    )


def _effects(results: list[Result]) -> list[Styled]:
    effects = [
        Styled(f"{each.direction}: {each.measured_label} {signed(each.change_percent)}%", STYLES[each.tone])
        for each in results
        if each.tone in ("slower", "faster")
    ]
    if unsure := sum(each.verdict == "unsure" for each in results):
        effects.append(Styled(f"unsure in {unsure} of {len(results)} results", STYLES["unsure"]))
    return effects or [Styled("none beyond the margin", "")]


def _culprits_table(run: Run) -> Table:
    rows: list[list[str | Styled]] = [
        [
            short_hash(each.commit),
            Styled(f"{signed(each.change_percent)}%", STYLES["slower"]),
            interval_text(each.low_percent, each.high_percent),
            each.measured_label,
            shortened(each.subject, _LONGEST_SUBJECT),
        ]
        for each in run.culprits
    ]
    notes = [
        f"The slowdown at {short_hash(each.commit)} may instead come from a skipped commit before it: "
        f"{', '.join(map(short_hash, each.or_skipped))}."
        for each in run.culprits
        if each.or_skipped
    ]
    notes += [
        f"Skipped {short_hash(each.commit)} ({each.subject}): {each.reason}"
        for each in run.commits
        if each.state == "skipped"
    ]
    good, *after = run.commits
    found = {0: "No culprit", 1: "1 culprit"}.get(len(rows), f"{len(rows)} culprits")
    title = (
        f"{found}{'' if run.is_complete else ' so far'} in {short_hash(good.commit)}.."
        f"{short_hash(after[-1].commit)}; {sum(each.state == 'measured' for each in after)} of its "
        f"{len(after)} commits measured"
    )
    return Table(
        ["commit", "change", "interval", "workload", "subject"], rows, ["change", "interval"], title, notes
    )
