"""Profile a workload. A pass is a round with perf attached: fresh servers, a fresh layout, turns at random.

Its times are thrown away, so sampling cannot touch a verdict.
"""

import itertools
import os
import random
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pagelab.base.scratch import scratch_directory, work_place
from pagelab.lab.load.side import Side, Timed
from pagelab.lab.meters.profiling.listings import Binary, Hits, has_binutils
from pagelab.lab.meters.profiling.perf import PerfUnavailable, Sampler, choose_sampler, read_recording
from pagelab.lab.meters.profiling.profile import most_changed
from pagelab.lab.meters.profiling.recorded import KERNEL, PARTIAL_STACK, Listing, Recorded, RecordedSide
from pagelab.lab.meters.profiling.samples import Attribution, Frame, Tally, family_of
from pagelab.lab.meters.profiling.sources import Sources
from pagelab.lab.rounds.servers import Bench, Job, blamed_on
from pagelab.lab.rounds.survey import Survey
from pagelab.lab.study.variants import Variant
from pagelab.progress import Step, report_progress

LEAST_PASSES, WANTED_PASSES = 3, 8
PASS_SECONDS = 0.3  # For each side, as is the next.
PATIENCE_SECONDS = 15

_MOST_LOST_SHARE = 0.02
_NOTABLE_SHARE = 0.1  # Of samples that are nameless or not unwound.
_FEW_SAMPLES = 200


@dataclass
class _Passes:
    """What one side has yielded so far."""

    operations: list[int] = field(default_factory=list)
    tallies: list[Tally] = field(default_factory=list)
    seconds_on_the_clock: float = 0

    @property
    def instructions(self) -> Counter[Frame]:
        return sum((tally.instructions for tally in self.tallies), Counter())


def record_profiles(bench: Bench, job: Job, survey: Survey, positions: Sequence[int]) -> Recorded:
    """Of the variants at these positions. Raises PerfUnavailable, or WorkloadFailed."""
    label = f"Profiling {job.workload.label}"
    busy_cores = min(job.workload.clients, len(os.sched_getaffinity(0)))
    sampler = choose_sampler(busy_cores * (2 * survey.turn_seconds + PASS_SECONDS * len(positions)))
    profiler = _Profiler(bench, job, survey, positions, sampler)
    with scratch_directory(work_place()) as scratch:
        started = time.monotonic()
        while (share := profiler.share_done(time.monotonic() - started)) < 1:
            left = (time.monotonic() - started) * (1 / share - 1) if share else None
            report_progress(Step(label, share, 1, left))
            profiler.run_pass(scratch / "perf.data")
    report_progress(Step(f"{label}: reading the suspects' code"))
    return profiler.finish()


