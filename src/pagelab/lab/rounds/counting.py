"""Count a workload's instructions in one round, on servers that are started for that alone.

Nothing is timed on these servers. A count does not depend on what else the machine does, so the sides need
not take turns, and all work at once.
"""

import os
import random
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace

from pagelab.lab.load.side import Side
from pagelab.lab.meters.instructions.choice import new_counter
from pagelab.lab.meters.instructions.counter import Counted, InstructionCounter
from pagelab.lab.meters.instructions.operations import SEED_BITS, count_operation
from pagelab.lab.meters.instructions.suspects import recorded_counts
from pagelab.lab.meters.profiling.recorded import Recorded
from pagelab.lab.meters.profiling.samples import children_of
from pagelab.lab.rounds.server_group import Job, ServerGroup, WorkloadFailed, failures_of
from pagelab.lab.runs.facts import Survey
from pagelab.lab.runs.samples import INSTRUCTIONS, Round, Sample
from pagelab.lab.study.variants import Variant
from pagelab.pgdata.majors import major_version
from pagelab.progress import Step, report_progress

_MOST_OPERATIONS = 8  # So many warm-ups also bring a prepared statement to its lasting plan.
_PROFILE_PASSES = 2
_UNKNOWN_INSTRUCTION = "unhandled instruction"


def count_round(servers: ServerGroup, job: Job, survey: Survey, number: int, rng: random.Random) -> Round:
    return [
        [Sample({INSTRUCTIONS: each.total}, each.work) for each in side]
        for side in _count_sides(servers, job, survey, number, rng, by_function=False)
    ]


def count_functions(servers: ServerGroup, job: Job, survey: Survey, positions: Sequence[int]) -> Recorded:
    """Count the instructions of each function, in passes that never enter a verdict."""
    passes, rng = [], random.Random()
    for number in range(_PROFILE_PASSES):
        report_progress(Step(f"Profiling {job.workload.label}", number, _PROFILE_PASSES))
        passes.append(_count_sides(servers, job, survey, number, rng, by_function=True))
    return recorded_counts({position: servers.variants[position].label for position in positions}, passes)


def _count_sides(
    servers: ServerGroup, job: Job, survey: Survey, number: int, rng: random.Random, *, by_function: bool
) -> list[list[Counted]]:
    """Return each variant's counted operations, which had the same seeds on all sides."""
    with _counting_servers(servers, job, survey, number, rng, by_function) as counters:
        turns = [_take_turn(counters, rng)]
        if job.workload.kind == "sql" and survey.is_repeatable:
            # That was the warm-up. A small operation gets more of it, and is counted more often.
            affordable = min(counter.affordable_instructions for counter in counters.values())
            wanted = min(max(affordable // max(each.total for each in turns[0]), 1), _MOST_OPERATIONS)
            turns = [_take_turn(counters, rng) for _ in range(2 * wanted - 1)][-wanted:]
    return [list(side) for side in zip(*turns, strict=True)]


@contextmanager
def _counting_servers(
    servers: ServerGroup, job: Job, survey: Survey, number: int, rng: random.Random, by_function: bool
) -> Iterator[dict[Side, InstructionCounter]]:
    cores, counters = os.sched_getaffinity(0), {}
    settings = [
        _steady_counts(each) | given for each, given in zip(servers.variants, job.settings, strict=True)
    ]
    rotation = number if survey.can_rotate else 0
    with ExitStack() as stack:

        def add_counter(side: Side) -> None:
            counter = new_counter(job.workload, side.server, by_function=by_function)
            counters[side], side.server.cores = stack.enter_context(closing(counter)), cores

        job = replace(job, settings=settings)
        try:
            with servers.running(job, rng, writes=True, rotation=rotation, before_start=add_counter) as sides:
                os.sched_setaffinity(0, cores)
                for pid in children_of([side.server.pid for side in sides if not side.client.starts_server]):
                    with suppress(OSError):  # The backends were pinned to one core, as for timing.
                        os.sched_setaffinity(pid, cores)
                yield {side: counters[side] for side in sides}  # They were started in another order.
        except WorkloadFailed as failure:
            if any(_UNKNOWN_INSTRUCTION in side.server.log() for side in counters):
                cause = (
                    "the server ran an instruction that valgrind does not know, such as one of AVX-512. "
                    "Build it and its extensions without -march=native"
                )
                raise WorkloadFailed(failure.variant, cause, failure.log) from None
            raise


def _steady_counts(variant: Variant) -> dict[str, str]:
    """Return settings that keep work in the backend, which would otherwise go to whoever is first."""
    has_io_workers = major_version(variant.install.major).has_io_workers
    return {"wal_writer_delay": "10s"} | ({"io_method": "sync"} if has_io_workers else {})


def _take_turn(counters: dict[Side, InstructionCounter], rng: random.Random) -> list[Counted]:
    seed = rng.getrandbits(SEED_BITS)

    def count(side: Side) -> Counted:
        with failures_of(side):
            counted = count_operation(side.client, counters[side], seed)
        if counted.total <= 0:
            raise WorkloadFailed(
                side.placement.label,
                "no instructions were counted. The server must have its symbols, and a pgbench script must "
                "not do most of its work in its first transactions",
            )
        return counted

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        futures = [pool.submit(count, side) for side in counters]
        try:
            for future in as_completed(futures):
                future.result()
        except BaseException:
            # The other threads must leave their connections before those are closed.
            pool.shutdown(wait=False, cancel_futures=True)
            for side in counters:
                side.server.begin_stop(immediate=True)
            raise
    return [future.result() for future in futures]
