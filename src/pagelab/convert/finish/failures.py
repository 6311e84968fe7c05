"""Tells an error that the cluster's contents cause from one that the machine causes."""

from pagelab.convert.results import Finding, described, finding_on
from pagelab.errors import ServerFailed
from pagelab.server import StatementFailed
from pagelab.storage import Relation

_OF_THE_MACHINE = ("53", "58000", "58030")  # These SQLSTATEs mean a lack of resources or an I/O failure.


def require_lasting(error: ServerFailed, task: str) -> None:
    """Raise FinishingFailed unless the error comes from the cluster's contents, and so is a blocker."""
    if not isinstance(error, StatementFailed) or error.sqlstate.startswith(_OF_THE_MACHINE):
        hint = "There is no new cluster, and the old one is as it was."
        raise FinishingFailed(f"the new server could not {task}", detail=error.detail, hint=hint) from None


def blocker_for(error: StatementFailed, relation: Relation, kind: str, predicate: str, hint: str) -> Finding:
    require_lasting(error, f"finish {described(relation)}")
    if error.is_fatal:
        raise error
    return finding_on(relation, kind, predicate, error.detail, hint)


class FinishingFailed(ServerFailed):
    """The new server failed for a reason that has been put in words already."""
