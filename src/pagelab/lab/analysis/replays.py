"""Add to the result of a statement log its heaviest query shapes, its errors, and what was left out."""

import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from pagelab.base.units import format_seconds
from pagelab.lab.analysis.result_types import QueryShape, Replay, ReplayError, Result
from pagelab.lab.analysis.statistics import Total, ratios_of_totals
from pagelab.lab.load.record import LoadRecord, ReplayRecord

_SHAPES_SHOWN = 8
_NOTABLE_GAP_SECONDS = 60
_NOTABLE_SHARE_OF_ROWS, _NOTABLE_SHARE_OF_EMPTY_WRITES = 0.01, 0.05
_LACKS_ROLES = (
    "Some sessions ran as a superuser, because the log does not name their role or the data lacks it."
)
_UNCHECKED_KEYS = (
    "Foreign keys that refer to a generated key were not checked. The log has the keys that the original "
    "server gave out, and a replay gives out others."
)


def with_replay(
    result: Result, old: Sequence[LoadRecord], new: Sequence[LoadRecord], margin_percent: float
) -> Result:
    baseline, variant = ([record.replay for record in side if record.replay] for side in (old, new))
    if not baseline:
        return result
    errors = [_errors(side) for side in (baseline, variant)]
    first = baseline[0]
    replay = Replay(
        replayable=first.replayable,
        held_by_backup=first.held_by_backup,
        failed_in_log=first.failed_in_log,
        left_out=first.left_out,
        replayed_percent=100 * statistics.fmean(each.share_of_log for each in baseline),
        log_seconds=statistics.fmean(each.log_seconds for each in baseline),
        shapes=tuple(_shapes(baseline, variant, margin_percent)),
        errors=tuple(
            ReplayError(*key, errors[0][key], errors[1][key])
            for key, _ in (errors[0] | errors[1]).most_common()
        ),
    )
    return replace(result, replay=replay, warnings=(*result.warnings, *_warnings(result, baseline, variant)))


def _errors(rounds: Sequence[ReplayRecord]) -> Counter[tuple[str, str]]:
    return sum(
        (Counter({(name, text): count for name, text, count in each.errors}) for each in rounds), Counter()
    )


def _shapes(
    baseline: Sequence[ReplayRecord], variant: Sequence[ReplayRecord], margin_percent: float
) -> Iterator[QueryShape]:
    """Judge the shapes that ran in every round. Their intervals are corrected for the number shown."""

    def totals(rounds: Sequence[ReplayRecord], text: str) -> list[Total]:
        return [Total(seconds, calls) for calls, seconds in (each.shapes[text] for each in rounds)]

    common = [
        text
        for text in baseline[0].shapes
        if all(each.shapes.get(text, (0, 0))[0] for each in (*baseline, *variant))
    ]
    seconds = {text: sum(each.amount for each in totals(baseline, text)) for text in common}
    heaviest = sorted(common, key=lambda text: -seconds[text])[:_SHAPES_SHOWN]
    for text in heaviest:
        old, new = totals(baseline, text), totals(variant, text)
        found = ratios_of_totals(old, new).estimate(len(heaviest), margin_percent)
        before, after = (
            sum(each.amount for each in side) / sum(each.work for each in side) for side in (old, new)
        )
        share = 100 * seconds[text] / sum(each.seconds for each in baseline)
        yield QueryShape(text, share, before, after, found.change, found.low, found.high, found.verdict)


def _warnings(
    result: Result, baseline: Sequence[ReplayRecord], variant: Sequence[ReplayRecord]
) -> Iterator[str]:
    if any(each.lacks_roles for each in baseline):
        yield _LACKS_ROLES
    if any(each.has_unchecked_keys for each in baseline):
        yield _UNCHECKED_KEYS
    if (gap := baseline[0].gap_seconds) > _NOTABLE_GAP_SECONDS:
        yield (
            f"The log begins {format_seconds(gap)} after the data was taken, so the writes between "
            "are missing."
        )
    if (
        empty := statistics.fmean(each.share_of_empty_writes for each in baseline)
    ) > _NOTABLE_SHARE_OF_EMPTY_WRITES:
        yield (
            f"{empty:.0%} of the statements were UPDATEs or DELETEs that found no row. If they "
            "found one when "
            "they were logged, the data does not match the log."
        )
    old, new = (sum(each.rows for each in side) for side in (baseline, variant))
    if abs(new - old) > _NOTABLE_SHARE_OF_ROWS * old:
        yield (
            f'The statements returned or changed {old:,} rows on "{result.baseline}" and {new:,} on '
            f'"{result.variant}", so the sides did not do quite the same work.'
        )
