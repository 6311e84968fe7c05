"""A few seeds of the differential test. `scripts/differential` runs as many as you like."""

import pytest
from differential import trial
from differential.clusters import SUPERUSER, private_address, running
from differential.model import Fault, Outcome
from differential.scenario import make_scenario

import pagelab

# Each seed is here for the trait beside it. If a change to the generators takes that away, choose another.
SEEDS = [
    ("8k", "4k", 14, "TimeZone", Outcome.EQUAL),
    ("8k", "4k", 6, "ready unique", Outcome.EQUAL),
    ("8k", "4k", 5, "loss", Outcome.REFUSED_LOSS),
    ("8k", "4k", 27, "half detached", Outcome.EQUAL),
    ("8k", "4k", 39, "toast_tuple_target", Outcome.EQUAL),
    ("8k", "4k", 16, "wide declared type", Outcome.REFUSED_INDEX),
    ("4k", "8k", 0, "oddity", Outcome.EQUAL),
    ("4k", "8k", 11, "command line", Outcome.EQUAL),
    ("4k", "8k", 23, "unique over duplicates", Outcome.EQUAL),
    ("4k", "8k", 8, "loss", Outcome.REFUSED_LOSS),
    ("8k", "4k", 90, "hash split", Outcome.EQUAL),
    ("4k", "8k", 90, "standby", Outcome.EQUAL),
]


@pytest.fixture(scope="module")
def sizes(module_scratch):
    return {name: trial.prepare_size(name, module_scratch) for name in ("4k", "8k")}


def explanation(verdict):
    return "\n".join(f"{fault}: {description}" for fault, description in verdict.faults) or verdict.note


@pytest.mark.parametrize(("old", "new", "seed", "trait", "outcome"), SEEDS)
def test_new_server_answers_and_refuses_as_the_old_one(sizes, old, new, seed, trait, outcome):
    assert trait in make_scenario(seed, sizes[old].block_size).traits
    verdict = trial.run_seed(seed, sizes[old], sizes[new])
    assert verdict.outcome == outcome, explanation(verdict)


@pytest.mark.parametrize("stand_in", trial.STAND_INS)
def test_oracle_finds_no_fault_without_a_conversion(sizes, stand_in):
    verdict = trial.run_seed(3, sizes["8k"], sizes["4k"], stand_in)
    assert verdict.outcome == Outcome.EQUAL, explanation(verdict)


def test_oracle_notices_faults_that_are_planted_in_the_new_cluster(sizes, monkeypatch):
    convert = pagelab.convert_cluster

    def convert_badly(old, new, **options):
        convert(old, new, **options)
        with (
            running(sizes["4k"].bindir, new, private_address(new)) as server,
            server.connect(SUPERUSER) as connection,
        ):
            connection.execute("set timezone = 'UTC'")
            connection.execute("reindex index t1_index0")
            connection.execute("update pg_index set indisready = false where not indisvalid")

    monkeypatch.setattr(pagelab, "convert_cluster", convert_badly)
    # In this seed t1_index0 reads the time zone, and t2 has an index that is invalid but ready.
    verdict = trial.run_seed(14, sizes["8k"], sizes["4k"])
    assert {fault for fault, _ in verdict.faults} == {Fault.WRONG_ANSWER, Fault.LOST_ENFORCEMENT}
