"""Go through a suite's statements in order, and give each difference its rule.

A statement that meets a page's limit leaves its table or index other than the test expects. Differences in
later statements that name such an object follow from it, until the object is dropped or made again.
"""

import difflib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from pagelab.geometry import DEFAULT_BLOCK_SIZE
from pagelab.regress.rules import Case, counts_pages, is_another_order, is_another_plan, meets_a_page_limit
from pagelab.regress.statement_output import Answer
from pagelab.regress.statements import Statement
from pagelab.regress.transcripts import ENDS_EARLY, Exchange

Rule = Literal["plan", "order", "limit", "after-limit", "pages", "accepted", "unexplained"]

_ABORTED = "current transaction is aborted"
_TRANSACTION_BOUNDS = ("begin", "start", "commit", "end", "rollback", "abort")


@dataclass(frozen=True)
class Difference:
    suite: str
    test: str
    line: int  # In the script; for an isolation test, of its permutation in the expected output.
    statement: str
    rule: Rule
    diff: tuple[str, ...]


class Sorter:
    """For the tests of one suite, which share a database."""

    def __init__(self, suite: str, block_size: int) -> None:
        self._suite, self._block_size = suite, block_size
        self._definitions: dict[str, Statement] = {}
        self._variables: dict[str, Statement] = {}
        self._disturbed: set[str] = set()
        self._misdefined: set[str] = set()  # Those that emptying does not mend.
        self._is_aborted_by_limit = False

    def sort(self, test: str, exchanges: Iterable[Exchange]) -> Iterator[Difference]:
        self._is_aborted_by_limit = False
        self._definitions = {name: each for name, each in self._definitions.items() if each.outlives_session}
        self._variables = {}
        for exchange in exchanges:
            statement = exchange.statement
            rule = None if exchange.expected == exchange.actual else self._rule(exchange)
            self._take_note(exchange, rule)
            if rule:
                yield Difference(self._suite, test, statement.line, statement.text, rule, _diff(exchange))

    def _rule(self, exchange: Exchange) -> Rule:
        statement = exchange.statement
        case = Case(
            statement,
            self._reached(statement),
            Answer(exchange.expected),
            Answer(exchange.actual),
            self._block_size,
        )
        if ENDS_EARLY in exchange.actual:
            return "unexplained"
        if is_another_plan(case):
            return "plan"
        if is_another_order(case):
            return "order"
        if self._block_size == DEFAULT_BLOCK_SIZE:  # The expected output is of this very size.
            return "unexplained"
        if meets_a_page_limit(case):
            return "limit"
        if self._follows_from_a_limit(case):
            return "after-limit"
        return "pages" if counts_pages(case) else "unexplained"

    def _follows_from_a_limit(self, case: Case) -> bool:
        if any(error.startswith(_ABORTED) for error in case.actual.errors):
            return self._is_aborted_by_limit
        changed = (set(case.expected.lines) ^ set(case.actual.lines)) - {"Indexes:"}
        if changed and all(self._disturbed.intersection(re.findall(r'"(\w+)"', line)) for line in changed):
            return True  # Such as an index in its table's description.
        return any(each.names & self._disturbed for each in (case.statement, *case.reached))

    def _reached(self, statement: Statement) -> list[Statement]:
        named = (self._definitions[name] for name in sorted(statement.names & self._definitions.keys()))
        sources = (self._variables[name] for name in statement.reads_variables if name in self._variables)
        return [*filter(statement.runs, named), *sources]

    def _take_note(self, exchange: Exchange, rule: Rule | None) -> None:
        statement = exchange.statement
        fails, should_fail = (bool(Answer(lines).errors) for lines in (exchange.actual, exchange.expected))
        verb = statement.plain.partition(" ")[0]
        if verb in _TRANSACTION_BOUNDS:
            self._is_aborted_by_limit = False
        if rule in ("limit", "after-limit") and fails != should_fail and not statement.drops:
            self._disturbed |= statement.writes
            self._misdefined |= statement.writes if verb in ("alter", "create") else set()
            self._is_aborted_by_limit |= fails
        elif not fails:
            gone = statement.drops | {statement.creates}
            self._misdefined -= gone
            self._disturbed -= gone | (statement.names - self._misdefined if verb == "truncate" else set())
            for name in gone:
                self._definitions.pop(name, None)
            if statement.names & self._disturbed and not statement.plain.startswith("create index"):
                self._disturbed |= statement.writes
        self._variables |= dict.fromkeys(statement.sets_variables, statement)
        if statement.defines and not fails:
            self._definitions[statement.defines] = statement


def _diff(exchange: Exchange) -> tuple[str, ...]:
    lines = difflib.unified_diff(exchange.expected, exchange.actual, lineterm="")
    return tuple("..." if line.startswith("@@") else line for line in lines)[3:]
