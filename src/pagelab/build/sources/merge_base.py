"""Find what a developer's working tree should be compared with: the commit at which its branch began."""

import re
from pathlib import Path
from typing import NamedTuple

from pagelab.build.compile.toolchain import require_tools
from pagelab.build.sources.trees import git_output, resolve_commit
from pagelab.errors import Refused

_MAIN_LINE = re.compile(r"master|main|REL_?\d+(_\d+)?_STABLE")
_SPEC_HINT = (
    "Name the variants, the first being the baseline. For example: pagelab compare 8k 8k,patch=fix.patch"
)


class MergeBase(NamedTuple):
    repository: Path
    commit: str
    branch: str  # The branch that has this commit too, or "HEAD" if only uncommitted changes are compared.


def find_merge_base(directory: Path) -> MergeBase:
    tops = (place for place in (directory, *directory.parents) if (place / ".git").exists())
    repository = next(tops, None)
    if repository is None or not (repository / "src/include/pg_config_manual.h").exists():
        detail = "Only in a git clone of PostgreSQL can they be left out."
        raise Refused("there are no variants to compare", detail=detail, hint=_SPEC_HINT)
    require_tools("git", purpose="find the merge base")
    uncommitted_only = (0, resolve_commit(repository, "HEAD"), "HEAD")
    bases = [_base_with(repository, branch) for branch in _branches_to_start_from(repository)]
    _, commit, branch = min(filter(None, bases), key=lambda base: base[0], default=uncommitted_only)
    return MergeBase(repository, commit, branch)


def _branches_to_start_from(repository: Path) -> list[str]:
    """Return the main lines, and the branch that this one tracks, unless that is just its pushed copy.

    A main line itself starts only from its copies on the remotes.
    """
    fields = "--format=%(HEAD)%00%(refname)%00%(refname:short)%00%(upstream:short)"
    listing = git_output(repository, "for-each-ref", fields, "refs/heads", "refs/remotes")
    current, tracked, lines = "", [], {}
    for mark, reference, name, upstream in (line.split("\0") for line in listing.splitlines()):
        without_remote = reference.split("/", 2 if reference.startswith("refs/heads/") else 3)[-1]
        if mark == "*":
            current = without_remote
            tracked = [upstream] if upstream and not _is_pushed_copy(repository, upstream, current) else []
        elif _MAIN_LINE.fullmatch(without_remote):
            lines[name] = without_remote
    if _MAIN_LINE.fullmatch(current):
        return [name for name, line in lines.items() if line == current]
    return [*tracked, *sorted(lines, key=lambda name: "STABLE" in name)]


def _is_pushed_copy(repository: Path, upstream: str, branch: str) -> bool:
    if upstream.endswith(f"/{branch}"):
        return True
    try:
        updates = git_output(repository, "log", "--walk-reflogs", "--format=%gs", upstream, "--")
    except Refused:  # The branch is gone.
        return False
    return "update by push" in updates.splitlines()


def _base_with(repository: Path, branch: str) -> tuple[int, str, str] | None:
    """Return how many commits follow the merge base with a branch, that base, and the branch."""
    try:
        commit = git_output(repository, "merge-base", "--end-of-options", "HEAD", branch).strip()
    except Refused:  # The branch is gone, or a shallow clone lacks the common history.
        return None
    return int(git_output(repository, "rev-list", "--count", f"{commit}..HEAD")), commit, branch


def has_changes_since(base: MergeBase) -> bool:
    """Tell whether a tracked file differs. A new file has no effect until a tracked one names it."""
    # Unlike `git diff`, these two never write to the user's index.
    if git_output(base.repository, "diff-tree", "--name-only", base.commit, "HEAD"):
        return True
    return bool(
        git_output(base.repository, "--no-optional-locks", "status", "--porcelain", "--untracked-files=no")
    )
