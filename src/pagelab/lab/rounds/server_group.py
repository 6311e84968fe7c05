"""Start the servers of all variants for one workload, each with its data and this round's link order."""

import os
import random
import re
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import psycopg

from pagelab.base.accounts import server_account
from pagelab.base.files import sync_filesystem
from pagelab.build import Relinking
from pagelab.errors import ServerFailed
from pagelab.lab.data.datasets import Template
from pagelab.lab.load.client import ConnectionLost, Placement
from pagelab.lab.load.side import Side
from pagelab.lab.statement_log.script import Script
from pagelab.lab.study.variants import Variant
from pagelab.lab.study.workload import Workload
from pagelab.server import restore_copy

_LOG_LINES = 8
_CRASH_REPORT_SECONDS, _POLL_SECONDS = 2, 0.02
_START_UP_CHATTER = re.compile(r"LOG:  (starting PostgreSQL|listening on|database system (was|is ready))")


@dataclass(frozen=True)
class Job:
    """A workload with, for each variant, its settings and its data."""

    workload: Workload
    settings: list[dict[str, str]]
    templates: list[Template]
    script: Script | None = None


class WorkloadFailed(Exception):
    def __init__(self, variant: str, cause: str, log: str = "") -> None:
        super().__init__(variant, cause, log)  # Pickling needs all three arguments passed on.
        self.variant, self.cause, self.log = variant, cause, log


class ServerGroup:
    def __init__(self, variants: list[Variant], scratch: Path, timeout_seconds: float) -> None:
        self.variants = variants
        self.on_waiting: Callable[[float], None] = lambda _: None
        self.scratch = scratch
        self._timeout_seconds = timeout_seconds
        self._bindirs = [variant.install.bindir for variant in variants]
        self._unchanged_copies: set[Path] = set()

    def relink(self, rng: random.Random) -> None:
        """Link each binary in a new random order. Variants that share a binary share the order too."""
        # If the compiler or the linker flags are being compared, each build must use its own linker.
        own_linker = any(variant.spec.ldflags or variant.spec.cc for variant in self.variants)
        seeds: dict[str, int] = {}
        running: dict[str, Relinking] = {}
        for variant in self.variants:
            build = variant.install.build
            if variant.can_relink and build and build.key not in running:
                seed = seeds.setdefault(build.objects, rng.getrandbits(64))
                target = self.scratch / f"layout-{len(running)}"
                running[build.key] = Relinking(build, target, seed, own_linker=own_linker)
        linked = {key: relinking.wait() for key, relinking in running.items()}
        for position, variant in enumerate(self.variants):
            if variant.install.build and variant.can_relink:
                self._bindirs[position] = linked[variant.install.build.key]

    @contextmanager
    def running(
        self,
        job: Job,
        rng: random.Random,
        *,
        writes: bool,
        rotation: int = 0,
        only: int | None = None,
        before_start: Callable[[Side], None] = lambda _: None,
    ) -> Iterator[list[Side]]:
        """Yield a running side for each variant. A `rotation` shifts which copy of the data each gets."""
        count = len(self.variants)
        all_cores = os.sched_getaffinity(0)
        core = rng.choice(sorted(all_cores))
        positions = range(count) if only is None else [only]
        sides = [
            self._side(job, position, (position + rotation) % count, core, writes) for position in positions
        ]
        if only is None:
            sync_filesystem(self.scratch)  # Otherwise the kernel would write the copies during a timed turn.
        with ExitStack() as stack:
            for side in sides:
                stack.callback(side.server.stop, immediate=True)
                stack.callback(side.begin_stop, immediate=True)
            starting = rng.sample(sides, len(sides))
            for step in (before_start, Side.launch, Side.get_ready):
                for side in starting:
                    with failures_of(side):
                        step(side)
            if job.workload.kind == "sql":
                # Client and backend take turns, so on one core neither waits for another to wake up.
                os.sched_setaffinity(0, {core})
                stack.callback(os.sched_setaffinity, 0, all_cores)
            yield sides
            if not writes:  # After a clean stop, the copy can be used again without being restored.
                for side in sides:
                    side.begin_stop(immediate=False)
                for side in sides:
                    side.server.stop()
                    self._unchanged_copies.add(side.placement.directory)

    def keep_copy(self, side: Side) -> Path:
        """Set aside the data of a side that has stopped cleanly, and return its new directory."""
        kept = self.scratch / f"kept-{uuid.uuid4().hex}" / "cluster"
        kept.parent.mkdir()
        self._unchanged_copies.remove(side.placement.directory)
        return side.placement.directory.rename(kept)

    def _side(self, job: Job, position: int, slot: int, core: int, writes: bool) -> Side:
        variant, template = self.variants[position], job.templates[slot]
        copy = self.scratch / f"{template.directory.parent.name}-{slot}"
        if writes or copy not in self._unchanged_copies:
            restore_copy(template.directory, copy, server_account())
        self._unchanged_copies.discard(copy)
        placement = Placement(
            label=variant.label,
            server_bindir=self._bindirs[position],
            tools=variant.install.bindir,
            baseline_tools=self.variants[0].install.bindir,
            directory=copy,
            database=template.contents.database,
            settings=job.settings[position],
            asked_settings={*job.workload.settings, *variant.spec.settings} & job.settings[position].keys(),
            core=core,
            timeout_seconds=self._timeout_seconds,
            on_waiting=self.on_waiting,
            script=job.script,
        )
        return Side(job.workload, placement)


@contextmanager
def failures_of(side: Side) -> Iterator[None]:
    """Turn any error on this side into WorkloadFailed, with the end of the server's log."""
    try:
        yield
    except (ServerFailed, psycopg.Error) as error:
        cause = error.message if isinstance(error, ServerFailed) else str(error).splitlines()[0]
        if isinstance(error, psycopg.OperationalError | ConnectionLost):
            cause = _cause_of_crash(side) or cause
        lines = [line for line in side.server.log().splitlines() if not _START_UP_CHATTER.search(line)]
        log = "\n".join(re.sub(r"^\d+\.\d{3} ", "", line) for line in lines[-_LOG_LINES:])
        # The server's log could quote the private values of a replayed statement.
        raise WorkloadFailed(side.placement.label, cause, "" if side.placement.script else log) from None


def _cause_of_crash(side: Side) -> str:
    """Return the cause of a crash, or "". The postmaster logs it a moment after the client sees it."""
    deadline = time.monotonic() + _CRASH_REPORT_SECONDS
    while time.monotonic() < deadline:
        if report := re.search(
            r"was terminated by .*|exited with exit code [2-9].*|PANIC: .*", side.server.log()
        ):
            return f"the server crashed: a process {report[0]}".replace("a process PANIC", "PANIC")
        time.sleep(_POLL_SECONDS)
    return ""
