"""Turn what a failing pgbench prints into one cause, with the line of the user's script."""

import re
from collections.abc import Sequence

from pagelab.lab.load.client import ConnectionLost, OperationFailed
from pagelab.text.sql_scanner import tokens
from pagelab.text.sql_scripts import Statement

SCRIPT_NAME = "script"  # The file of each script has this name, followed by its position in the mix.

_ERROR = re.compile(r"(?m)^pgbench: (?:error|fatal): (?!Run was aborted)(.*)")
_SYNTAX_ERROR = re.compile(rf"{SCRIPT_NAME}(?P<script>\d+):(?P<line>\d+): (?P<cause>.*)")
_ABORT = re.compile(
    r"client \d+ (?:script \d+ )?(?:aborted)?(?: in )?"
    r"(?:command (?P<command>\d+)(?: query \d+| \(\w+\) of script \d+)?)?[:;]? *(?P<cause>.*)"
)
_SCRIPT_NUMBER = re.compile(r"client \d+ (?:aborted in command \d+ \(\w+\) of )?script (\d+)")


def failure_of(printed: str, scripts: Sequence[Statement]) -> OperationFailed:
    kind = ConnectionLost if "the backend died" in printed else OperationFailed
    return kind(_cause_of_failure(printed, scripts))


def all_failed(server_log: str) -> OperationFailed:
    errors = re.findall(r"ERROR: +(.*)", server_log) or ["see the server's log"]
    return OperationFailed(f"every transaction failed: ERROR: {errors[-1]}")


def _cause_of_failure(printed: str, scripts: Sequence[Statement]) -> str:
    """Combine pgbench's first error with the number of the command in which a client gave up."""
    errors = _ERROR.findall(printed)
    if "unrecognized option '--max-tries" in printed:
        return "max_tries needs the pgbench of PostgreSQL 15 or later, and the baseline's is older"
    if not errors:
        return "pgbench failed: " + (printed.strip().splitlines() or ["it gave no reason"])[-1]
    if scripts and (syntax := _SYNTAX_ERROR.match(errors[0])):
        return f"{scripts[int(syntax['script'])].origin.place(int(syntax['line']))}: {syntax['cause']}"
    aborts = [found for error in errors if (found := _ABORT.match(error))]
    first = _ABORT.match(errors[0])
    cause = (first["cause"] if first else errors[0]).replace("ERROR:  ", "ERROR: ")
    numbers = [int(found[1]) for error in errors if (found := _SCRIPT_NUMBER.match(error))]
    if not scripts or (len(scripts) > 1 and not numbers):
        return cause
    script = scripts[numbers[0] if numbers else 0]
    if 'syntax error at or near ":"' in cause:
        cause += ". A variable that no \\set defines is sent to the server as it stands"
    starts = _command_starts(script)
    if not (aborts and aborts[0]["command"] and int(aborts[0]["command"]) < len(starts)):
        return f"{script.origin.file}: {cause}"
    within = re.search(r"(?m)^LINE (\d+):", printed) if cause.startswith("ERROR") else None
    position = starts[int(aborts[0]["command"])]
    line = script.count("\n", 0, position) + (int(within[1]) if within else 1)
    return f"{script.origin.place(line)}: {cause}"


def _command_starts(script: str) -> list[int]:
    """Return where each command begins, as pgbench counts them."""
    starts, is_in_sql, depth = [], False, 0
    for kind, token, position in tokens(script):
        depth = max(depth + (token == "(") - (token == ")"), 0)
        if kind == "command":
            is_in_sql = False
            if not re.match(r"\\[ga]set\b", token):  # These two belong to the SQL before them.
                starts.append(position)
            continue
        if not is_in_sql:  # Even a lone semicolon counts.
            starts.append(position)
        is_in_sql = token != ";" or depth > 0
    return starts
