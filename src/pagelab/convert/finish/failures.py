"""Tells an error that the cluster's contents cause from one that the machine causes."""

from pagelab.convert.results import Finding, described, finding_on
from pagelab.errors import ServerFailed
from pagelab.server import StatementFailed
from pagelab.storage import Database, Relation

_OF_THE_MACHINE = ("53", "58000", "58030")  # These SQLSTATEs mean a lack of resources or an I/O failure.


def require_lasting(error: ServerFailed, task: str) -> None:
    """Raise FinishingFailed unless the error comes from the cluster's contents, and so is a blocker."""
    if not isinstance(error, StatementFailed) or error.sqlstate.startswith(_OF_THE_MACHINE):
        raise failure_to(task, error) from None


def failure_to(task: str, error: ServerFailed) -> "FinishingFailed":
    hint = "There is no new cluster, and the old one is as it was."
    return FinishingFailed(f"the new server could not {task}", detail=error.detail, hint=hint)


def blocker_in(database: Database, error: ServerFailed) -> Finding:
    """Return the blocker for an error that no single relation can be blamed for."""
    if isinstance(error, FinishingFailed):
        raise error
    require_lasting(error, f'finish database "{database.name}"')
    reason = f'the new server cannot work in database "{database.name}"'
    hint = "Mend the cause on the old server, or in the new build."
    return Finding("database", reason, error.detail, hint, database.name)


def blocker_for(error: StatementFailed, relation: Relation, kind: str, predicate: str, hint: str) -> Finding:
    require_lasting(error, f"finish {described(relation)}")
    if error.is_fatal:
        raise error
    return finding_on(relation, kind, predicate, error.detail, hint)


class FinishingFailed(ServerFailed):
    """The new server failed for a reason that has been put in words already."""
