"""Distribute rounds to the hosts. A round runs on one host, and a host runs one round at a time.

Only this process writes to the run, and it takes an answer only from the attempt that it still waits for.
So a round that was taken to be lost cannot come back and count twice.
"""

import os
import pickle
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from pagelab import __version__
from pagelab.base.units import format_seconds
from pagelab.errors import PagelabError
from pagelab.lab.rounds.preparation import Workspace
from pagelab.lab.rounds.remote.assignment import Answer, Assignment, RemoteTask, RemoteVariant
from pagelab.lab.rounds.remote.data_files import send_data_files
from pagelab.lab.rounds.remote.scheduler import RESUME_HINT, Future, Scheduler
from pagelab.lab.rounds.remote.worker import HostIdentity, dismiss, identify_host, relay
from pagelab.lab.rounds.round import FinishedRound, OnProgress, Task
from pagelab.lab.runs.store import RunStore
from pagelab.lab.study.model import Study
from pagelab.lab.study.variants import Variant
from pagelab.progress import Notice, Step, report_progress

_POLL_SECONDS = 1
_WAIT_FOR_A_WORKER_SECONDS = 600
_MOST_LOSSES_IN_A_ROW = 5  # A host that loses this many rounds is left out.
_SHUTDOWN_SECONDS = 10  # How long a worker may outlive the servers of a host that is shutting down.


class _Attempt(NamedTuple):
    number: int
    worker: str
    future: Future


