"""One seed, from the template cluster to the verdict."""

import tempfile
import traceback
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import psycopg

import pagelab
from differential.aftermath import CHECKED_WAL, ask_indexes, ask_standby, vacuum_and_crash
from differential.clusters import NotStarted, make_template, private_address, running
from differential.damage import Evidence, Loss
from differential.examination import examine, require_equal, require_sound, summarize
from differential.model import Failure, Fault, Outcome
from differential.refusals import (
    POSSIBLE_LOSS,
    check_and_convert,
    require_index_to_blame,
    require_loss_named,
    unfit_indexes,
)
from differential.scenario import for_replay, live_through, make_scenario
from pagelab.base.scratch import scratch_directory
from pagelab.base.units import parse_block_size
from support.histories import copy_cluster

# These take the place of the conversion, to show that the test raises no false alarm. "copy" compares the old
# cluster with a plain copy. "replay" compares it with a cluster of the new size that had the same past.
STAND_INS = ("copy", "replay")


class Size(NamedTuple):
    name: str
    block_size: int
    bindir: Path
    template: Path


class Verdict(NamedTuple):
    outcome: Outcome | None  # None if the seed failed.
    note: str = ""
    faults: tuple = ()  # Pairs of a fault and its description.


def prepare_size(name, parent):
    bindir = Path(pagelab.ensure_build(name).bindir)
    return Size(name, parse_block_size(name), bindir, make_template(bindir, parent / name))


def run_seed(seed, old_size, new_size, stand_in=None):
    scenario = make_scenario(seed, old_size.block_size)
    with scratch_directory(Path(tempfile.gettempdir())) as scratch:
        try:
            if stand_in:
                return _try_stand_in(scenario, old_size, new_size, scratch, stand_in)
            return _try_conversion(scenario, old_size, new_size, scratch)
        except Failure as failure:
            return Verdict(None, faults=failure.faults)
        except Exception:
            return Verdict(None, faults=((Fault.CRASH, traceback.format_exc()),))


def _try_conversion(scenario, old_size, new_size, scratch):
    old, new, witness = scratch / "old", scratch / "new", scratch / "witness"
    harm = live_through(scenario, old_size, old)
    loss = harm if isinstance(harm, Loss) else None
    # A damaged index loses no rows, so the answers must be those from before. Otherwise the oracle is the
    # old cluster as the conversion finds it.
    if loss and loss.evidence is Evidence.REDUNDANT:
        copy_cluster(old, witness)
    if harm:
        harm.inflict(old, old_size.block_size)
    options = {"block_size": new_size.name, "verify": scenario.verifies, "jobs": 1 + scenario.seed % 2}
    blockers = check_and_convert(old, new, **options)
    if loss:
        require_loss_named(loss, blockers)
        if any(one.kind == POSSIBLE_LOSS for one in blockers):
            blockers = check_and_convert(old, new, accept=[POSSIBLE_LOSS], **options)
            require_loss_named(loss, blockers, is_accepted=True)
        if blockers:
            return Verdict(Outcome.REFUSED_LOSS, str(loss))
    elif blockers:
        require_index_to_blame(scenario, blockers, new_size, scratch / "fresh")
        return Verdict(Outcome.REFUSED_INDEX, blockers[0].reason)
    if not witness.exists():
        copy_cluster(old, witness)
    # The new server gets none of the old command line: its configuration must hold those settings now.
    summary = _compare(scenario, old_size, witness, new_size, new, new_options=[])
    return Verdict(
        Outcome.EQUAL_AFTER_LOSS if loss else Outcome.EQUAL, f"{summary}; {harm}" if harm else summary
    )


def _try_stand_in(scenario, old_size, new_size, scratch, stand_in):
    """No pages are lost here, because neither stand-in could refuse that."""
    old, new = scratch / "old", scratch / "new"
    # The rows of an interrupted split follow from the block size, so a replay would have others.
    scenario = replace(scenario, pieces=[piece for piece in scenario.pieces if not piece.after_crash])
    harm = live_through(scenario, old_size, old)
    if stand_in == "copy":
        new_size = old_size
        copy_cluster(old, new)
    elif unfit := unfit_indexes(scenario, new_size, scratch / "fresh"):
        return Verdict(Outcome.REFUSED_INDEX, f"a fresh cluster cannot hold {', '.join(unfit)}")
    else:
        live_through(for_replay(scenario, new_size.block_size), new_size, new)
    if harm and not isinstance(harm, Loss):
        harm.inflict(old, old_size.block_size)
    options = scenario.settings.command_line(new)
    return Verdict(Outcome.EQUAL, _compare(scenario, old_size, old, new_size, new, options))


def _compare(scenario, old_size, witness, new_size, new, new_options):
    options, pieces = [*scenario.settings.command_line(witness), *private_address(witness)], scenario.pieces
    with running(old_size.bindir, witness, options) as server:
        wanted = examine(server, pieces)
        if scenario.has_standby:
            vacuum_and_crash(server)
    require_sound(wanted)
    wanted_later = None
    if scenario.has_standby:
        with running(old_size.bindir, witness, options) as server:
            wanted_later = ask_indexes(server, pieces)
    try:
        _require_answers(
            new_size.bindir, new, [*new_options, *private_address(new)], pieces, wanted, wanted_later
        )
    except (NotStarted, psycopg.OperationalError) as error:
        raise Failure((Fault.FAILED_AFTER_CHECK, f"the new server does not work: {error}")) from error
    return summarize(wanted)


def _require_answers(bindir, new, options, pieces, wanted, wanted_after_crash):
    if wanted_after_crash is None:
        with running(bindir, new, options) as server:
            require_equal(wanted, examine(server, pieces))
        return
    standby, options = copy_cluster(new, new.with_name("standby")), [*options, *CHECKED_WAL]
    with running(bindir, new, options) as server:
        require_equal(wanted, examine(server, pieces))
        end = vacuum_and_crash(server)
    require_equal(wanted_after_crash, ask_standby(bindir, standby, new, end, options, pieces))
    with running(bindir, new, options) as server:
        require_equal(wanted_after_crash, ask_indexes(server, pieces))
