"""What a cluster goes through after its writes: a VACUUM, a crash, and replay on a standby.

With `wal_consistency_checking`, recovery compares each page that it replays with the primary's, and stops at
a difference. So a page that the server would not have written that way does not pass unseen.
"""

import shlex
from dataclasses import replace

from differential.clusters import SUPERUSER, running
from differential.examination import examine
from differential.model import Question
from pagelab.base.accounts import server_account
from support import wait_until

CHECKED_WAL = ["-c", "wal_consistency_checking=all", "-c", "wal_keep_size=4GB"]


def vacuum_and_crash(server):
    with server.connect(SUPERUSER) as connection:
        connection.execute("vacuum (index_cleanup on)")
        connection.execute("create table flushed ()")  # A commit flushes the WAL of the VACUUM.
        [end] = connection.execute("select pg_current_wal_flush_lsn()").fetchone()
    server.crash()
    return end


def ask_indexes(server, pieces):
    def questions(piece):
        return [step for step in piece.steps if isinstance(step, Question) and step.index]

    return examine(server, [replace(piece, steps=questions(piece)) for piece in pieces])


def ask_standby(bindir, standby, primary, end, options, pieces):
    """Replay the primary's WAL on a copy from before its first start, promote that, and ask it."""
    (standby / "standby.signal").touch()
    server_account().give(standby / "standby.signal")
    restore = f"restore_command=cp {shlex.quote(str(primary))}/pg_wal/%f %p"
    with running(bindir, standby, [*options, "-c", restore]) as server:
        with server.connect(SUPERUSER) as connection:
            replayed = "select pg_last_wal_replay_lsn() >= %s::pg_lsn"
            wait_until(lambda: connection.execute(replayed, [end]).fetchone()[0])
            connection.execute("select pg_promote()")
        return ask_indexes(server, pieces)
