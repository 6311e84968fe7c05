"""The new server's long work, rebuilding and verifying, as jobs that run side by side, largest first."""

import time
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from dataclasses import dataclass

from pagelab.base.units import MB
from pagelab.convert.finish.client_settings import Client
from pagelab.convert.finish.failures import blocker_in
from pagelab.convert.finish.sessions import Sessions
from pagelab.convert.results import Finding
from pagelab.errors import ServerFailed
from pagelab.progress import Step, report_progress
from pagelab.storage import Relation

_SMALL_BYTES = MB  # Below this size, keeping a session matters more than the order.


@dataclass(eq=False)
class Job:
    label: str
    client: Client  # Whose session it starts in.
    size_bytes: int
    # Users' functions may read any table, which locks its indexes, and pagelab alters their catalog rows
    # while they run. Two such jobs in one database could deadlock, so they take turns.
    calls_users_functions: bool
    work: Callable[[Sessions], Finding | None]
    table: Relation | None = None  # The table that a rebuild reads.
    seconds: float = 0

    def run(self, sessions: Sessions) -> Finding | None:
        try:
            sessions.of(self.client)
            started = time.monotonic()
            blocker = self.work(sessions)
            self.seconds = time.monotonic() - started
        except ServerFailed as error:
            sessions.abandon(error)
            return blocker_in(self.client.database, error)
        return blocker


def _session_of(job: Job) -> tuple[object, ...]:
    return job.client.database.oid, job.client.search_path, job.client.settings


def largest_first(jobs: Iterable[Job]) -> list[Job]:
    return sorted(jobs, key=lambda job: (-max(job.size_bytes, _SMALL_BYTES), _session_of(job)))


def take_next(waiting: list[Job], running: Collection[Job]) -> Job | None:
    """Remove and return the first job that may start beside those that are running."""
    taken = {job.client.database for job in running if job.calls_users_functions}
    for position, job in enumerate(waiting):
        if not (job.calls_users_functions and job.client.database in taken):
            return waiting.pop(position)
    return None


def run_in_turn(sessions: Sessions, jobs: list[Job]) -> Iterator[Finding]:
    """Run the jobs in this thread, in the order that needs the fewest sessions, and yield their blockers."""
    done_bytes, total_bytes = 0, sum(job.size_bytes for job in jobs)
    for job in sorted(jobs, key=_session_of):
        report_progress(Step(job.label, done_bytes, total_bytes))
        if blocker := job.run(sessions):
            yield blocker
        done_bytes += job.size_bytes


def run_side_by_side(threads: Executor, workers: list[Sessions], jobs: list[Job]) -> Iterator[Finding]:
    """Keep each worker busy, and yield the jobs' blockers. Only the caller's thread reports progress."""
    waiting, idle = largest_first(jobs), list(workers)
    running: dict[Job, tuple[Future[Finding | None], Sessions]] = {}
    done_bytes, total_bytes = 0, sum(job.size_bytes for job in jobs)
    while waiting or running:
        while idle and (job := take_next(waiting, running)):
            sessions = next((one for one in idle if one.client == job.client), idle[0])
            idle.remove(sessions)
            running[job] = threads.submit(job.run, sessions), sessions
        report_progress(Step(next(iter(running)).label, done_bytes, total_bytes))
        wait([future for future, _ in running.values()], return_when=FIRST_COMPLETED)
        for job in [job for job, (future, _) in running.items() if future.done()]:
            future, sessions = running.pop(job)
            idle.append(sessions)
            done_bytes += job.size_bytes
            if blocker := future.result():
                yield blocker
