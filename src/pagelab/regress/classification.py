"""Go through a suite's statements in order, and find the rule that explains each difference.

A statement that hits a limit of the block size leaves its table or index in a state that the test does not
expect. That explains differences in later statements that name the object, until it is dropped or recreated.
"""

import difflib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from pagelab.geometry import DEFAULT_BLOCK_SIZE
from pagelab.regress.rules import Mismatch, counts_pages, hits_a_page_limit, is_another_order, is_another_plan
from pagelab.regress.statement_output import StatementOutput
from pagelab.regress.statements import ScriptStatement
from pagelab.regress.transcripts import ENDS_EARLY, OutputPair

Rule = Literal["plan", "order", "limit", "after-limit", "pages", "accepted", "unexplained"]

_ABORTED = "current transaction is aborted"
_TRANSACTION_BOUNDS = ("begin", "start", "commit", "end", "rollback", "abort")


@dataclass(frozen=True)
class Difference:
    suite: str
    test: str
    line: int  # The line in the script; for an isolation test, its permutation's line in the expected output.
    statement: str
    rule: Rule
    diff: tuple[str, ...]


class Classifier:
    """Classifies the tests of one suite in order. They share a database, so it tracks objects across them."""

    def __init__(self, suite: str, block_size: int) -> None:
        self._suite, self._block_size = suite, block_size
        self._definitions: dict[str, ScriptStatement] = {}
        self._variables: dict[str, ScriptStatement] = {}
        self._affected: set[str] = set()
        self._wrongly_defined: set[str] = set()  # The affected objects that TRUNCATE does not repair.
        self._is_aborted_by_limit = False

    def classify(self, test: str, output_pairs: Iterable[OutputPair]) -> Iterator[Difference]:
        self._is_aborted_by_limit = False
        self._definitions = {name: each for name, each in self._definitions.items() if each.outlives_session}
        self._variables = {}
        for pair in output_pairs:
            statement = pair.statement
            rule = None if pair.expected == pair.actual else self._rule(pair)
            self._track_objects(pair, rule)
            if rule:
                yield Difference(self._suite, test, statement.line, statement.text, rule, _diff(pair))

    def _rule(self, pair: OutputPair) -> Rule:
        statement = pair.statement
        expected, actual = StatementOutput(pair.expected), StatementOutput(pair.actual)
        mismatch = Mismatch(statement, self._definitions_used(statement), expected, actual, self._block_size)
        if ENDS_EARLY in pair.actual:
            return "unexplained"
        if is_another_plan(mismatch):
            return "plan"
        if is_another_order(mismatch):
            return "order"
        if self._block_size == DEFAULT_BLOCK_SIZE:  # The expected files were made at this size.
            return "unexplained"
        if hits_a_page_limit(mismatch):
            return "limit"
        if self._follows_from_a_limit(mismatch):
            return "after-limit"
        return "pages" if counts_pages(mismatch) else "unexplained"

    def _follows_from_a_limit(self, mismatch: Mismatch) -> bool:
        if any(error.startswith(_ABORTED) for error in mismatch.actual.errors):
            return self._is_aborted_by_limit
        changed = (set(mismatch.expected.lines) ^ set(mismatch.actual.lines)) - {"Indexes:"}
        if changed and all(self._affected.intersection(re.findall(r'"(\w+)"', line)) for line in changed):
            return True  # For example, an index is listed in its table's description.
        return any(each.names & self._affected for each in (mismatch.statement, *mismatch.definitions))

    def _definitions_used(self, statement: ScriptStatement) -> list[ScriptStatement]:
        named = (self._definitions[name] for name in sorted(statement.names & self._definitions.keys()))
        sources = (self._variables[name] for name in statement.reads_variables if name in self._variables)
        return [*filter(statement.runs, named), *sources]

    def _track_objects(self, pair: OutputPair, rule: Rule | None) -> None:
        statement = pair.statement
        fails, should_fail = (bool(StatementOutput(lines).errors) for lines in (pair.actual, pair.expected))
        verb = statement.plain.partition(" ")[0]
        if verb in _TRANSACTION_BOUNDS:
            self._is_aborted_by_limit = False
        if rule in ("limit", "after-limit") and fails != should_fail and not statement.drops:
            self._affected |= statement.writes
            self._wrongly_defined |= statement.writes if verb in ("alter", "create") else set()
            self._is_aborted_by_limit |= fails
        elif not fails:
            gone = statement.drops | {statement.creates}
            self._wrongly_defined -= gone
            emptied = statement.names - self._wrongly_defined if verb == "truncate" else set()
            self._affected -= gone | emptied
            for name in gone:
                self._definitions.pop(name, None)
            if statement.names & self._affected and not statement.plain.startswith("create index"):
                self._affected |= statement.writes
        self._variables |= dict.fromkeys(statement.sets_variables, statement)
        if statement.defines and not fails:
            self._definitions[statement.defines] = statement


def _diff(pair: OutputPair) -> tuple[str, ...]:
    lines = difflib.unified_diff(pair.expected, pair.actual, lineterm="")
    return tuple("..." if line.startswith("@@") else line for line in lines)[3:]
