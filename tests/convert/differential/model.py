"""The parts that a scenario is made of, and the ways in which a seed can end."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum


class Outcome(StrEnum):
    """The ways to pass."""

    EQUAL = "equal"
    EQUAL_AFTER_LOSS = "equal after a loss"
    REFUSED_LOSS = "refused a loss"
    REFUSED_INDEX = "refused an index"


class Fault(StrEnum):
    """The ways to fail. The last one blames this test, and the others blame the conversion."""

    WRONG_ANSWER = "wrong answer"
    WRONG_SETTING = "wrong setting"
    LOST_ENFORCEMENT = "lost enforcement"
    REFUSED_WRITE = "refused write"
    HIDDEN_LOSS = "hidden loss"
    WRONG_REFUSAL = "wrong refusal"
    FAILED_AFTER_CHECK = "failed after check"
    CHECK_DISAGREES = "check disagrees"
    CRASH = "crash"
    UNSOUND_ORACLE = "unsound oracle"


class Failure(Exception):
    """Ends a seed with one or more pairs of a fault and its description."""

    def __init__(self, *faults):
        super().__init__("\n".join(f"{fault}: {description}" for fault, description in faults))
        self.faults = faults


@dataclass(frozen=True)
class Question:
    """A query. With `index`, it is asked through that index and again through a sequential scan."""

    sql: str
    index: str | None = None
    fault: Fault = Fault.WRONG_ANSWER
    expected: list | None = None  # The rows that the old server must give, where the scenario knows them.


@dataclass(frozen=True)
class Write:
    """`is_refused` says whether a constraint must stop it on the old server."""

    sql: str
    is_refused: bool = False


@dataclass
class Piece:
    """A part of a scenario that depends on no other, such as a table with its indexes.

    An entry of `history` is a statement, or a function that takes the running server. `steps` are the
    questions and writes that follow the conversion.
    """

    name: str
    history: list[str | Callable] = field(default_factory=list)
    steps: list[Question | Write] = field(default_factory=list)
    traits: set[str] = field(default_factory=set)
    wide_index: str | None = None  # It may be refused if a fresh cluster of the new size cannot hold it.
    unbuildable_index: str | None = None  # It may be refused, because REINDEX cannot reproduce it.
    after_crash: Callable | None = None  # It takes the bindir and the crashed cluster's directory.


def contents(table):
    """Return a question whose answer changes with any value in the table."""
    return Question(f"select count(*), md5(string_agg(md5(r::text), '' order by id)) from {table} r")