class _Profiler:
    def __init__(
        self, bench: Bench, job: Job, survey: Survey, positions: Sequence[int], sampler: Sampler
    ) -> None:
        self._bench, self._job, self._survey, self._sampler = bench, job, survey, sampler
        self._sides = {position: _Passes() for position in positions}
        self._rng = random.Random()
        self._passes = self._discarded = 0

    def share_done(self, seconds: float) -> float:
        """Where little of a pass is on the clock, more passes make up for it, while patience lasts."""
        sampled = max(side.seconds_on_the_clock for side in self._sides.values())
        wanted = min(self._passes / WANTED_PASSES, 2 * sampled / PASS_SECONDS / WANTED_PASSES)
        return min(max(wanted, seconds / PATIENCE_SECONDS / len(self._sides)), self._passes / LEAST_PASSES)

    def run_pass(self, recording: Path) -> None:
        self._bench.relink(self._rng)
        rotation = self._passes if self._survey.can_rotate else 0
        with self._bench.sides(self._job, self._rng, writes=self._survey.writes, rotation=rotation) as every:
            sides = {position: every[position] for position in self._sides}
            # For a replay, servers start on the clock. As our children they are sampled from the first.
            starts_late = self._job.workload.kind == "replay"
            roots = [os.getpid()] if starts_late else [side.server.pid for side in sides.values()]
            parents = {} if starts_late else family_of(roots)
            with self._sampler.recording([*roots, *parents], recording):
                timed, work = self._take_turns(sides)
        attribution = Attribution(timed, parents)
        attribution.read(read_recording(recording))
        recording.unlink()
        if attribution.lost > _MOST_LOST_SHARE * (attribution.seen + attribution.lost):
            self._discard_pass()
            return
        for position, side in self._sides.items():
            side.operations.append(work[position])
            side.tallies.append(attribution.tallies[position])
            side.seconds_on_the_clock += sum(turn.end - turn.start for turn in timed[position])
        self._passes += 1

    def _discard_pass(self) -> None:
        """Lost samples would make some side's times too low, and nothing tells which side's."""
        self._discarded += 1
        if self._discarded > WANTED_PASSES:
            raise PerfUnavailable(
                "There is no profile, because perf kept losing samples. Try again on a quieter machine."
            )

    def _take_turns(self, sides: dict[int, Side]) -> tuple[dict[int, list[Timed]], Counter[int]]:
        """Return when each side was on the clock, and how many operations it ran."""
        if self._survey.is_repeatable:
            self._turn(sides)  # To warm up.
        timed: dict[int, list[Timed]] = defaultdict(list)
        work: Counter[int] = Counter()
        deadline = time.monotonic() + PASS_SECONDS * len(sides)
        while not timed or (self._survey.is_repeatable and time.monotonic() < deadline):
            work.update(self._turn(sides))
            for position, side in sides.items():
                timed[position].append(side.last_timed)
        return timed, work

    def _turn(self, sides: dict[int, Side]) -> dict[int, int]:
        seed, work = self._rng.getrandbits(31), {}
        for position in self._rng.sample(list(sides), len(sides)):
            with blamed_on(sides[position]):
                work[position] = sides[position].operate(seed).work
        return work

    def finish(self) -> Recorded:
        variants = self._bench.variants
        sides = {position: _counts(variants[position], passes) for position, passes in self._sides.items()}
        if has_binutils():
            pairs = itertools.combinations(sides.values(), 2)
            suspects = {name for pair in pairs for names in most_changed(*pair) for name in names}
            modules = {name: module for side in sides.values() for name, module in side["modules"].items()}
            wanted = {name: modules[name] for name in sorted(suspects)}
            for position, side in sides.items():
                side["listings"] = _listings(variants[position], self._sides[position].instructions, wanted)
        return Recorded(
            per="transaction" if self._job.workload.kind == "pgbench" else "operation",
            sample_seconds=self._sampler.instruction_seconds,
            stack_seconds=self._sampler.stack_seconds,
            sides={str(position): side for position, side in sides.items()},
            warnings=self._warnings(),
        )

    def _warnings(self) -> list[str]:
        warnings = {
            "Time in the kernel is left out. To see it: sudo sysctl kernel.perf_event_paranoid=1": (
                not self._sampler.sees_kernel
            ),
            "Install binutils to see the instructions.": not has_binutils(),
        }
        return [warning for warning, applies in warnings.items() if applies]


def _counts(variant: Variant, passes: _Passes) -> RecordedSide:
    samples: dict[str, list[int]] = defaultdict(lambda: [0] * len(passes.tallies))
    for number, tally in enumerate(passes.tallies):
        for frame, count in tally.instructions.items():
            samples[frame.function][number] += count
    stacks: Counter[str] = sum((tally.stacks for tally in passes.tallies), Counter())
    total = passes.instructions.total()
    partial = sum(count for stack, count in stacks.items() if stack.startswith(PARTIAL_STACK))
    warnings = {
        f'"{variant.label}" used so little CPU that perf took only {total} samples.': total < _FEW_SAMPLES,
        f'The server of "{variant.label}" is stripped, so its static functions all count as [postgres]. '
        "Install its debug symbols (postgresql-NN-dbgsym, or -debuginfo).": (
            sum(samples.get("[postgres]", [])) > _NOTABLE_SHARE * total
        ),
        f'perf could not unwind {partial / max(stacks.total(), 1):.0%} of the stacks of "{variant.label}".': (
            partial > _NOTABLE_SHARE * stacks.total()
        ),
    }
    return RecordedSide(
        label=variant.label,
        operations=passes.operations,
        samples=dict(samples),
        modules={frame.function: frame.module for frame in passes.instructions},
        stacks=dict(stacks),
        listings={},
        warnings=[warning for warning, applies in warnings.items() if applies],
    )


def _listings(variant: Variant, instructions: Counter[Frame], modules: dict[str, str]) -> dict[str, Listing]:
    """`modules` has the functions to list. One that this side never ran is looked for all the same."""
    paths = {frame.module: Path(frame.path) for frame in instructions if frame.module != KERNEL}
    paths["postgres"] = variant.install.bindir / "postgres"
    hits: dict[str, Hits] = {function: Counter() for function in modules}
    for frame, count in instructions.items():
        if modules.get(frame.function) == frame.module:
            hits[frame.function][frame.symbol.partition("@")[0], frame.offset] += count
    sources = Sources(variant)
    listings: dict[str, Listing] = {}
    for module, path in paths.items():
        own = {function: hits[function] for function in modules if modules[function] == module}
        if own and path.is_absolute() and path.is_file():
            listings |= Binary(path).listings(own, sources)
    return listings
