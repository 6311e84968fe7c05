import json
import os
import re
import shlex
import socket
import subprocess

import psycopg
import pytest

from pagelab.base.accounts import server_account
from support import IS_ROOT, PAGELAB, copy_build, output_of


def test_the_main_job(home, scratch, pagelab):
    directory = scratch / "Zoë's cluster"
    printed = dict(
        re.findall(
            r"(Connect|Stop): +(.*)", pagelab("initdb", directory, "--block-size", "4k", "--start").stdout
        )
    )
    psql = [*shlex.split(printed["Connect"]), "-XAtc"]
    assert output_of(*psql, "SHOW block_size") == "4096"
    assert (
        output_of(*psql, "SELECT DISTINCT auth_method FROM pg_hba_file_rules ORDER BY 1")
        == "peer\nscram-sha-256"
    )
    assert directory.stat().st_uid == server_account().uid != 0

    over_tcp = subprocess.run([*psql, "SELECT 1", "-w", "-h", "127.0.0.1"], capture_output=True, text=True)
    assert "no password supplied" in over_tcp.stderr
    pagelab("exec", "pg_ctl", "-D", directory, "-l", directory / "log", "restart", cwd="/")
    output_of(*shlex.split(printed["Stop"]))
    assert not (directory / "postmaster.pid").exists()


def test_a_taken_port_is_passed_over_and_options_reach_initdb(home, scratch, pagelab):
    options = ["-N", "-U", "the boss", "--wal-segsize=64", "--spec", "set.work_mem=5MB", "--start", "--json"]
    with socket.socket() as taken:
        taken.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        first = json.loads(pagelab("initdb", "-D", scratch / "a", *options).stdout)
        pagelab("exec", "pg_ctl", "-D", scratch / "a", "stop")
        taken.bind(("127.0.0.1", first["port"]))
        taken.listen()
        second = json.loads(pagelab("initdb", "-E", "UTF8", "b", *options, cwd=scratch).stdout)
    assert second["port"] != first["port"]
    query = "SELECT user, current_setting('wal_segment_size'), current_setting('work_mem')"
    assert output_of(*shlex.split(second["commands"]["connect"]), "-XAtc", query) == "the boss|64MB|5MB"


def test_an_existing_directory_is_left_alone(empty_home, scratch, pagelab):
    (scratch / "mine").touch()
    assert "not an empty directory" in pagelab("initdb", scratch, status=2).stderr
    assert "one data directory" in pagelab("initdb", "a", "b", status=2).stderr
    assert "Choose one of 1k" in pagelab("initdb", scratch / "c", "--block-size", "3k", status=2).stderr
    assert not empty_home.exists()


def test_a_failed_initdb_shows_why_and_leaves_nothing(home, scratch, pagelab):
    assert "no-such-locale" in pagelab("initdb", scratch / "c", "--locale=no-such-locale", status=1).stderr
    assert not (scratch / "c").exists()
    (scratch / "c").mkdir()
    pagelab("initdb", scratch / "c", "--locale=no-such-locale", status=1)
    assert ((scratch / "c").stat().st_uid, os.listdir(scratch / "c")) == (os.getuid(), [])


def test_a_place_that_the_server_cannot_use_is_explained(home, scratch, pagelab):
    (scratch / "closed").mkdir(mode=0o700 if IS_ROOT else 0o500)
    said = pagelab("initdb", scratch / "closed/deep/c", status=2).stderr
    assert (
        f'"{scratch}/closed" belongs to "root" and has mode 700' in said
        if IS_ROOT
        else "cannot write" in said
    )
    assert os.listdir(scratch / "closed") == []


def test_the_directorys_owner_runs_it_even_from_a_closed_directory(home, scratch, pagelab):
    (scratch / "closed").mkdir(mode=0o700)
    (scratch / "c").mkdir()
    owner = 65534 if IS_ROOT else os.getuid()
    os.chown(scratch / "c", owner, -1)
    made = pagelab("initdb", scratch / "c", "-N", "--start", "--json", cwd=scratch / "closed", umask=0o077)
    pid = (scratch / "c/postmaster.pid").read_text().split()[0]
    assert os.stat(f"/proc/{pid}").st_uid == owner
    assert output_of(*shlex.split(json.loads(made.stdout)["commands"]["connect"]), "-XAtc", "SELECT 1") == "1"
    assert pagelab("exec", "pg_ctl", "-D", scratch / "c", "stop", cwd=scratch / "closed").stderr == ""


@pytest.mark.parametrize(
    "program", [["initdb", "--block-size=4"], ["pg_ctl", "init", "-o", "--block-size 4k -N"]]
)
def test_drop_in_initdb_keeps_the_callers_locale(home, scratch, program):
    bare = {"PATH": os.environ["PATH"], "PAGELAB_HOME": str(home), "PGDATA": str(scratch / "c")}
    assert 'set to "SQL_ASCII"' in output_of(PAGELAB, "exec", *program, env=bare)
    assert re.search(r"Database block size: +4096", output_of(PAGELAB, "exec", "pg_controldata", env=bare))
    assert not re.search(r"(?m)^[^#].*trust", (scratch / "c/pg_hba.conf").read_text())


@pytest.mark.parametrize("option", ["--pwfile=<(cat secret)", "--pwfile secret", "--pwfile=/dev/stdin"])
def test_the_password_file_is_read_as_the_caller(home, scratch, option):
    (scratch / "secret").write_text("it's $ecret\nnot this line\n")
    (scratch / "secret").chmod(0o600)
    command = f"cat secret | {PAGELAB} initdb c -N -U boss -A scram-sha-256 --start --json {option}"
    made = json.loads(output_of("bash", "-c", command, cwd=scratch))
    address = {"host": made["socket_directory"], "port": made["port"], "user": "boss", "dbname": "postgres"}
    psycopg.connect(**address, password="it's $ecret").close()
    with pytest.raises(psycopg.OperationalError, match="password authentication failed"):
        psycopg.connect(**address, password="not this line")


def test_a_bad_password_file_is_refused_before_anything_is_built(empty_home, scratch, pagelab):
    assert "No such file" in pagelab("initdb", scratch / "c", "--pwfile", scratch / "none", status=2).stderr
    assert "is empty" in pagelab("initdb", scratch / "c", "--pwfile=/dev/null", status=2).stderr
    assert not empty_home.exists()


def test_the_build_that_is_reported_is_the_one_that_runs(home, build, scratch, pagelab):
    copy_build(build("4k"), home, "newer", minor=99, version="18.99")
    options = ["--block-size", "4k", "--pg", build("4k").version, "-N", "--start", "--json"]
    made = json.loads(pagelab("initdb", scratch / "c", *options).stdout)
    assert made["version"] == "18.99"
    assert (scratch / "c/postmaster.opts").read_text().startswith(f"{made['bindir']}/postgres ")
