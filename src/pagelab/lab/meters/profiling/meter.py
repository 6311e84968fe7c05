"""The meter that attaches perf to the servers, and turns its recordings into a stored profile."""

import itertools
import os
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path

from pagelab.lab.load.client import Client, Operation, Span
from pagelab.lab.meters.meter import Meter
from pagelab.lab.meters.profiling.listings import Binary, Hits, has_binutils
from pagelab.lab.meters.profiling.perf import Sampler, read_recording
from pagelab.lab.meters.profiling.profile import most_changed
from pagelab.lab.meters.profiling.recorded import KERNEL, PARTIAL_STACK, Listing, Recorded, RecordedSide
from pagelab.lab.meters.profiling.samples import Attribution, Frame, SampleCounts, Timed, children_of
from pagelab.lab.meters.profiling.sources import Sources
from pagelab.lab.study.variants import Variant
from pagelab.lab.study.workload import Workload

_MOST_LOST_SHARE = 0.02
_NOTABLE_SHARE = 0.1  # A larger share of samples without a name or a full stack gets a warning.
_FEW_SAMPLES = 200
_LOG_RESOLUTION_SECONDS = 0.001


@dataclass
class _Passes:
    """The samples of one side, with an entry for each pass so far."""

    operations: list[int] = field(default_factory=list)
    tallies: list[SampleCounts] = field(default_factory=list)

    @property
    def instructions(self) -> Counter[Frame]:
        return sum((tally.instructions for tally in self.tallies), Counter())


class PerfMeter(Meter):
    """Its reading is the time during which perf's samples count for the side."""

    name = "sampled_time"

    def __init__(self, sampler: Sampler, positions: Sequence[int], recording: Path) -> None:
        self._sampler, self._recording = sampler, recording
        self._sides = {position: _Passes() for position in positions}

    def attached(self, clients: Sequence[Client]) -> AbstractContextManager[None]:
        self._positions = dict(zip(clients, self._sides, strict=True))
        self._timed: dict[int, list[Timed]] = defaultdict(list)
        self._work: Counter[int] = Counter()
        # A server that starts during the operation is our child, so perf follows it from this process.
        starts_late = clients[0].starts_server
        roots = [os.getpid()] if starts_late else [client.server.pid for client in clients]
        self._parents = {} if starts_late else children_of(roots)
        return self._sampler.recording([*roots, *self._parents], self._recording)

    def start(self, client: Client) -> None:
        self._started = time.time()

    def read(self, client: Client, operation: Operation) -> float:
        start, seconds = operation.reported_span or Span(self._started, time.time() - self._started)
        if client.starts_server:  # The span comes from the server's log, which rounds down.
            seconds += _LOG_RESOLUTION_SECONDS
        self._timed[self._positions[client]].append(Timed(client.server.pid, start, start + seconds))
        self._work[self._positions[client]] += operation.work
        return seconds

    def collect_pass(self) -> bool:
        """Add the last recording to the profile. Return False instead if perf lost too many samples."""
        attribution = Attribution(self._timed, self._parents)
        attribution.read(read_recording(self._recording))
        self._recording.unlink()
        if attribution.lost > _MOST_LOST_SHARE * (attribution.seen + attribution.lost):
            return False  # One side's times would be too low, and nothing tells which side's.
        for position, side in self._sides.items():
            side.operations.append(self._work[position])
            side.tallies.append(attribution.tallies[position])
        return True

    def finish(self, variants: list[Variant], workload: Workload) -> Recorded:
        sides = {position: _counts(variants[position], passes) for position, passes in self._sides.items()}
        if has_binutils():
            pairs = itertools.combinations(sides.values(), 2)
            suspects = {name for pair in pairs for names in most_changed(*pair) for name in names}
            modules = {name: module for side in sides.values() for name, module in side["modules"].items()}
            wanted = {name: modules[name] for name in sorted(suspects)}
            for position, side in sides.items():
                side["listings"] = _listings(variants[position], self._sides[position].instructions, wanted)
        return Recorded(
            per="transaction" if workload.kind == "pgbench" else "operation",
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
    """Disassemble the functions that are the keys of `modules`, even those that this side never ran."""
    paths = {frame.module: Path(frame.path) for frame in instructions if frame.module != KERNEL}
    paths["postgres"] = variant.install.bindir / "postgres"
    hits: dict[str, Hits] = {function: Counter() for function in modules}
    for frame, count in instructions.items():
        if modules.get(frame.function) == frame.module:
            hits[frame.function][frame.symbol.partition("@")[0], frame.offset] += count
    sources = Sources(variant)
    listings: dict[str, Listing] = {}
    for module, path in paths.items():
        wanted = {function: hits[function] for function in modules if modules[function] == module}
        if wanted and path.is_absolute() and path.is_file():
            listings |= Binary(path).listings(wanted, sources)
    return listings
