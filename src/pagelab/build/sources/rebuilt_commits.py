"""Turn a commit and diffs back into commits, in a repository that borrows the objects of the user's clone."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from pagelab.build.sources.git_history import short_hash
from pagelab.build.sources.provenance import SourceChange, git_bytes, git_line, git_path
from pagelab.errors import Refused

# With these fixed, the same diffs always give the same commits, so a run on them can be resumed.
_FIXED = {
    f"GIT_{role}_{key}": value
    for role in ("AUTHOR", "COMMITTER")
    for key, value in {"NAME": "pagelab", "EMAIL": "pagelab@localhost", "DATE": "@0 +0000"}.items()
} | {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1", "GIT_DIR": "."}


def rebuild_commits(repository: Path, clone: Path, base: str, changes: Iterable[SourceChange]) -> str:
    """Commit each change on `base`, which `clone` has, and return the last. Make `repository` if needed."""

    def git(*arguments: str, input: bytes = b"") -> str:
        return git_bytes(repository, *arguments, input=input, variables=_FIXED).decode().strip()

    if not repository.exists():
        repository.mkdir()
        hashes = git_line(clone, "rev-parse", "--show-object-format")
        git("init", "--bare", "--quiet", "--template=", f"--object-format={hashes}")
    with (repository / "objects/info/alternates").open("ab") as alternates:
        alternates.write(os.fsencode(git_path(clone, "objects")) + b"\n")
    if (shallow := git_path(clone, "shallow")).exists():
        with shallow.open("rb") as theirs, (repository / "shallow").open("ab") as ours:
            shutil.copyfileobj(theirs, ours)
    git("update-ref", f"refs/remotes/{short_hash(base)}/master", base)  # This marks it as upstream.
    git("read-tree", base)
    commit = base
    for change in changes:
        try:
            if change.diff:
                git("apply", "--cached", "--whitespace=nowarn", input=change.diff)
        except Refused as error:
            raise Refused(
                f'"{change.subject}" does not apply to commit {short_hash(base)}',
                detail=error.detail,
                hint="Use a clone that was made without --filter, or ask for the bundle again.",
            ) from None
        message = change.subject.encode(errors="replace") + b"\n"
        commit = git("commit-tree", "-p", commit, git("write-tree"), input=message)
    git("update-ref", f"refs/heads/rebuilt-{short_hash(commit)}", commit)
    return commit
