"""Words the check and the status of a move."""

import shlex
from collections.abc import Sequence

from pagelab.base.units import exact_size, format_seconds, format_size
from pagelab.move import TITLES, MoveCheck, MoveStatus
from pagelab.report.conversion import findings_text

_NEXT_COMMANDS = {
    "following": ("switch", "abort"),
    "switching": ("switch", "abort"),
    "switched": ("finish", "back"),
    "returning": ("back", "finish"),
    "returned": ("finish", "switch"),
    "finishing": ("finish",),
    "aborting": ("abort",),
}


def move_check_text(check: MoveCheck) -> str:
    count = len(check.blockers)
    verdict = f"{count:,} {'things block' if count > 1 else 'thing blocks'}" if count else "Nothing blocks"
    pages = "" if check.are_pages_checked else " No copy was taken, so the conversion was not checked."
    changes = (
        ["\n  ".join(["Until the move ends, the source would get:", *check.changes])] if check.changes else []
    )
    findings = [*findings_text("warning", check.warnings), *findings_text("blocker", check.blockers)]
    return "\n\n".join([*changes, *findings, f"{verdict} the move.{pages} Nothing was changed."])


def move_status_text(status: MoveStatus, pagelab: Sequence[str]) -> str:
    leader = TITLES[status.leader]
    writes = f"go to {leader}" if status.is_settled else f"go to {leader}, unless a switch has closed it"
    lines = {"phase": status.phase, "writes": writes}
    if status.socket_directory and not (
        status.phase in ("finished", "aborted") and status.leader == "source"
    ):
        lines["new server"] = f"port {status.port}, socket in {status.socket_directory}"
    if registered := status.debian_cluster:
        lines["Debian"] = f"cluster {registered}, configured in {registered.configuration}"
    if status.lag_bytes is not None:
        lines["lag"] = format_size(status.lag_bytes)
    if status.held_wal_bytes is not None:
        limit = exact_size(status.max_wal_bytes)
        lines["WAL held"] = f"{format_size(status.held_wal_bytes)} on {leader}, of at most {limit}"
    if status.compared_rows is not None:
        lines["compared"] = f"{status.compared_rows:,} rows"
    if status.pause_seconds is not None:
        lines["last pause"] = format_seconds(status.pause_seconds)
    if status.stopped_because:
        lines["stopped"] = status.stopped_because
    table = "\n".join(f"{name + ':':12}{value}" for name, value in lines.items())
    return f"{table}\n\n{_what_next(status, pagelab)}"


def _what_next(status: MoveStatus, pagelab: Sequence[str]) -> str:
    if status.phase in ("finished", "aborted") and status.leader == "new":
        return "The source stays closed. Stop it, and give the new server a base backup and standbys."
    if status.phase in ("finished", "aborted"):
        how = f":\n  {shlex.join(status.debian_cluster.drop_command())}" if status.debian_cluster else "."
        return f'The source is as it was. "{status.new}" is stopped and closed, and can be deleted{how}'
    names = [name for name in _NEXT_COMMANDS.get(status.phase, ()) if name != "back" or status.has_way_back]
    commands = [shlex.join([*pagelab, "move", name, str(status.new)]) for name in names or ("abort",)]
    lead = "Next:" if names else "Unless `move start` is still at work, run it again, or:"
    return "\n  ".join([lead, *commands])
