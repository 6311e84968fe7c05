"""Profile a workload in passes. A pass is a round whose meter is perf, and it never enters a verdict."""

import os
import random
import time
from collections.abc import Iterator, Sequence

from pagelab.base.scratch import scratch_directory, work_place
from pagelab.lab.meters.profiling.meter import PerfMeter
from pagelab.lab.meters.profiling.perf import PerfUnavailable, choose_sampler
from pagelab.lab.meters.profiling.recorded import Recorded
from pagelab.lab.rounds.server_group import Job, ServerGroup
from pagelab.lab.rounds.turns import take_turns
from pagelab.lab.runs.facts import Survey
from pagelab.progress import Step, report_progress

LEAST_PASSES, WANTED_PASSES = 3, 8
PASS_SECONDS, PATIENCE_SECONDS = 0.3, 15  # Both limits apply to each side.


def record_profiles(servers: ServerGroup, job: Job, survey: Survey, positions: Sequence[int]) -> Recorded:
    """Profile the variants at these positions. This may raise PerfUnavailable or WorkloadFailed."""
    label, pass_seconds = f"Profiling {job.workload.label}", PASS_SECONDS * len(positions)
    busy_cores = min(job.workload.clients, len(os.sched_getaffinity(0)))
    sampler = choose_sampler(busy_cores * (2 * survey.turn_seconds + pass_seconds))
    rng, passes, discarded, sampled_seconds = random.Random(), 0, 0, [0.0] * len(positions)
    with scratch_directory(work_place()) as scratch:
        meter, started = PerfMeter(sampler, positions, scratch / "perf.data"), time.monotonic()
        while (share := _share_done(passes, sampled_seconds, spent := time.monotonic() - started)) < 1:
            report_progress(Step(label, share, 1, spent * (1 / share - 1) if share else None))
            servers.relink(rng)
            rotation = passes if survey.can_rotate else 0
            warm_up_turns, turns = (1, _turns_for(pass_seconds)) if survey.is_repeatable else (0, range(1))
            with servers.running(job, rng, writes=survey.writes, rotation=rotation) as sides:
                samples = take_turns([sides[at] for at in positions], [meter], rng, warm_up_turns, turns)
            if meter.collect_pass():
                passes += 1
                for side, taken in enumerate(samples):
                    sampled_seconds[side] += sum(sample.readings[meter.name] for sample in taken)
            elif (discarded := discarded + 1) > WANTED_PASSES:
                raise PerfUnavailable(
                    "There is no profile, because perf kept losing samples. Try again on a quieter machine."
                )
    report_progress(Step(f"{label}: disassembling the functions that changed"))
    return meter.finish(servers.variants, job.workload)


def _share_done(passes: int, sampled_seconds: list[float], spent_seconds: float) -> float:
    """If little of each pass is sampled, ask for more passes, until PATIENCE_SECONDS are spent."""
    wanted = min(passes, 2 * max(sampled_seconds) / PASS_SECONDS) / WANTED_PASSES
    return min(max(wanted, spent_seconds / PATIENCE_SECONDS / len(sampled_seconds)), passes / LEAST_PASSES)


def _turns_for(seconds: float) -> Iterator[int]:
    """Yield once, and then until `seconds` have passed since the first turn began."""
    deadline, turn = time.monotonic() + seconds, 0
    while turn == 0 or time.monotonic() < deadline:
        yield turn
        turn += 1
