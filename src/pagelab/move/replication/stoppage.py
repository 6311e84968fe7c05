"""Finds out why the follower has stopped applying. Only its log has the server's own words."""

import re

from pagelab.base.units import MB
from pagelab.move.replication import subscription
from pagelab.move.sessions import Session
from pagelab.move.sides import Sides

# Without a logging collector the log is the backend's standard error. If that is a pipe, its size is 0.
_END_OF_LOG = """
    SELECT pg_read_binary_file(path, greatest(size - %(most)s, 0), least(size, %(most)s), true)
    FROM coalesce(pg_current_logfile(), '/proc/self/fd/2') path, pg_stat_file(path, true) WHERE size > 0
""".replace("%(most)s", str(MB))
# These find a message in a plain log, a csvlog and a jsonlog.
_ERROR = re.compile(
    r'ERROR:  (?:\w{5}: )?(.*)|,ERROR,\w{5},"((?:[^"]|"")*)"|"ERROR".*?"message":"((?:[^"\\]|\\.)*)"'
)
_FINISHED_AT = re.compile(r"\b[0-9A-F]{1,8}/[0-9A-F]{1,8}\b")
_TARGET = re.compile(r'target relation \W+([^"\\]+)')
NO_WORKER = "no worker is applying changes"
_EMPTY_PATH = " If a function names that, give the function a search_path on both sides."
_ABOUT_THE_LINK = re.compile("publisher|WAL stream|logical replication")


def stoppage(sides: Sides, database: str) -> str | None:
    """Return the cause, or None if changes are being applied."""
    move, follower, where = sides.move, sides.follower.session(database), f'In database "{database}"'
    slot = sides.leader.control.run(
        "SELECT wal_status FROM pg_replication_slots WHERE slot_name = %s", move.slot_name(database)
    )
    if slot in ([], [("lost",)]):
        why = "held more WAL than its bound, and was given up" if slot else "is gone"
        return f"{where}, the replication slot {why}. {sides.follower.title.capitalize()} cannot catch up."
    state = follower.run(
        "SELECT subid, subenabled, apply_error_count FROM pg_stat_subscription_stats"
        f" JOIN pg_subscription ON oid = subid WHERE subid = {subscription.OWN_SUBSCRIPTION}"
    )
    if not state or not state[0][1]:
        return f"{where}, the subscription is {'disabled' if state else 'gone'}."
    [(oid, _, error_count)] = state
    errors = _logged_errors(follower) if error_count or not subscription.worker_pid(follower) else []
    for message, rest in errors:
        context = re.search(rf'\bpg_{oid}\\?".*', rest)
        if context and (commit := _FINISHED_AT.search(context[0])):
            if follower.value("SELECT %s::pg_lsn < %s", commit[0], subscription.applied_position(follower)):
                break
            table = f" to table {target[1]}" if (target := _TARGET.search(context[0])) else ""
            advice = _EMPTY_PATH if "does not exist" in message else ""
            return f"{where}, a change{table} cannot be applied: {message}.{advice}"
    if subscription.worker_pid(follower):
        return None
    message = next((message for message, _ in errors if _ABOUT_THE_LINK.search(message)), "")
    return f"{where}, {NO_WORKER}. " + (
        f"The last error was: {message}." if message else f"See the log of {sides.follower.title}."
    )


def _logged_errors(session: Session) -> list[tuple[str, str]]:
    """Return each error's message and the text up to the next one, the latest first."""
    log = (session.value(_END_OF_LOG) or b"").decode(errors="replace")
    found = list(_ERROR.finditer(log))
    ends = [match.start() for match in found[1:]] + [len(log)]
    return [
        (re.sub(r'""|\\"', '"', match[1] or match[2] or match[3] or ""), log[match.end() : end])
        for match, end in zip(found, ends, strict=False)
    ][::-1]
