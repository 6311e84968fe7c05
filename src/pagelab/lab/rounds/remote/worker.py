"""What runs inside a Dask worker: it only passes messages to an agent, which is a process of its own.

A worker's other threads would share the client's clock, and a round changes the directory and the cores.
"""

import asyncio
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

from pagelab import __version__
from pagelab.base.processes import start_process
from pagelab.base.scratch import scratch_directory, work_place
from pagelab.lab.load.copy_data import SENT_FILES_VARIABLE, holds

_agents: dict[str, subprocess.Popen[bytes]] = {}  # The key is the token of the agent's run.
_sent_files: dict[str, tuple[Path, ExitStack]] = {}  # Each run's directory, and what removes it.
_dismissed: set[str] = set()
_lock = threading.Lock()


class HostIdentity(NamedTuple):
    version: str
    machine: str  # The same for all workers that share a kernel, whatever their containers are called.
    name: str


def identify_host() -> HostIdentity:
    name = os.environ.get("PAGELAB_HOST", "")
    machine = name or Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return HostIdentity(__version__, machine, name or socket.gethostname())


async def has_file(path: str, sha256: str) -> bool:
    return await asyncio.to_thread(holds, Path(path), sha256)


def receive_chunk(token: str, sha256: str, offset: int, chunk: bytes) -> None:
    """Store a part of a file that a \\copy reads. The parts come in order."""
    if token not in _sent_files:
        stack = ExitStack()
        private = stack.enter_context(scratch_directory(work_place())) / "sent"
        private.mkdir(mode=0o700)
        _sent_files[token] = private, stack
    with (_sent_files[token][0] / sha256).open("ab" if offset else "wb") as file:
        file.write(chunk)


def relay(token: str, assignment: bytes, request: object) -> Any:
    """Send a request to the run's agent. Return its answer, still pickled, or None if it died."""
    with _lock:
        if token in _dismissed:
            return None
        is_new = token not in _agents or _agents[token].poll() is not None
        if is_new:
            sent = {SENT_FILES_VARIABLE: str(_sent_files[token][0])} if token in _sent_files else {}
            _agents[token] = start_process(
                [sys.executable, "-P", "-m", "pagelab.lab.rounds.remote.agent"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | sent,
                start_new_session=True,
                death_signal=signal.SIGTERM,
            )
        agent = _agents[token]
    assert agent.stdin is not None
    assert agent.stdout is not None
    with suppress(OSError, EOFError, pickle.UnpicklingError):
        agent.stdin.write((assignment if is_new else b"") + pickle.dumps(request))
        agent.stdin.flush()
        return pickle.load(agent.stdout)
    return None


async def dismiss(token: str) -> None:
    """End the run's agent, and wait until it has stopped its servers and removed its copies of the data."""
    with _lock:
        _dismissed.add(token)
        agent = _agents.pop(token, None)
    if agent:
        agent.terminate()
        await asyncio.to_thread(agent.wait)
    if token in _sent_files:
        _sent_files.pop(token)[1].close()
