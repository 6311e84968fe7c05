"""Kills, restarts and a cut link. Whatever happens, one side at most takes writes, and none is lost."""

import itertools
import random
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psycopg
import pytest

from pagelab.base.accounts import server_account
from support import output_of, wait_until
from support.moving import Moving, PgBouncer, Writers

ONE_DATABASE = ("postgres",)


def assert_one_side_at_most(moving):
    """A side that stays open while the other is tried twice was open with it."""
    assert not all(moving.is_open(side) for side in ("source", "new", "source", "new"))


def run_dying_at_each_step(moving, command, *options):
    deaths = moving.scratch / "deaths"
    deaths.touch()
    while True:
        process = moving.launch(
            command, *options, program=(sys.executable, Path(__file__).with_name("dying.py"), deaths)
        )
        printed = process.communicate()
        if process.returncode == 0:
            break
        assert process.returncode == -signal.SIGKILL, printed
        assert_one_side_at_most(moving)
    return len(deaths.read_text().splitlines())


def test_a_kill_before_and_after_each_recorded_step(bindir, scratch):
    with Moving(bindir("8k"), scratch, databases=ONE_DATABASE) as moving:
        with Writers(moving) as writers:
            for command, least_deaths in (("start", 14), ("switch", 4), ("back", 4)):
                assert run_dying_at_each_step(moving, command) >= least_deaths
                writers.wait_for_more()
            assert run_dying_at_each_step(moving, "finish") >= 6
        writers.assert_all_on("source")
        assert [side for side, _ in itertools.groupby(writers.sides)] == ["source", "new", "source"]
        assert moving.leftovers("source") == []


@pytest.mark.parametrize("deaths", [3, 6, 9, pytest.param(12, marks=pytest.mark.wide)])
def test_abort_cleans_up_after_a_killed_start(bindir, scratch, deaths):
    with Moving(bindir("8k"), scratch, databases=ONE_DATABASE) as moving:
        (scratch / "deaths").touch()
        for _ in range(deaths):
            program = (sys.executable, Path(__file__).with_name("dying.py"), scratch / "deaths")
            moving.launch("start", program=program).communicate()
        assert moving.move("abort")["phase"] == "aborted"
        assert moving.leftovers("source") == []
        assert [path.name for path in (scratch / "new.move").iterdir()] == ["move.json"]


@pytest.mark.parametrize("kills", [6, pytest.param(50, marks=pytest.mark.wide)])
def test_kills_and_restarts_at_random_moments(bindir, scratch, kills):
    chance, done = random.Random(kills), 0
    with Moving(bindir("8k"), scratch) as moving:
        with Writers(moving) as writers:
            for command in itertools.chain(["start"], itertools.cycle(["switch", "back"])):
                for attempt in range(min(4, kills - done)):
                    process = moving.launch(command)
                    with suppress(subprocess.TimeoutExpired):
                        process.wait(chance.uniform(0.4, 4 if command == "start" else 2.5))
                        break
                    # A crash of the new server would empty the unlogged table, if that server had the writes.
                    is_following = command == "start"
                    if attempt == 1:
                        moving.restart_source()
                    elif attempt == 2 and is_following:
                        moving.crash_new()
                    else:
                        process.send_signal(chance.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGINT]))
                    assert "Traceback" not in process.communicate()[1]
                    assert_one_side_at_most(moving)
                    done += 1
                leader = moving.move(command)["leader"]
                writers.wait_for_more()
                if done >= kills and command != "start":
                    break
        writers.assert_all_on(leader)
        moving.move("finish")
        assert moving.leftovers(leader) == []


def test_a_switch_that_is_killed_in_the_pause_reopens_the_source_by_itself(bindir, scratch):
    with Moving(bindir("8k"), scratch, databases=ONE_DATABASE) as moving, PgBouncer(moving) as pooler:
        moving.move("start")
        with psycopg.connect(pooler.conninfo("postgres")) as slow_client:
            slow_client.execute("SELECT 1")  # The pause waits for this transaction.
            error = moving.move("switch", "--pgbouncer", pooler.conninfo(), "--max-pause=0.5s", status=1)
            assert "waiting for PgBouncer's clients" in error
            assert "The source takes writes, and the move goes on following" in error

            switch = moving.launch("switch", "--max-pause=1min")
            wait_until(lambda: pooler.log.read_text().count("PAUSE command") == 2)
            switch.kill()
            switch.communicate()
        wait_until(lambda: moving.move("status")["is_settled"])
        with psycopg.connect(pooler.conninfo("postgres")) as client:
            assert client.execute("SHOW block_size").fetchone() == ("8192",)


def test_a_switch_that_cannot_drain_in_time_reopens_the_source(bindir, scratch):
    with Moving(bindir("8k"), scratch, databases=ONE_DATABASE) as moving:
        moving.run("source", "ALTER ROLE postgres SET work_mem = '5MB'")
        settings = moving.run("source", "SELECT * FROM pg_db_role_setting")
        with Writers(moving) as writers:
            moving.move("start")
            assert "could not finish within" in moving.move("switch", "--max-pause=0.02s", status=1)
            assert moving.run("source", "SELECT * FROM pg_db_role_setting") == settings
            assert not moving.is_open("new")
            writers.wait_for_more()
            status = moving.move("status")
            assert (status["phase"], status["stopped_because"]) == ("following", None)
            moving.move("switch")
        writers.assert_all_on("new")


@pytest.fixture
def namespaces(scratch):
    """Two network namespaces that are linked only to each other."""
    names = [f"{scratch.name[-8:]}-{side}" for side in "ab"]
    for name in names:
        output_of("ip", "netns", "add", name)
    try:
        output_of(
            "ip", "-n", names[0], "link", "add", "wire", "type", "veth", "peer", "wire", "netns", names[1]
        )
        for number, name in enumerate(names, 1):
            output_of("ip", "-n", name, "address", "add", f"192.0.2.{number}/24", "dev", "wire")
            for link in ("wire", "lo"):
                output_of("ip", "-n", name, "link", "set", link, "up")
        yield names
    finally:
        for name in names:
            output_of("ip", "netns", "delete", name)


@pytest.mark.wide
def test_a_link_that_is_cut_in_the_pause(bindir, scratch, namespaces):
    moving, account = Moving(bindir("8k"), scratch, {"listen_addresses": "*"}), server_account()
    source_namespace, new_namespace = (f"--net=/run/netns/{name}" for name in namespaces)
    moving.source.wrapper = ("nsenter", source_namespace, f"-S{account.uid}", f"-G{account.gid}")
    moving.prefix, moving.address = ("nsenter", new_namespace), {"host": "192.0.2.1"}
    with moving:
        with Writers(moving) as writers:
            moving.move("start")
            with moving.connect("source") as witness:  # The fence ends it.
                switch = moving.launch("switch", "--max-pause=2s")
                with suppress(psycopg.OperationalError):
                    witness.execute("SELECT pg_sleep(100)")
            output_of("ip", "-n", namespaces[0], "link", "set", "wire", "down")
            printed = switch.communicate()
            assert switch.returncode == 1, printed
            assert not moving.is_open("source")
            time.sleep(1)
            output_of("ip", "-n", namespaces[0], "link", "set", "wire", "up")
            moving.move("switch")
            writers.wait_for_more()
            moving.move("back")
            writers.wait_for_more()
        writers.assert_all_on("source")
        moving.move("finish")
        assert moving.leftovers("source") == []