class RemoteRoundRunner:
    def __init__(
        self,
        scheduler: Scheduler,
        study: Study,
        variants: list[Variant],
        workspace: Workspace,
        store: RunStore,
        warn: Callable[[str, str], None],
    ) -> None:
        self._scheduler, self._study, self._variants, self._workspace = scheduler, study, variants, workspace
        self._store, self._warn = store, warn
        self._token, self._assignment = uuid.uuid4().hex, b""
        self._names: dict[str, str] = {}  # The host name of each machine.
        self._host_of: dict[str, str] = {}  # The host of each worker, in the order in which they joined.
        self._left_out: dict[str, str] = {}  # The reason why each host was left out.
        self._running: dict[str, _Attempt] = {}  # The key is the host.
        self._supplied: set[str] = set()  # The workers that have the files of the workloads.
        self._losses: Counter[str] = Counter()
        self._failed_at: dict[str, float] = {}  # This is when each host's held-back failure arrived.
        self._has_news = threading.Event()

    def run_round(self, numbers: list[int], tasks: dict[str, Task], on_progress: OnProgress) -> FinishedRound:
        self._assignment = self._assignment or pickle.dumps(self._assign(tasks))
        alone_since = time.monotonic()
        while True:
            self._has_news.clear()
            workers = self._scheduler.workers()
            if finished := self._collect(workers):
                return finished
            hosts = self._hosts(workers)
            self._hand_out(self._with_files(hosts, tasks), numbers, list(tasks))
            if hosts:
                alone_since = time.monotonic()
                on_progress(0, len(hosts))
            else:
                self._wait_for_a_host(workers, time.monotonic() - alone_since)
            self._has_news.wait(_POLL_SECONDS)

    def close(self) -> None:
        with suppress(PagelabError):  # Without a scheduler, the agents end when they have been idle.
            for worker in set(self._scheduler.workers()).intersection(self._host_of):
                self._scheduler.ask(worker, dismiss, self._token)
            for attempt in self._running.values():
                self._scheduler.abandon(attempt.future)

    def _assign(self, tasks: dict[str, Task]) -> Assignment:
        return Assignment(
            variants={variant.label: RemoteVariant.of(variant) for variant in self._variants},
            tasks={
                label: RemoteTask(job.workload, job.settings, survey, turns)
                for label, (job, survey, turns) in tasks.items()
            },
            data_digests=self._workspace.data_digests([task.job.workload for task in tasks.values()]),
            directory=self._study.directory,
            timeout_seconds=self._study.timeout,
            seed=self._store.facts.seed,
            coordinator_pid=os.getpid(),
        )

    def _hosts(self, workers: list[str]) -> dict[str, str]:
        """Map each usable host to its oldest worker, which runs the agent."""
        for worker in workers:
            if worker not in self._host_of:
                self._identify(worker)
        present = [(host, worker) for worker, host in self._host_of.items() if worker in workers]
        return {host: worker for host, worker in reversed(present) if host not in self._left_out}

    def _identify(self, worker: str) -> None:
        identity = self._scheduler.ask(worker, identify_host)
        if not isinstance(identity, HostIdentity):
            self._host_of[worker] = worker
            self._leave_out(worker, f"pagelab does not run there: {identity}")
            return
        if identity.machine not in self._names:
            is_taken = identity.name in self._names.values()
            self._names[identity.machine] = (
                f"{identity.name} ({len(self._names) + 1})" if is_taken else identity.name
            )
        host = self._host_of[worker] = self._names[identity.machine]
        if identity.version != __version__:
            self._leave_out(host, f"it has pagelab {identity.version}, and this is {__version__}")

    def _with_files(self, hosts: dict[str, str], tasks: dict[str, Task]) -> dict[str, str]:
        """Send the files that the workloads read to each new host, and return the hosts that have them."""
        workloads = [task.job.workload for task in tasks.values()]
        for host, worker in hosts.items():
            if worker not in self._supplied:
                if problem := send_data_files(self._scheduler, worker, self._token, workloads):
                    if worker in self._scheduler.workers():  # Otherwise the host's next worker gets them.
                        self._leave_out(host, problem)
                else:
                    self._supplied.add(worker)
        return {host: worker for host, worker in hosts.items() if worker in self._supplied}

    def _hand_out(self, hosts: dict[str, str], numbers: list[int], labels: list[str]) -> None:
        taken = {attempt.number for attempt in self._running.values()}
        idle = [host for host in hosts if host not in self._running]
        for host, number in zip(idle, (each for each in numbers if each not in taken), strict=False):
            future = self._scheduler.start(
                hosts[host], relay, self._token, self._assignment, (number, labels)
            )
            future.add_done_callback(lambda _: self._has_news.set())
            self._running[host] = _Attempt(number, hosts[host], future)

    def _collect(self, workers: list[str]) -> FinishedRound | None:
        for host, (number, worker, future) in list(self._running.items()):
            is_there = worker in workers
            if is_there and not future.done():
                continue
            packed = self._scheduler.result(future) if is_there else None
            answer = pickle.loads(packed) if isinstance(packed, bytes) else None
            if isinstance(answer, Answer) and answer.finished.failures and self._may_be_shutting_down(host):
                continue
            del self._running[host]
            self._failed_at.pop(host, None)
            self._scheduler.abandon(future)
            if isinstance(answer, Answer):
                self._losses[host] = 0
                self._store.facts.hosts[host] = answer.environment
                self._store.save_facts()
                return answer.finished._replace(host=host)
            if answer:
                self._leave_out(host, answer)
            else:
                self._lose(host, number)
        return None

    def _may_be_shutting_down(self, host: str) -> bool:
        """Hold a failure back until the worker has outlived it, since a shutdown ends the servers first."""
        failed_at = self._failed_at.setdefault(host, time.monotonic())
        return time.monotonic() - failed_at < _SHUTDOWN_SECONDS

    def _lose(self, host: str, number: int) -> None:
        report_progress(Notice(f"Round {number + 1} was lost with its worker on {host}, and will be redone."))
        self._warn(
            f"lost {host}", f"A worker on {host} was lost; nothing of its unfinished round is counted."
        )
        self._losses[host] += 1
        if self._losses[host] >= _MOST_LOSSES_IN_A_ROW:
            self._leave_out(host, f"it lost {self._losses[host]} rounds in a row; see its worker's log")

    def _leave_out(self, host: str, reason: str) -> None:
        self._left_out[host] = f"{host} is left out: {reason}"
        self._warn(f"unfit {host}", self._left_out[host])

    def _wait_for_a_host(self, workers: list[str], waited_seconds: float) -> None:
        if workers:
            detail = "\n".join(self._left_out.values())
            raise PagelabError("no host can run the rounds", detail=detail, hint=RESUME_HINT)
        if waited_seconds > _WAIT_FOR_A_WORKER_SECONDS:
            message = f"the scheduler has had no worker for {format_seconds(_WAIT_FOR_A_WORKER_SECONDS)}"
            raise PagelabError(message, hint=RESUME_HINT)
        report_progress(Step(f"Waiting for a worker to join {self._scheduler.address}"))
