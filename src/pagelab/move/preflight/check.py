"""`move check`: the blockers of replication, and those that converting a copy of the source meets."""

from dataclasses import dataclass
from typing import Unpack

from pagelab.base.accounts import StrPath
from pagelab.base.scratch import place_for_servers, scratch_directory
from pagelab.convert import Blocked, Finding, check_conversion, in_order
from pagelab.move.copying.copy import make_copy
from pagelab.move.preflight.blockers import findings
from pagelab.move.preflight.plan import Plan
from pagelab.move.preflight.request import MoveOptions, make_request
from pagelab.move.preflight.source import opened_source
from pagelab.move.sessions import worded_errors
from pagelab.progress import Progress, reporting_to

_PREVENT_A_COPY = ("rights", "disk-space")


@dataclass(frozen=True)
class MoveCheck:
    blockers: tuple[Finding, ...]
    warnings: tuple[Finding, ...] = ()
    changes: tuple[str, ...] = ()  # What `move start` would create or change on the source.
    are_pages_checked: bool = False


def check_move(
    conninfo: str,
    new: StrPath | None = None,
    *,
    quick: bool = False,
    progress: Progress | None = None,
    **options: Unpack[MoveOptions],
) -> MoveCheck:
    """List what blocks a move, and change nothing. With `quick`, take no copy, and so check no page."""
    request = make_request(new, options)
    try:
        with (
            reporting_to(progress),
            worded_errors("the source could not be checked", "Nothing was changed."),
            opened_source(conninfo) as source,
        ):
            plan = Plan(request, source)
            plan.check_debian_cluster()
            blockers, warnings = findings(plan)
            changes = tuple(plan.changes())
            copies = not quick and not any(one.kind in _PREVENT_A_COPY for one in blockers)
            if copies:
                more_blockers, more_warnings = _conversion_findings(plan)
                blockers, warnings = [*blockers, *more_blockers], [*warnings, *more_warnings]
    except Blocked as blocked:
        return MoveCheck(blocked.blockers)
    return MoveCheck(in_order(blockers), in_order(warnings), changes, copies)


def _conversion_findings(plan: Plan) -> tuple[list[Finding], list[Finding]]:
    new = plan.request.new
    with scratch_directory(place_for_servers(new.parent if new else None)) as scratch:
        try:
            found = check_conversion(make_copy(plan, scratch).directory, new, **plan.conversion)
        except Blocked as blocked:
            return list(blocked.blockers), []
    # The conversion would name the copy's directory for a tablespace that has no new place.
    blockers = [one for one in found.blockers if not one.reason.endswith("needs a new place")]
    return blockers, list(found.warnings)
