"""Format `pagelab builds check`: unexplained diffs and crashes, then a count for each rule."""

from collections import Counter
from collections.abc import Iterator

from pagelab.base.units import exact_size
from pagelab.regress import Check, Difference, Rule
from pagelab.report.tables.table import Styled, Table

_MEANINGS: dict[Rule, str] = {
    "plan": "a different query plan",
    "order": "the same rows, in an order that the query does not fix",
    "limit": "a limit that depends on the block size",
    "after-limit": "a later statement affected by such a limit",
    "pages": "a count of pages, or where rows lie on them",
    "accepted": "accepted in your baseline file",
    "unexplained": "no rule explains it",
}
_MOST_SHOWN = 40
_MOST_LINES = 60
_TAB_COLUMNS = 4


def check_details(check: Check, *, explained: bool = False) -> Iterator[str]:
    shown = [each for each in check.differences if explained or each.rule == "unexplained"]
    yield from map(_detail, shown if explained else shown[:_MOST_SHOWN])
    if not explained and len(shown) > _MOST_SHOWN:
        yield f"{len(shown) - _MOST_SHOWN} more are unexplained; --explained and --json show all."
    for suite in check.suites:
        yield from (f"crash in {suite.name}: {crash}".expandtabs(_TAB_COLUMNS) for crash in suite.crashes)


def _detail(difference: Difference) -> str:
    heading = f"{difference.rule}: {difference.suite}/{difference.test}, line {difference.line}"
    lines = [heading, *_shortened(difference.statement.split("\n")), *_shortened(list(difference.diff))]
    return "\n".join(f"  {line}" if at else line for at, line in enumerate(lines)).expandtabs(_TAB_COLUMNS)


def _shortened(lines: list[str]) -> list[str]:
    rest = len(lines) - _MOST_LINES
    return [*lines[:_MOST_LINES], f"({rest} more lines)"] if rest > 1 else lines


def check_table(check: Check) -> Table:
    counts = Counter(each.rule for each in check.differences)
    tests = Counter(rule for rule, *_ in {(each.rule, each.suite, each.test) for each in check.differences})
    styles = {"unexplained": "bold red"} if counts["unexplained"] else {}
    rows: list[list[str | Styled]] = [
        [Styled(rule, styles.get(rule, "")), str(counts[rule]), str(tests[rule]), meaning]
        for rule, meaning in _MEANINGS.items()
        if counts[rule] or rule == "unexplained"
    ]
    ran = sum(suite.tests for suite in check.suites)
    differing = sum(suite.differing_tests for suite in check.suites)
    size = exact_size(check.block_size)
    title = f"PostgreSQL {check.version} with {size} blocks: {differing} of {ran} tests differ."
    where = f"The output and the server's log are in {check.directory}"
    notes = [where, _conclusion(check, counts["unexplained"])]
    return Table(["rule", "statements", "tests", "meaning"], rows, ["statements", "tests"], title, notes)


def _conclusion(check: Check, unexplained: int) -> str:
    if any(suite.crashes for suite in check.suites):
        return "Not sound: the server crashed or hung. A baseline file cannot accept that."
    if unexplained:
        return "Not shown to be sound. If the diffs above are harmless, rerun with --baseline FILE --accept."
    return "Sound: no crash, and nothing is unexplained."
