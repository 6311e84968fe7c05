"""Say where a source came from, as a commit that others have and the diffs on top of it.

The user's repository is only read. So this uses git's plumbing, which neither refreshes the index nor obeys
the settings that change how a diff looks, and it writes no object.
"""

import os
import re
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from pagelab.base.processes import last_lines, run_process
from pagelab.build.sources.git_history import revisions
from pagelab.build.sources.working_tree import source_files
from pagelab.errors import Refused

_MOST_SEPARATE_COMMITS = 100
_DIFF_OPTIONS = ("--patch", "--binary", "--no-renames", "--ignore-submodules")
_OFFICIAL_REMOTE = re.compile(
    r"git\.postgresql\.org[:/]+(git/)?postgresql\b|[:/]postgres/postgres(\.git)?/?$"
)
_TRUNK = re.compile(r"HEAD|master|main|REL_?\d+(_\d+)?_STABLE")


class SourceChange(NamedTuple):
    subject: str
    diff: bytes


class LocalHistory(NamedTuple):
    upstream: str  # The newest commit that others can be expected to have.
    commits: int  # How many commits follow it.
    changes: list[SourceChange]


def git_bytes(
    directory: Path, *arguments: str, input: bytes = b"", variables: Mapping[str, str] | None = None
) -> bytes:
    """Run git in this directory, even from a hook, whose environment names another repository."""
    redirecting = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_COMMON_DIR")
    environment = {name: value for name, value in os.environ.items() if name not in redirecting}
    environment |= variables or {}
    done = run_process(["git", *arguments], cwd=directory, input=input, capture_output=True, env=environment)
    if done.returncode != 0:
        detail = last_lines(done.stderr.decode(errors="replace"), 4)
        raise Refused(f'`git {arguments[0]}` failed in "{directory}"', detail=detail)
    return bytes(done.stdout)


def git_line(directory: Path, *arguments: str) -> str:
    return os.fsdecode(git_bytes(directory, *arguments)).removesuffix("\n")


def git_path(directory: Path, name: str) -> Path:
    """Return where a repository keeps one of its own files, which in a linked worktree is elsewhere."""
    return (directory / git_line(directory, "rev-parse", "--git-path", name)).resolve()


def is_git_tree(directory: Path) -> bool:
    return (directory / ".git").exists() and bool(shutil.which("git"))


def local_history(repository: Path, commit: str, upstream: str = "", *, may_squash: bool) -> LocalHistory:
    """Return the commits that only this repository has. `upstream` names a commit that others have.

    With `may_squash`, they become one diff if they are many, or if a merge would bring upstream's own changes
    into theirs.
    """
    public = [upstream] if upstream else _public_references(repository) or [commit]
    local = revisions(repository, commit, "--not", *public)
    if not local:
        return LocalHistory(commit, 0, [])
    if may_squash and (len(local) > _MOST_SEPARATE_COMMITS or any(each.is_merge for each in local)):
        base = git_line(repository, "merge-base", commit, *public)
        subject = f"{len(local)} commits, up to: {local[-1].subject}"
        return LocalHistory(base, len(local), [SourceChange(subject, _diff(repository, base, commit))])
    base, *_ = git_line(repository, "log", "-1", "--no-show-signature", "--format=%P", local[0].commit).split(
        " "
    )
    if (
        not base
    ):  # This history shares nothing with its remotes, so its first commit is all there is to go by.
        base = local.pop(0).commit
    parents = [base, *(each.commit for each in local)]
    changes = [
        SourceChange(each.subject, _diff(repository, parent, each.commit))
        for parent, each in zip(parents, local, strict=False)
    ]
    return LocalHistory(base, len(local), changes)


def _diff(repository: Path, old: str, new: str) -> bytes:
    return git_bytes(repository, "diff-tree", "-r", *_DIFF_OPTIONS, old, new)


def _public_references(repository: Path) -> list[str]:
    """Return the main branches of the most official remote, and the releases.

    A feature branch that was pushed to the author's own fork does not count, as a reader has not fetched it.
    """
    names = git_line(repository, "for-each-ref", "--format=%(refname)").splitlines()
    addresses = re.findall(r"(?m)^(\S+)\t(.*) \(fetch\)", git_line(repository, "remote", "--verbose"))
    official = {remote for remote, address in addresses if _OFFICIAL_REMOTE.search(address)}
    trunks = {
        name: name.split("/")[2]
        for name in names
        if name.startswith("refs/remotes/") and _TRUNK.fullmatch(name.split("/", 3)[-1])
    }
    # In a clone of a working repository, the remote's HEAD is whichever branch was checked out there.
    trunks = {name: remote for name, remote in trunks.items() if not name.endswith("/HEAD")} or trunks
    releases = [name for name in names if name.startswith("refs/tags/REL")]
    for remotes in (official, {"upstream"}, {"origin"}, set(trunks.values())):
        if found := [name for name, remote in trunks.items() if remote in remotes]:
            return found + releases
    return [name for name in names if _TRUNK.fullmatch(name.removeprefix("refs/heads/"))] + releases


def source_names(directory: Path) -> tuple[list[str], list[str]]:
    """Return the source files that git tracks, and those that it does not."""
    if not is_git_tree(directory):
        return [], source_files(directory, [], ["."], trusts_index=False)
    tracked, others = _listed(directory, "--cached"), _listed(directory, "--others", "--exclude-standard")
    is_added = "configure" in tracked or not {"configure", "Makefile"}.intersection(others)
    present = [name for name in tracked if os.path.isfile(directory / name)]
    return present, source_files(directory, [], others, trusts_index=is_added)


def uncommitted_diff(directory: Path, commit: str, untracked: list[str]) -> bytes:
    """Return the diff from a commit to the working tree, in which the `untracked` files are new."""
    # git does not look at a file that is marked assume-unchanged or skip-worktree, but the compiler does.
    marked = [line[2:] for line in _listed(directory, "-v") if line[0] == "S" or line[0].islower()]
    names = [*untracked, *(name for name in marked if os.path.isfile(directory / name))]
    empty = git_line(directory, "hash-object", "--stdin")
    entries = b"".join(f"100644 {empty}\t".encode() + os.fsencode(name) + b"\0" for name in names)
    with tempfile.TemporaryDirectory() as scratch:
        # The copy keeps its time, by which git tells whether an entry may be out of date.
        variables = {"GIT_INDEX_FILE": str(shutil.copy2(git_path(directory, "index"), scratch))}
        if entries:
            update = ("update-index", "--no-split-index", "-z", "--index-info")
            git_bytes(directory, *update, input=entries, variables=variables)
        return git_bytes(directory, "diff-index", *_DIFF_OPTIONS, commit, "--", variables=variables)


def _listed(directory: Path, *options: str) -> list[str]:
    return git_line(directory, "ls-files", "-z", *options).split("\0")[:-1]
