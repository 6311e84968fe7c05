"""A run's process on one host. It builds and loads once, then runs the rounds that it is asked for.

It reads an Assignment and then Requests from standard input. For each Request it writes an Answer, or the
error that keeps this host from taking part.
"""

import contextlib
import os
import pickle
import select
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NoReturn

from pagelab.base.files import digest_of
from pagelab.base.home import cache_directory
from pagelab.base.scratch import locked
from pagelab.errors import PagelabError, Refused, from_os_error
from pagelab.lab.rounds.machine import RunMarker, describe_machine
from pagelab.lab.rounds.preparation import Workspace, open_workspace
from pagelab.lab.rounds.remote.assignment import Answer, Assignment, Request, traits_of
from pagelab.lab.rounds.remote.worker import identify_host
from pagelab.lab.rounds.round import LocalRoundRunner, Task
from pagelab.lab.rounds.server_group import ServerGroup, WorkloadFailed
from pagelab.lab.study.variants import prepare_variants

_IDLE_SECONDS = 600  # After this the coordinator has probably been killed. If not, it starts a new agent.


class Agent:
    def __init__(self, assignment: Assignment, workspace: Workspace) -> None:
        self._assignment, self._marker = assignment, RunMarker()
        with contextlib.suppress(OSError):  # Only a setup file that reads others needs it.
            os.chdir(assignment.directory)
        wanted, tasks = assignment.variants, assignment.tasks
        variants = prepare_variants({label: remote.local_spec() for label, remote in wanted.items()})
        for variant in variants:
            _require_equal(traits_of(variant), wanted[variant.label].traits, f'variant "{variant.label}"')
        workloads = [task.workload for task in tasks.values()]
        _require_equal(workspace.data_digests(workloads), assignment.data_digests, "the data")
        for label, tuning in workspace.tune(variants, workloads).items():
            _require_equal({"settings": tuning.given}, {"settings": tasks[label].settings}, label)
        self._tasks = {
            label: Task(workspace.load(variants, task.workload, task.settings), task.survey, task.turns)
            for label, task in tasks.items()
        }
        servers = ServerGroup(variants, workspace.scratch, assignment.timeout_seconds)
        self._runner = LocalRoundRunner(servers, assignment.seed, self._marker)
        self._environment = describe_machine(workspace.scratch)

    def answer(self, request: Request) -> Answer:
        with self._marker.announced():
            tasks = {label: self._tasks[label] for label in request.labels}
            finished = self._runner.run_round([request.number], tasks, lambda *_: None)
        others = [pid for pid in finished.other_runs if pid != self._assignment.coordinator_pid]
        return Answer(finished._replace(other_runs=others), self._environment)


def serve(requests: BinaryIO, answers: BinaryIO) -> None:
    def send(message: object) -> None:
        pickle.dump(pickle.dumps(message), answers)  # Pickled twice, the worker can pass it on unread.
        answers.flush()

    assignment, agent = pickle.load(requests), None
    try:
        with open_workspace() as workspace:
            for request in _until_idle(requests):
                # The lock keeps out other runs, and any worker that was wrongly taken to be lost.
                with locked(Path(cache_directory(), "hosts", digest_of(identify_host().machine))):
                    agent = agent or Agent(assignment, workspace)
                    answer = agent.answer(request)
                send(answer)
    except WorkloadFailed as failure:
        send(f'the data of "{failure.variant}" did not load: {failure.cause}')
    except (PagelabError, OSError) as caught:
        error = caught if isinstance(caught, PagelabError) else from_os_error(caught)
        send(f"{error.message}. {error.detail}".strip())


def _until_idle(requests: BinaryIO) -> Iterator[Request]:
    with contextlib.suppress(EOFError):
        while True:
            yield Request(*pickle.load(requests))
            if not select.select([requests], [], [], _IDLE_SECONDS)[0]:
                return


def _require_equal(found: dict[str, object], wanted: dict[str, object], subject: str) -> None:
    if differing := [name.replace("_", " ") for name in wanted if found[name] != wanted[name]]:
        raise Refused(f"{subject} differs on that host in its {' and '.join(differing)}")


def _unwind(number: int, _: object) -> NoReturn:
    signal.signal(number, signal.SIG_IGN)  # A dying worker sends one for each of its threads.
    raise SystemExit


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, _unwind)
    with os.fdopen(os.dup(sys.stdout.fileno()), "wb") as answer_pipe:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # No child may write into the answers.
        serve(sys.stdin.buffer, answer_pipe)
