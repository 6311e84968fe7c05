"""Clusters that are running, crashed or otherwise behind their WAL."""

import pytest

from pagelab.errors import PagelabError, Refused
from pagelab.server.private_server import Server
from pagelab.storage import inspect_cluster, open_cluster, scan_dead_items
from support.histories import SETTINGS, copy_cluster, patch_control


def approximate(path, name):
    inspection = inspect_cluster(open_cluster(path, approximate=True), database="postgres")
    assert not inspection.is_exact
    assert "approximate" in inspection.warnings[0]
    assert not any(one.damage for one in inspection.relations)
    [report] = [one for one in inspection.relations if one.name == name]
    return report.live_rows, report.pending_rows, report.dead_rows


def test_running_then_crashed(sample, scratch):
    path = sample.copy(scratch / "d")
    with Server(sample.bindir, path, SETTINGS) as server:
        with server.connect() as connection, server.connect() as other:
            connection.execute("create table fresh as select generate_series(1, 100) id")
            connection.execute("delete from fresh where id <= 10")
            other.execute("begin; insert into fresh select generate_series(1, 5)")
            connection.execute("checkpoint")
            connection.execute("drop table crowded")
            with pytest.raises(Refused, match=rf"(?s)a server is running.*{server.pid}.*--approximate"):
                open_cluster(path)
            assert approximate(path, "fresh") == (90, 5, 10)
            with pytest.raises(Refused, match="not shut down cleanly"):
                open_cluster(copy_cluster(path, scratch / "copy"))
        server.stop(immediate=True)
    with pytest.raises(Refused, match=r"(?s)not shut down cleanly.*--approximate"):
        open_cluster(path)
    assert approximate(path, "fresh") == (90, 5, 10)


def test_pages_written_since_the_checkpoint_count_as_committed(sample_of, scratch):
    sample = sample_of("4k")
    path = sample.copy(scratch / "d")
    with Server(sample.bindir, path, SETTINGS) as server, server.connect() as connection:
        connection.execute("create extension pg_buffercache")
        with server.connect() as locker:
            locker.execute("begin; select from far where id <= 20 for key share")
            connection.execute("update far set id = id where id <= 20; insert into far values (0)")
        connection.execute("select pg_buffercache_evict_relation('far')")
        assert approximate(path, "far") == (801, 0, 120)


@pytest.fixture(scope="module")
def copy(sample_of, module_scratch):
    return sample_of("4k").copy(module_scratch / "d")


def test_a_stopped_standby(copy, harm):
    harm.keep(copy / "global/pg_control")
    patch_control(copy, 16, 2)
    with pytest.raises(Refused, match="stopped standby"):
        open_cluster(copy)
    assert approximate(copy, "far") == (800, 0, 100)


@pytest.mark.parametrize("content", ["", "garbage", "1\n/elsewhere\n", "99999999999999999999\n", "1\n\0"])
def test_a_stale_pid_file_is_ignored(copy, content):
    (copy / "postmaster.pid").write_text(content)
    assert open_cluster(copy).is_exact
    (copy / "postmaster.pid").unlink()


def test_a_base_backup(copy):
    (copy / "backup_label").touch()
    with pytest.raises(Refused, match="base backup"):
        open_cluster(copy)
    (copy / "backup_label").unlink()


def test_a_server_that_starts_meanwhile_is_noticed(sample_of, scratch):
    sample = sample_of("4k")
    cluster = open_cluster(sample.copy(scratch / "d"))
    scan = scan_dead_items(cluster, cluster.find_relation("churn"))
    next(scan)
    with Server(sample.bindir, cluster.path, SETTINGS), pytest.raises(PagelabError, match="a server started"):
        list(scan)
