"""Send the files that a workload's \\copy reads to a host, a few megabytes at a time."""

from pathlib import Path

from pagelab.base.units import MB
from pagelab.errors import PagelabError
from pagelab.lab.load.copy_data import holds
from pagelab.lab.rounds.remote.scheduler import Scheduler
from pagelab.lab.rounds.remote.worker import has_file, receive_chunk
from pagelab.lab.study.workload import Workload
from pagelab.progress import Step, report_progress
from pagelab.text.sql_copy import DataFile

_CHUNK_BYTES = 8 * MB


def send_data_files(scheduler: Scheduler, worker: str, token: str, workloads: list[Workload]) -> str:
    """Send the files that the worker does not have at the same path. Return what went wrong, or ""."""
    files = {
        statement.data
        for workload in workloads
        for statement in (*workload.dataset.setup, *workload.before, *workload.run, *workload.check)
        if isinstance(statement.data, DataFile) and statement.data.sha256
    }
    for path, sha256 in sorted(files):
        if scheduler.ask(worker, has_file, path, sha256) is True:
            continue
        if not holds(Path(path), sha256):
            raise PagelabError(f'"{path}" was changed or removed during the run', hint="Start a new run.")
        size = Path(path).stat().st_size
        with open(path, "rb") as file:
            for offset in range(0, max(size, 1), _CHUNK_BYTES):
                report_progress(Step(f"Sending {Path(path).name}", offset, size))
                if error := scheduler.ask(
                    worker, receive_chunk, token, sha256, offset, file.read(_CHUNK_BYTES)
                ):
                    return f'it cannot store "{path}": {error}'
    return ""
