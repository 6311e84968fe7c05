"""A history on disk: history.json lists the commits, and commits/ has an ordinary run for each measured one.

A new field needs a default, which older histories get. Any other change needs a new HISTORY_VERSION.
"""

from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError

from pagelab.base.files import write_json
from pagelab.build import short_hash
from pagelab.errors import Corrupt, Refused
from pagelab.lab.runs.facts import Facts, Stored, StoredCommit, StoredWorkload
from pagelab.registry.builds import read_record

HISTORY_VERSION = 1
FILE_NAME = "history.json"
REFERENCE = "reference"  # The label of the first variant in every commit's run.

State = Literal["measured", "skipped", "untested"]


class Entry(StoredCommit):
    state: State = "untested"
    reason: str = ""  # Why it was skipped.
    run: str = ""  # The name of its run. After a rewrite, that is the hash of an earlier commit.

    @property
    def short(self) -> str:
        return short_hash(self.commit)


class StoredHistory(Stored):
    repository: str
    range: str  # As it was last written. Only its end is resolved again.
    every: int
    narrows: bool
    study: dict[str, Any]
    seed: int
    environment: dict[str, Any]
    workloads: dict[str, StoredWorkload]
    cluster: str | None  # This and the next hold digests of the user's data.
    setup_file: list[str] | None
    commits: list[Entry] = []  # The reference comes first.
    dropped: list[Entry] = []  # These were tried, and are no longer on the branch.
    own_builds: list[str] = []  # The commits whose builds were made for this history, and are yet to go.
    is_complete: bool = False

    @property
    def has_begun(self) -> bool:
        return any(each.state == "measured" for each in (*self.commits[1:], *self.dropped))

    def differing_input(self, new: Facts) -> str | None:
        stored = Facts(workloads=self.workloads, cluster=self.cluster, setup_file=self.setup_file)
        return stored.differing_input(new)

    def save(self, directory: Path) -> None:
        fields = self.model_dump(mode="json", by_alias=True)
        write_json(directory / FILE_NAME, {"format_version": HISTORY_VERSION, **fields})


def holds_history(directory: str | Path) -> bool:
    return Path(directory, FILE_NAME).is_file()


def load_history(directory: Path) -> StoredHistory:
    path, remedy = directory / FILE_NAME, "Restore it from a backup, or start a new history."
    if (fields := read_record(str(path), HISTORY_VERSION, remedy)) is None:
        raise Refused(
            f'"{directory}" is not a history', detail=f"It has no {FILE_NAME}.", hint="Check the path."
        )
    try:
        return StoredHistory.model_validate(fields)
    except ValidationError as error:
        raise Corrupt(f'"{path}" is damaged', detail=str(error), hint=remedy) from None


def run_directory(directory: Path, name: str) -> Path:
    return directory / "commits" / Path(name).name
