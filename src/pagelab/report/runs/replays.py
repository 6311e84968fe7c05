"""What a replayed statement log shows: its heaviest query shapes, its errors, and what was left out."""

from collections.abc import Iterator

from pagelab.base.units import format_seconds
from pagelab.lab import Replay, Run
from pagelab.report.runs.wording import STYLES, interval_text, once_for_all_measures, signed
from pagelab.report.tables.table import Styled, Table

_LONGEST_SHOWN, _END_SHOWN = 200, 130
_ERRORS_SHOWN = 10


def replay_tables(run: Run, names: dict[str, str]) -> list[Table]:
    by_log: dict[str, list[tuple[str, Replay]]] = {}
    for result in once_for_all_measures(run.results):
        if result.replay:
            by_log.setdefault(result.full_label, []).append((names[result.variant], result.replay))
    tables = (
        each for label, found in by_log.items() for each in (_shapes(label, found), _errors(label, found))
    )
    return [table for table in tables if table.rows or table.footnotes]


def _shapes(label: str, replays: list[tuple[str, Replay]]) -> Table:
    texts = list(dict.fromkeys(shape.text for _, replay in replays for shape in replay.shapes))
    found = sorted(
        ((texts.index(shape.text) + 1, name, shape) for name, replay in replays for shape in replay.shapes),
        key=lambda each: each[0],
    )
    rows: list[list[str | Styled]] = [
        [
            f"[{number}]",
            f"{shape.share_percent:.0f}%",
            name,
            format_seconds(shape.baseline_seconds),
            format_seconds(shape.variant_seconds),
            f"{signed(shape.change_percent)}%",
            interval_text(shape.low_percent, shape.high_percent),
            Styled(shape.verdict, STYLES[shape.verdict]),
        ]
        for number, name, shape in found
    ]
    columns = ["query", "share", "variant", "before", "after", "change", "interval", "verdict"]
    notes = [
        *(f"[{number}] {_shortened(text)}" for number, text in enumerate(texts, 1)),
        " ".join(_account(replays[0][1])),
    ]
    return Table(
        columns, rows, ["share", *columns[3:-1]], f"The heaviest statements of {label}, for one call", notes
    )


def _account(replay: Replay) -> Iterator[str]:
    whole = f"the log's {replay.replayable:,} statements"
    if replay.replayed_percent < 99.5:
        yield (
            f"Each round replayed the first {replay.replayed_percent:.2g}% of {whole}, which had taken "
            f"{format_seconds(replay.log_seconds)}. A larger --budget replays more."
        )
    else:
        yield f"Each round replayed all of {whole}."
    if replay.held_by_backup:
        yield f"{replay.held_by_backup:,} earlier ones are in the data already."
    if replay.failed_in_log:
        yield f"{replay.failed_in_log:,} that had failed are not replayed."
    yield from (f"{count:,} are left out: {reason}." for reason, count in replay.left_out.items())


def _errors(label: str, replays: list[tuple[str, Replay]]) -> Table:
    rows = [
        [name, f"{error.on_baseline:,}", f"{error.on_variant:,}", error.condition, _shortened(error.text)]
        for name, replay in replays
        for error in replay.errors[:_ERRORS_SHOWN]
    ]
    columns = ["variant", "before", "after", "error", "statement"]
    return Table(columns, rows, columns[1:3], f"Statements of {label} that failed, in all rounds")


def _shortened(text: str) -> str:
    """Keep the end of a long statement, since a list of columns says less than its tables and conditions."""
    if len(text) <= _LONGEST_SHOWN:
        return text
    return f"{text[: _LONGEST_SHOWN - _END_SHOWN]} ... {text[-_END_SHOWN:]}"
