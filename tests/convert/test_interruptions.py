"""Whatever goes wrong: the old cluster is as it was, no new one starts, and a second run works."""

import errno
import os
import signal
import stat
import subprocess
import sys

import pytest
from judging import fingerprint, one_of, serve

from pagelab import PagelabError, Refused, Step, convert_cluster
from pagelab.base.accounts import server_account
from pagelab.convert.new_cluster import staging
from pagelab.storage.rewrite import Files

KILLED_AT = """
import os, signal, sys, pagelab
old, new, space, moment, number = sys.argv[1:]
def die(*_): os.kill(os.getpid(), int(number))
def progress(step):
    if getattr(step, "label", "").startswith(moment): die()
if moment == "rename": os.rename = die
pagelab.convert_cluster(old, new, block_size="4k", tablespaces={"far": space}, progress=progress)
"""


@pytest.fixture
def old(old_with, scratch):
    (scratch / "space").mkdir()
    server_account().give(scratch / "space")
    return old_with(
        f"create tablespace far location '{scratch}/space'",
        "create table t tablespace far as select g, point(g, g) p from generate_series(1, 9000) g",
        "create index on t (g); create index on t using gist (p)",
    )


def convert(old, scratch, **options):
    return convert_cluster(
        old, scratch / "new", block_size="4k", tablespaces={"far": scratch / "far"}, **options
    )


def assert_whole(scratch, bindir):
    with serve(bindir("4k"), scratch / "new") as server:
        assert one_of(server, "select count(*) from t") == 9000
    assert not list(scratch.rglob("*partial*"))


def test_after_a_kill(old, scratch, bindir):
    before = fingerprint(old, scratch / "space")
    for moment in ("Rewriting", "Rebuilding", "Syncing", "rename"):
        arguments = [old, scratch / "new", scratch / "far", moment, str(signal.SIGKILL.value)]
        assert subprocess.run([sys.executable, "-c", KILLED_AT, *arguments]).returncode == -signal.SIGKILL
        assert not (scratch / "new").exists()
        assert stat.S_IMODE((scratch / ".new.pagelab-partial").stat().st_mode) == 0o700
    convert(old, scratch)
    assert fingerprint(old, scratch / "space") == before
    assert_whole(scratch, bindir)


@pytest.mark.parametrize("calls", [[100], pytest.param([1, 4, 16, 64, 128], marks=pytest.mark.wide)])
def test_after_a_full_disk(old, scratch, monkeypatch, calls):
    for failing in calls:
        count, real = iter(range(1, 1 << 30)), os.pwrite

        def pwrite(*arguments, count=count, failing=failing, real=real):
            if next(count) == failing:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return real(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(os, "pwrite", pwrite)
            with pytest.raises(PagelabError, match="No space left"):
                convert(old, scratch)
        assert sorted(os.listdir(scratch)) == [".owner", "far", "old", "space"]
        assert os.listdir(scratch / "far") == []


def test_a_small_file_that_cannot_be_written_is_an_error_with_its_name(old, scratch, monkeypatch):
    write_whole = Files.write_whole

    def into_a_missing_directory(files, paths, *arguments):
        write_whole(files, [*paths[:-1], f"{scratch}/missing/1"] if paths else [], *arguments)

    monkeypatch.setattr(Files, "write_whole", into_a_missing_directory)
    with pytest.raises(PagelabError, match="missing/1"):
        convert(old, scratch)
    assert not (scratch / "new").exists()


def test_ctrl_c_a_second_run_and_a_server_on_the_old_cluster(old, scratch, bindir):
    def meddling(label, action):
        def progress(event):
            if isinstance(event, Step) and event.label.startswith(label):
                action()

        return progress

    def interrupt():
        with pytest.raises(Refused, match="another conversion is writing"):
            convert(old, scratch)
        raise KeyboardInterrupt

    def start_and_stop():
        with serve(bindir("8k"), old):
            pass

    with pytest.raises(KeyboardInterrupt):
        convert(old, scratch, progress=meddling("Rebuilding", interrupt))
    with pytest.raises(PagelabError, match="a server started on"):
        convert(old, scratch, progress=meddling("Syncing", start_and_stop))
    assert sorted(os.listdir(scratch)) == [".owner", "far", "old", "space"]


def test_a_mount_point_is_filled_from_within(old, scratch, bindir, monkeypatch):
    (scratch / "new").mkdir()
    monkeypatch.setattr(os.path, "ismount", lambda path: path == scratch / "new")
    real = os.rename

    def rename(source, target):
        if target.name == "PG_VERSION":
            raise SystemExit
        real(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "rename", rename)
        patch.setattr(staging, "_clear", lambda _: None)  # As a kill would.
        with pytest.raises(SystemExit):
            convert(old, scratch)
    assert (scratch / "new/global").exists()
    assert not (scratch / "new/PG_VERSION").exists()
    convert(old, scratch)
    assert_whole(scratch, bindir)


@pytest.mark.wide
def test_a_tablespace_in_use_is_not_taken_for_a_leftover(old, scratch):
    convert(old, scratch)
    (scratch / "new").rename(scratch / "in production")
    before = fingerprint(scratch / "far")
    with pytest.raises(Refused, match="already holds PG_"):
        convert(old, scratch)
    assert fingerprint(scratch / "far") == before
