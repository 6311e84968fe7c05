"""List commits of the user's git repository, which is only read."""

from pathlib import Path
from typing import NamedTuple

from pagelab.build.compile.toolchain import require_tools
from pagelab.build.sources.trees import git_output, resolve_commit
from pagelab.errors import Refused

_SHORT_DIGITS = 12


class Revision(NamedTuple):
    commit: str
    tree: str
    subject: str
    is_merge: bool

    @property
    def short(self) -> str:
        return short_hash(self.commit)


def short_hash(commit: str) -> str:
    return commit[:_SHORT_DIGITS]


def find_commit(repository: Path, name: str) -> str:
    require_tools("git", purpose="read a git revision")
    if not repository.is_dir():
        raise Refused(f'there is no repository at "{repository}"', hint="Give the directory of a git clone.")
    try:
        return resolve_commit(repository, name)
    except Refused as error:
        hint = "Check the repository and the name; a shallow clone may lack the commit."
        message = f'there is no commit "{name}" in "{repository}"'
        raise Refused(message, detail=error.detail, hint=hint) from None


def is_ancestor(repository: Path, older: str, newer: str) -> bool:
    return not git_output(repository, "rev-list", "--max-count=1", f"{newer}..{older}")


def revisions(repository: Path, *selection: str) -> list[Revision]:
    """Return the commits that rev-list selects, oldest first. A merge counts as one commit."""
    fields = "--format=%x00%H%x00%T%x00%P%x00%s"
    text = git_output(repository, "rev-list", "--first-parent", "--reverse", fields, *selection, "--")
    rows = (line.split("\0")[1:] for line in text.split("\n") if line.startswith("\0"))
    return [
        Revision(commit, tree, subject.encode(errors="replace").decode(), " " in parents)
        for commit, tree, parents, subject in rows
    ]
