"""Runs the check and the conversion, and judges whether a refusal, or the lack of one, is right."""

import psycopg

import pagelab
from differential.clusters import copy_template, running
from differential.damage import Evidence
from differential.model import Failure, Fault, Write
from differential.scenario import run_history

DAMAGE, POSSIBLE_LOSS = "damage", "possible-loss"
_INDEX_BLOCKERS = ("too-wide", "rebuild", "declared-widths")
_EXPECTED_KINDS = {Evidence.STRONG: (DAMAGE,), Evidence.WEAK: (POSSIBLE_LOSS,)}


def check_and_convert(old, new, **options):
    """Return the blockers, on which the check and the real run must agree. Without any, `new` exists."""
    try:
        foreseen = pagelab.check_conversion(old, new, **options).blockers
    except pagelab.PagelabError as error:
        foreseen = _blockers_of(error, Fault.WRONG_REFUSAL, "the check raised an error that has no blockers")
    try:
        pagelab.convert_cluster(old, new, **options)
        met = ()
    except pagelab.PagelabError as error:
        fault = Fault.CHECK_DISAGREES if foreseen else Fault.FAILED_AFTER_CHECK
        met = _blockers_of(error, fault, f"the check found {_listed(foreseen)}, and the run failed")
    if not _agree(_identities(foreseen), _identities(met)):
        fault = Fault.CHECK_DISAGREES if foreseen else Fault.FAILED_AFTER_CHECK
        raise Failure((fault, f"the check found {_listed(foreseen)}, and the run {_listed(met)}"))
    if met and new.exists():
        raise Failure((Fault.WRONG_REFUSAL, f"the run found {_listed(met)}, and yet left a new cluster"))
    return foreseen


def require_loss_named(loss, blockers, *, is_accepted=False):
    """Other relations may be blamed too, since they can suffer from the same loss.

    `is_accepted` says that the run was told to accept a possible loss. That must not let a proven one pass.
    """
    kinds = _EXPECTED_KINDS.get(loss.evidence, (DAMAGE, POSSIBLE_LOSS))
    if is_accepted and loss.evidence is Evidence.WEAK:
        kinds = ()
    if not blockers and kinds and loss.evidence in _EXPECTED_KINDS:
        raise Failure((Fault.HIDDEN_LOSS, f"{loss}, but the cluster was converted"))
    if blockers and not any(one.kind in kinds and one.relation in loss.names for one in blockers):
        raise Failure((Fault.WRONG_REFUSAL, f"{loss}, but the blockers are {_listed(blockers)}"))


def require_index_to_blame(scenario, blockers, size, directory):
    """Require that each blocker names an index that a server of the new size cannot hold or rebuild."""
    excused = {piece.unbuildable_index for piece in scenario.pieces} | unfit_indexes(
        scenario, size, directory
    )
    excused.discard(None)
    if unfounded := [
        one for one in blockers if one.kind not in _INDEX_BLOCKERS or one.relation not in excused
    ]:
        raise Failure((Fault.WRONG_REFUSAL, "\n".join(map(str, unfounded))))


def unfit_indexes(scenario, size, directory):
    """Return the wide indexes whose history or writes fail in a fresh cluster of this size."""
    wide = [piece for piece in scenario.pieces if piece.wide_index]
    if not wide:
        return set()
    with running(size.bindir, copy_template(size.template, directory)) as server:
        return {piece.wide_index for piece in wide if not _fits(server, piece)}


def _fits(server, piece):
    try:
        run_history(server, piece)
        with server.connect() as connection:
            for step in piece.steps:
                if isinstance(step, Write):
                    connection.execute(step.sql)
    except (psycopg.errors.ProgramLimitExceeded, psycopg.errors.InvalidParameterValue, psycopg.InternalError):
        return False
    return True


def _agree(foreseen, met):
    """A real run finds damage only as it writes. Any blocker can end it before it has met all the damage."""
    is_damaged = any(kind == DAMAGE for kind, _, _ in foreseen)
    return met == foreseen or (is_damaged and bool(met) and met <= foreseen)


def _blockers_of(error, fault, circumstances):
    if not getattr(error, "blockers", None):
        raise Failure((fault, f"{circumstances}: {error}")) from error
    return error.blockers


def _identities(blockers):
    return {(one.kind, one.database, one.relation) for one in blockers}


def _listed(blockers):
    return "; ".join(f"[{one.kind}, {one.relation}] {one.reason}" for one in blockers) or "no blocker"
