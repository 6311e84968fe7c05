"""DDL that stops halfway. Each function returns an entry for a history."""

from concurrent.futures import ThreadPoolExecutor

import psycopg

from support import wait_until

HOLD_SNAPSHOT = "begin isolation level repeatable read; select 1"


def hold_lock(table, mode):
    return f"begin; lock table {table} in {mode} mode"


def cancelled(statement, obstacle):
    """Cancel `statement` at the point where it first has to wait for a session that has run `obstacle`."""

    def cancel(server):
        with server.connect() as holder, server.connect() as worker:
            holder.execute(obstacle)
            worker.execute("set lock_timeout = '10ms'")
            _require_error(psycopg.errors.LockNotAvailable, lambda: worker.execute(statement), statement)

    return cancel


def overtaken(statement, duplicate):
    """Run `duplicate` while `statement` builds a unique index over gated(), so that its validation fails.

    The index is then ready and refuses new duplicates, although its table holds one.
    """

    def overtake(server):
        with server.connect() as worker, ThreadPoolExecutor(1) as pool, server.connect() as holder:
            holder.execute("select pg_advisory_lock(1)")
            build = pool.submit(worker.execute, statement)
            waiters = "select 1 from pg_locks where locktype = 'advisory' and not granted"
            wait_until(lambda: build.done() or holder.execute(waiters).fetchone())
            holder.execute(duplicate)
            holder.execute("select pg_advisory_unlock(1)")
            _require_error(psycopg.errors.UniqueViolation, build.result, statement)

    return overtake


def _require_error(error, action, statement):
    try:
        action()
    except error:
        return
    raise AssertionError(f"this statement was meant to stop halfway, but it finished: {statement}")
