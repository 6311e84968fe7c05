"""A source as a commit and diffs. git itself judges whether the tree that they give back is the same."""

import os
import shutil

import pytest

from pagelab.build.sources.provenance import SourceChange, local_history, source_names, uncommitted_diff
from pagelab.build.sources.rebuilt_commits import rebuild_commits
from pagelab.errors import Refused
from support import output_of


def git(directory, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    return output_of("git", *identity, *arguments, cwd=directory)


def commit(directory, subject):
    (directory / "src" / f"{subject}.c").write_text(f"{subject}\n")
    git(directory, "add", "--all")
    git(directory, "commit", "--quiet", "--message", subject)
    return git(directory, "rev-parse", "HEAD")


@pytest.fixture
def upstream(source, monkeypatch):
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    git(source, "init", "--quiet", "--initial-branch=master")
    for subject in ("gone", "edited", "unwatched", "script"):
        commit(source, subject)
    return source


@pytest.fixture
def clone(upstream, scratch):
    git(scratch, "clone", "--quiet", upstream, "my clone")
    return scratch / "my clone"


def test_a_working_tree_comes_back_exactly_and_is_only_read(upstream, clone, scratch):
    base = git(clone, "rev-parse", "HEAD")
    head = commit(clone, "local")
    (clone / "src/gone.c").unlink()
    (clone / "src/edited.c").write_bytes(b"dos\r\n\xe9 no end")
    (clone / "src/script.c").chmod(0o755)
    git(clone, "update-index", "--assume-unchanged", "src/unwatched.c")
    for name in ("src/unwatched.c", 'src/new "é" file.c', "src/staged.c", "notes.txt"):
        (clone / name).write_text("new\n")
    (clone / "src/empty.h").touch()
    git(clone, "add", "src/staged.c")
    for setting in ("diff.noprefix=true", "color.ui=always", "diff.external=false", "diff.context=0"):
        git(clone, "config", *setting.split("="))

    def times():
        return {path: path.stat().st_mtime_ns for path in clone.rglob("*")}

    before = times()
    history = local_history(clone, head, may_squash=True)
    changes = [*history.changes, SourceChange("rest", uncommitted_diff(clone, head, source_names(clone)[1]))]
    assert times() == before
    assert (history.upstream, [each.subject for each in history.changes]) == (base, ["local"])

    rebuilt = rebuild_commits(scratch / "one.git", upstream, base, changes)
    assert rebuild_commits(scratch / "two.git", upstream, base, changes) == rebuilt
    (clone / "notes.txt").unlink()
    git(clone, "update-index", "--no-assume-unchanged", "src/unwatched.c")
    git(clone, "add", "--all")
    assert git(scratch / "one.git", "rev-parse", f"{rebuilt}^{{tree}}") == git(clone, "write-tree")
    with pytest.raises(Refused, match='"local" does not apply'):
        rebuild_commits(scratch / "one.git", upstream, base, history.changes * 2)


def test_what_was_pushed_to_a_fork_is_not_upstream(clone):
    base = git(clone, "rev-parse", "HEAD")
    pushed = commit(clone, "pushed")
    git(clone, "update-ref", "refs/remotes/origin/feature", pushed)
    assert local_history(clone, pushed, may_squash=True)[:2] == (base, 1)

    git(clone, "update-ref", "refs/remotes/origin/master", pushed)
    assert local_history(clone, pushed, may_squash=True)[:2] == (pushed, 0)
    assert local_history(clone, pushed, base, may_squash=True)[:2] == (base, 1)
    git(clone, "remote", "add", "project", "https://git.postgresql.org/git/postgresql.git")
    git(clone, "update-ref", "refs/remotes/project/REL_18_STABLE", base)
    assert local_history(clone, pushed, may_squash=True)[:2] == (base, 1)


def test_a_merge_of_upstream_brings_none_of_its_changes(upstream, clone):
    base = git(clone, "rev-parse", "HEAD")
    commit(clone, "mine")
    newer = commit(upstream, "theirs")
    git(clone, "pull", "--quiet", "--no-rebase", "--no-edit")
    head = git(clone, "rev-parse", "HEAD")
    history = local_history(clone, head, may_squash=True)
    [change] = history.changes
    assert (history.upstream, b"mine.c" in change.diff, b"theirs.c" in change.diff) == (newer, True, False)
    assert local_history(clone, head, may_squash=False)[:2] == (base, 2)


def test_linked_worktrees_and_shallow_clones(upstream, clone, scratch):
    git(clone, "worktree", "add", "--quiet", "--detach", scratch / "linked")
    base = git(clone, "rev-parse", "HEAD")
    (scratch / "linked/src/edited.c").write_text("linked\n")
    change = SourceChange("edit", uncommitted_diff(scratch / "linked", base, []))
    git(scratch, "clone", "--quiet", "--depth=1", upstream.as_uri(), "shallow")
    for reader in ("linked", "shallow"):
        rebuilt = rebuild_commits(scratch / "private.git", scratch / reader, base, [change])
        assert git(scratch / "private.git", "show", f"{rebuilt}:src/edited.c") == "linked"
        assert git(scratch / "private.git", "log", "--format=%s", rebuilt).split()[:2] == ["edit", "script"]
        shutil.rmtree(scratch / "private.git")
