"""What real PostgreSQL says of a cluster. Nothing here reads a page."""

import hashlib
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import psycopg
import pytest

from pagelab import Refused, check_conversion, convert_cluster
from pagelab.base.accounts import server_account
from pagelab.base.processes import clean_environment, run_program
from pagelab.base.scratch import scratch_directory
from pagelab.server.private_server import Server
from support import wait_until
from support.histories import copy_cluster

DEBIAN_15 = Path("/usr/lib/postgresql/15/bin")
QUIET = {
    "allow_in_place_tablespaces": "on",
    "archive_mode": "off",
    "autovacuum": "off",
    "fsync": "off",
    "max_logical_replication_workers": 0,
}


def serve(bindir, directory, **settings):
    return Server(bindir, directory, QUIET | settings)


@contextmanager
def serving_copy(bindir, directory, **settings):
    """With the tablespaces inside the copy, so that the original's files stay as they are."""
    with scratch_directory(directory.parent) as scratch:
        copy = copy_cluster(directory, scratch / "witness", follow_links=True)
        with serve(bindir, copy, **settings) as server:
            yield server


def client(server, program, *arguments):
    address = ["-h", server.socket_directory, "-p", "5432", "-U", server.superuser]
    done = subprocess.run(
        [server.bindir / program, *address, *arguments], capture_output=True, env=clean_environment()
    )
    assert done.returncode == 0, (done.stdout[-2000:] + done.stderr).decode(errors="replace")
    return done.stdout


def dump(server):
    """All databases and roles, with each table's rows sorted."""
    text = client(server, "pg_dumpall", "--no-sync")
    text = re.sub(rb"(?m)^\\(un)?restrict .*\n|^-- Dumped .*\n| LOCATION '.*'(?=;$)", b"", text)
    # BRIN's ranges are scaled with the block size.
    text = re.sub(
        rb" WITH \(pages_per_range='\d+'\)|pages_per_range='\d+', |, pages_per_range='\d+'", b"", text
    )
    lines, rows = [], None
    for line in text.split(b"\n"):
        if rows is None:
            lines.append(line)
            rows = [] if line.endswith(b" FROM stdin;") else None
        elif line == b"\\.":
            lines, rows = lines + sorted(rows), None
        else:
            rows.append(line)
    return lines


def assert_same_dump(found, wanted):
    """pytest's own diff of two dumps would take minutes."""
    for number, (one, other) in enumerate(zip(found, wanted, strict=False)):
        assert one[:300] == other[:300], f"line {number}"
        assert hashlib.md5(one).digest() == hashlib.md5(other).digest(), f"line {number}: {one[:100]}"
    assert len(found) == len(wanted)


def one(connection, query, *values):
    return connection.execute(query, values or None).fetchone()[0]


def assert_sound(server, database="postgres"):
    """amcheck at its most thorough, and pg_visibility."""
    options = ["--install-missing", "--heapallindexed", "--parent-check", "--rootdescend", "-j2"]
    if int(one_of(server, "show server_version_num")) >= 170000:
        options.append("--checkunique")
    assert client(server, "pg_amcheck", *options, f'--database="{database}"') == b""
    with server.connect(database) as connection:
        connection.execute("create extension if not exists pg_visibility")
        wrong = connection.execute("""
            select relname from pg_class where relkind in ('r', 'm', 't') and relpersistence <> 't'
            and (exists (select from pg_check_visible(oid)) or exists (select from pg_check_frozen(oid)))""")
        assert wrong.fetchall() == []


def one_of(server, query, database="postgres"):
    with server.connect(database) as connection:
        return one(connection, query)


def assert_checksums(bindir, directory):
    assert "Bad checksums:  0" in run_program([bindir / "pg_checksums", "-c", directory], server_account())


def fingerprint(*directories):
    """Of every name, mode, time and byte."""
    files = (path for directory in directories for path in [directory, *directory.rglob("*")])
    return {
        path: (path.lstat().st_mode, path.lstat().st_mtime_ns, path.is_file() and hash(path.read_bytes()))
        for path in files
    }


def through_index(server, query, index, database="postgres", role=None):
    """Answer a query as a client would, and make sure that the index gave the answer."""
    with psycopg.connect(server.conninfo(database), user=role or server.superuser) as connection:
        connection.execute("set enable_seqscan = off")
        plan = "\n".join(line for [line] in connection.execute(f"explain {query}"))
        assert index in plan, plan
        return one(connection, query)


def blockers_of(old, new, **options):
    """The kind and relation of each blocker, after making sure that a check and a real run agree."""
    found = check_conversion(old, new, **options).blockers
    with pytest.raises(Refused) as refusal:
        convert_cluster(old, new, **options)
    assert set(refusal.value.blockers) <= set(found)
    assert not new.exists()
    return sorted((blocker.kind, blocker.relation) for blocker in found)


def checked_and_converted(old, new, **options):
    assert check_conversion(old, new, verify=True, **options).blockers == ()
    return convert_cluster(old, new, verify=True, **options)


def cancel_while_it_waits(server, statement, holder):
    """Leave concurrent DDL half done. It waits for the transaction in which `holder` has run."""
    with server.connect() as waiting, server.connect() as holding, server.connect() as watching:
        holding.execute(f"begin isolation level repeatable read; {holder}")
        with ThreadPoolExecutor(1) as pool:
            outcome = pool.submit(waiting.execute, statement)
            pid = waiting.info.backend_pid
            wait_until(lambda: one(watching, "select pg_blocking_pids(%s)", pid))
            watching.execute("select pg_cancel_backend(%s)", [pid])
            assert isinstance(outcome.exception(), psycopg.errors.QueryCanceled)
