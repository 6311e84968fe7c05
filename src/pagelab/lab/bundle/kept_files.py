"""The copies that a run keeps of the user's files, each under its digest."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from pagelab.base.files import file_sha256
from pagelab.base.units import MB, exact_size
from pagelab.build import LocalHistory, SourceChange
from pagelab.errors import Corrupt, Refused
from pagelab.lab.runs.facts import KeptFile, KeptSource
from pagelab.lab.runs.store import RunStore, open_run

DIRECTORY = "inputs"
MOST_BYTES_OF_A_SOURCE = 32 * MB


class Contents(dict[str, bytes]):
    """The contents of files, by their digests."""

    def keep(self, name: str, content: bytes, subject: str = "", *, is_executable: bool = False) -> KeptFile:
        digest = hashlib.sha256(content).hexdigest()
        self[digest] = content
        return KeptFile(name=name, digest=digest, subject=subject, is_executable=is_executable)

    def keep_changes(self, changes: list[SourceChange]) -> list[KeptFile]:
        check_size("its changes take", (len(change.diff) for change in changes))
        return [self.keep(change.subject, change.diff, change.subject) for change in changes]


def add_history(source: KeptSource, history: LocalHistory, contents: Contents) -> None:
    source.upstream, source.local_commits, source.problem = history.upstream, history.commits, ""
    source.commits = contents.keep_changes(history.changes)


def read_kept(run_directory: Path, file: KeptFile) -> bytes:
    path = run_directory / DIRECTORY / file.digest
    if not path.is_file() or file_sha256(path) != file.digest:
        raise Corrupt(
            f'the run in "{run_directory}" has lost its copy of "{file.name}"',
            hint=f"Copy the run's whole directory, with {DIRECTORY}/ in it.",
        )
    return path.read_bytes()


@contextmanager
def store_with_inputs(store: RunStore) -> Iterator[RunStore]:
    """Yield the run itself, or for a bisection its first step, which measured every workload."""
    if not store.facts.steps:
        yield store
        return
    with open_run(store.directory / "steps" / next(iter(store.facts.steps))) as step:
        yield step


def check_size(subject: str, sizes: Iterable[int]) -> None:
    if sum(sizes) > MOST_BYTES_OF_A_SOURCE:
        raise Refused(f"{subject} more than {exact_size(MOST_BYTES_OF_A_SOURCE)}")
