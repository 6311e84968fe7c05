"""Rounds on a real Dask cluster, all of it on loopback. PAGELAB_HOST makes one machine stand for several."""

import json
import os
import re
import signal
import socket
import sqlite3
import ssl
import subprocess
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import pytest
from distributed import Client

import pagelab as library
from pagelab.base.processes import start_process
from pagelab.errors import PagelabError, Refused
from pagelab.lab.rounds.remote.key import key_path, make_key, security
from pagelab.lab.rounds.remote.scheduler import connect
from support import PAGELAB, is_running, output_of, wait_until

# Each operation writes down its host and its backend, then waits while there is a file hold-HOST.
DIARY = """DO $$ BEGIN EXECUTE format('COPY (SELECT LIMIT 0) TO PROGRAM %L', format(
    'cd {lab}; echo ${{PAGELAB_HOST:-here}} %s >>diary; while [ -e hold-$PAGELAB_HOST ]; do sleep 0.05; done',
    pg_backend_pid())); END $$; SELECT current_setting('random_page_cost')::float AS cost"""


class Cluster:
    def __init__(self, lab, stack):
        self.lab, self.stack = lab, stack
        self.scheduler = self.start("scheduler", "--port", "0")
        self.address = re.search(r"tls://[\d.]+:\d+", self.scheduler.stdout.readline())[0]
        (lab / "diary").touch()
        (lab / "diary").chmod(0o666)
        (lab / "diary.sql").write_text(DIARY.format(lab=lab))

    def start(self, *arguments, **environment):
        process = start_process(
            [PAGELAB, "dask", *arguments],
            env=os.environ | {"DASK_TEMPORARY_DIRECTORY": str(self.lab)} | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.stack.callback(process.wait)
        self.stack.callback(process.kill)
        return process

    def worker(self, host, **environment):
        return self.start("worker", self.address, PAGELAB_HOST=host, **environment)

    def compare(self, installed, *options):
        words = [
            "compare",
            "name=a",
            "set.random_page_cost=5",
            "--base",
            installed,
            "--workload",
            "diary.sql",
        ]
        words += ["--metric", "cost", "--out", "run", "--scheduler", self.address, "--json", *options]
        process = start_process(
            [PAGELAB, *words],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        self.stack.callback(process.kill)
        return process

    def read(self, name):
        return (self.lab / name).read_text() if (self.lab / name).exists() else ""

    def backends(self, host):
        return [pid for name, pid in map(str.split, self.read("diary").splitlines()) if name == host]

    def hold(self, host):
        (self.lab / f"hold-{host}").touch()
        self.stack.callback(self.release, host)

    def release(self, host):
        (self.lab / f"hold-{host}").unlink(missing_ok=True)


@pytest.fixture
def key(scratch, monkeypatch):
    monkeypatch.setenv("PAGELAB_DASK_KEY", str(scratch / "key.pem"))
    make_key()
    return key_path()


@pytest.fixture
def cluster(lab, key):
    with ExitStack() as stack:
        yield Cluster(lab, stack)


def stored(query):
    with closing(sqlite3.connect("run/run.sqlite")) as connection:
        return connection.execute(query).fetchall()


def listening(process):
    lines = output_of("ss", "--listening", "--tcp", "--numeric", "--processes").splitlines()
    return [line.split()[3] for line in lines if f"pid={process.pid}," in line]


def test_each_node_has_one_port_and_only_the_key_opens_it(cluster, key, lab, pagelab):
    worker = cluster.worker("one")
    addresses = [cluster.address, re.search(r"tls://[\d.]+:\d+", worker.stdout.readline())[0]]
    assert [f"tls://{each}" for node in (cluster.scheduler, worker) for each in listening(node)] == addresses
    assert all(address.startswith("tls://127.0.0.1:") for address in addresses)
    with connect(cluster.address) as scheduler:
        assert scheduler.ask(addresses[1], os.getpid) == worker.pid

    other = {"PAGELAB_DASK_KEY": str(lab / "other.pem")}
    pagelab("dask", "key", env=other)
    assert "does not accept the key" in pagelab("dask", "worker", cluster.address, env=other, status=2).stderr

    def is_greeted(address, certificate):
        context = ssl.create_default_context(cafile=key)
        context.check_hostname = False
        if certificate:
            context.load_cert_chain(certificate)
        place = ("127.0.0.1", int(address.rpartition(":")[2]))
        with (
            suppress(ssl.SSLError, ConnectionError),
            context.wrap_socket(socket.create_connection(place)) as peer,
        ):
            return bool(peer.recv(1))
        return False

    for address in addresses:
        assert [is_greeted(address, each) for each in (key, lab / "other.pem", None)] == [True, False, False]

    cluster.scheduler.terminate()
    for node, status in ((cluster.scheduler, 128 + signal.SIGTERM), (worker, 0)):
        said = node.communicate()[0]
        assert (node.returncode, "Traceback" in said) == (status, False), said


def test_nothing_starts_without_a_private_key(scratch, pagelab, monkeypatch):
    key = scratch / "key.pem"
    monkeypatch.setenv("PAGELAB_DASK_KEY", str(key))
    scheduler = ["dask", "scheduler", "--port", "0"]
    assert "there is no key" in pagelab(*scheduler, status=2).stderr
    pagelab("dask", "key", umask=0)
    content = key.read_bytes()
    assert "already" in pagelab("dask", "key").stdout
    assert (key.read_bytes(), key.stat().st_mode & 0o777) == (content, 0o600)
    with socket.create_server(("127.0.0.1", 0)) as ours:
        port = ours.getsockname()[1]
        assert "not a TLS address" in pagelab("dask", "worker", f"tcp://127.0.0.1:{port}", status=2).stderr
        assert "already in use" in pagelab("dask", "scheduler", "--port", port, status=1).stderr
    key.write_bytes(content[:100])
    assert "cannot use the key" in pagelab(*scheduler, status=2).stderr
    key.chmod(0o644)
    assert "other users have access" in pagelab(*scheduler, status=2).stderr


@pytest.mark.wide
@pytest.mark.parametrize("host_goes_down", [False, True])
def test_a_failure_in_a_round_counts_unless_its_host_goes_down(cluster, installed, host_goes_down):
    cluster.hold("first")
    worker = cluster.worker("first")
    run = cluster.compare(installed, "--rounds", "3")
    [backend] = wait_until(lambda: cluster.backends("first"))
    os.kill(int(backend), signal.SIGTERM)
    cluster.release("first")
    if host_goes_down:
        wait_until(lambda: not is_running(backend))
        worker.terminate()
        cluster.worker("second")
    shown = json.loads(run.communicate()[0])
    assert (len(shown["results"]), len(shown["failures"])) == ((1, 0) if host_goes_down else (0, 1))


@pytest.mark.wide
def test_a_lost_workers_round_is_redone_once_elsewhere(cluster, installed):
    for host in ("lost", "kept"):
        cluster.hold(host)
    doomed = cluster.worker("lost")
    for _ in range(2):
        cluster.worker("kept")
    run = cluster.compare(installed, "--rounds", "3")
    [backend] = wait_until(lambda: cluster.backends("kept") and cluster.backends("lost"))
    assert len(cluster.backends("kept")) == 1  # Both hosts are in a round, and the second worker waits.
    doomed.kill()
    wait_until(lambda: not is_running(backend))
    cluster.release("kept")

    printed, said = run.communicate()
    assert (run.returncode, "will be redone" in said, "Traceback" in said) == (0, True, False), said
    shown = json.loads(printed)
    assert [(each["rounds"], round(each["change_percent"])) for each in shown["results"]] == [(3, 25)]
    assert [(each["name"], each["rounds"]) for each in shown["hosts"]] == [("kept", 3)]
    assert stored("SELECT * FROM hosts ORDER BY round") == [(number, "kept") for number in range(3)]
    assert len(set(cluster.backends("kept"))) == 2 * 3
    assert "on kept (3)" in library.format_run(library.read_run("run"))


@pytest.mark.wide
@pytest.mark.parametrize("stop", ["interrupt", "scheduler"])
def test_a_stopped_run_has_a_gap_and_goes_on_here(cluster, installed, lab_cache, pagelab, stop):
    cluster.hold("stuck")
    cluster.worker("stuck")
    run = cluster.compare(installed, "--rounds", "3")
    [backend] = wait_until(lambda: cluster.backends("stuck"))
    cluster.worker("free")
    wait_until(lambda: stored("SELECT round FROM rounds") == [(1,), (2,)])
    if stop == "interrupt":
        run.send_signal(signal.SIGINT)
        assert f"--scheduler {cluster.address}" in run.communicate()[1]
        assert (is_running(backend), list(lab_cache.glob("work/*"))) == (False, [])
    else:
        cluster.scheduler.kill()
        said = run.communicate()[1]
        assert (run.returncode, "is lost" in said, "Traceback" in said) == (1, True, False), said
        cluster.release("stuck")
    shown = json.loads(pagelab("run", "run", "--json").stdout)
    assert (shown["rounds"], [(each["name"], each["rounds"]) for each in shown["hosts"]]) == (
        3,
        [("free", 2)],
    )


@pytest.mark.wide
def test_a_host_builds_for_itself_and_one_that_cannot_is_left_out(cluster, repository, scratch):
    repository.commit("Slow", 10)
    repository.git("format-patch", "--output-directory=../v1", repository.first)
    arguments = [f"source=my repo@{repository.first}", "v1"]
    options = {"workloads": "cost.sql", "metric": "cost", "rounds": 3, "scheduler": cluster.address}
    cluster.worker("closed", PAGELAB_CACHE=str(scratch / "cost.sql"))
    with pytest.raises(PagelabError, match=r"no host can run(.|\n)*closed is left out"):
        library.series(*arguments, out="run", **options)

    cluster.worker("able", PAGELAB_HOME=str(scratch / "other-home"))

    with Client(cluster.address, security=security()) as client:
        client.wait_for_workers(2)
    run = library.series(*arguments, out="run", **options)
    assert (round(run.results[0].change_percent), [host.name for host in run.hosts]) == (10, ["able"])
    assert len(list(Path(scratch, "other-home/builds").iterdir())) == 2

    found = library.bisect("my repo", "main~1", "main", **options)
    assert ([each.subject for each in found.culprits], found.hosts[0].rounds) == (["Slow"], 9)


@pytest.mark.parametrize("address", ["", "nonsense://x", "tcp://127.0.0.1:port"])
def test_what_is_not_an_address_is_refused(compare, address):
    with pytest.raises(Refused, match="scheduler"):
        compare(scheduler=address)


@pytest.mark.wide
def test_a_port_where_nothing_listens_is_refused(compare, lab):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        with pytest.raises(Refused, match="no Dask scheduler answers"):
            compare(scheduler=f"tcp://127.0.0.1:{ours.getsockname()[1]}", out="run")
    assert not (lab / "run").exists()


def test_a_file_that_a_workload_copies_is_sent_to_the_host(cluster, lab, installed):
    (lab / "rows.txt").write_text("1\n" * 5 + f"{'0' * 9_000_000}7\n")
    cluster.worker("far")
    with (lab / "rows.txt").open() as rows:
        # This path leads to the file only in this process, so the host lacks it.
        (lab / "load.sql").write_text(
            "CREATE TEMP TABLE IF NOT EXISTS t (n text); TRUNCATE t;\n"
            f"\\copy t from /proc/self/fd/{rows.fileno()}\nSELECT sum(right(n, 1)::int) AS total FROM t"
        )
        options = {"workloads": "load.sql", "metric": "total", "rounds": 3, "scheduler": cluster.address}
        run = library.compare(installed, installed, **options)
    assert [(host.name, host.rounds) for host in run.hosts] == [("far", 3)]
    assert run.results[0].on_variant.value == 12
