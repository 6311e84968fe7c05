"""Read the entries of a server's log, in any of its three formats."""

import csv
import json
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from pagelab.lab.study.workload import LogFormat
from pagelab.text.user_files import user_lines

TIME = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d(?:\.\d+)? (?:[A-Za-z]+|[-+]\d+)"
SEVERITY = r"(?P<severity>[A-Z]{3,9}\d?):  "
# A statement is logged as it starts, or with its duration as it ends. A duration alone follows the former.
STATEMENT = re.compile(
    r"(?:duration: (?P<milliseconds>[\d.]+) ms(?:  |$))?"
    r"(?:(?:statement: |execute (?!fetch from )(?P<name>.*?): )(?P<text>.*))?",
    re.DOTALL,
)

_IS_TIME = re.compile(rf"{TIME}|\d+\.\d+").fullmatch
_CSV_COLUMNS = (0, 5, 1, 2, 11, 13, 14, 19, 9)  # These and the keys are in the order of an entry's fields.
_JSON_KEYS = (
    "timestamp",
    "session_id",
    "user",
    "dbname",
    "error_severity",
    "message",
    "detail",
    "statement",
    "vxid",
)
_ESCAPES = {
    "m": ("time", TIME),
    "t": ("time", TIME),
    "n": ("time", r"\d+\.\d+"),
    "c": ("session", r"[0-9a-f]+\.[0-9a-f]+"),
    "p": ("pid", r"\d+"),
    "u": ("user", ".*?"),
    "d": ("database", ".*?"),
    "v": ("transaction", r"[-\d/]*"),
    "s": ("", TIME),
    "l": ("", r"\d+"),
    "e": ("", r"\w{5}"),
    "%": ("", "%"),
}
_LATER_PARTS = ("DETAIL", "HINT", "QUERY", "CONTEXT", "LOCATION", "STATEMENT", "BACKTRACE")


class Entry(NamedTuple):
    time: str
    session: str
    user: str
    database: str
    severity: str
    message: str
    detail: str = ""
    statement: str = ""  # The one that an error is about.
    transaction: str = ""  # Its virtual ID, such as 7/2. That ends in /0 between transactions.


def read_entries(path: Path, log_format: LogFormat, prefix: str) -> Iterator[Entry]:
    """Skip what is no entry: other programs write to the same file, and its last line may be unfinished."""
    with user_lines(path, "the log") as lines:
        if log_format == "stderr":
            entries = _from_stderr(lines, line_pattern(prefix))
        else:
            entries = _from_json(lines) if log_format == "jsonlog" else _from_csv(lines)
        yield from (entry for entry in entries if _IS_TIME(entry.time))


def format_of(head: str) -> LogFormat | None:
    """Recognise a log by its first lines."""
    if re.search(r'(?m)^\{ ?"timestamp": ?".*"error_severity"', head):
        return "jsonlog"
    if re.search(rf'(?m)^"?{TIME}"?,.*,"?[0-9a-f]+\.[0-9a-f]+"?,', head):
        return "csvlog"
    # A translated log must be recognised too. Taken for SQL, its private values would be shown and stored.
    severity = r"\bLOG:  |\d\d:\d\d:\d\d[^'\n]*\w ?:  "
    return "stderr" if re.search(rf"(?m)^(?![ \t]*--)[^'\n]*(?:{severity})", head) else None


def line_pattern(prefix: str) -> re.Pattern[str]:
    """Turn a log_line_prefix into the pattern of a line up to its message."""
    parts, ending, named = [], "", {""}
    for literal, padding, letter in re.findall(r"([^%]+)|%(-?\d*)(.)", prefix):
        name, pattern = _ESCAPES.get(letter, ("", ".*?"))
        if literal:
            parts.append(re.escape(literal))
        elif letter == "q":  # The lines of background processes have no more of the prefix.
            parts.append("(?:")
            ending += ")?"
        else:
            spaces = " *" if padding else ""
            parts.append(spaces + (pattern if name in named else f"(?P<{name}>{pattern})") + spaces)
            named.add(name)
    return re.compile(f"{''.join(parts)}{ending}{SEVERITY}(?:[0-9A-Z]{{5}}: )?")


def _from_csv(lines: Iterable[str]) -> Iterator[Entry]:
    csv.field_size_limit(sys.maxsize)
    last_column = max(_CSV_COLUMNS)
    rows = csv.reader(lines)
    while True:
        try:
            for row in rows:
                if len(row) > last_column:
                    yield Entry._make([row[column] for column in _CSV_COLUMNS])
            return
        except csv.Error:
            continue


def _from_json(lines: Iterable[str]) -> Iterator[Entry]:
    for line in lines:
        try:
            fields = json.loads(line)
        except ValueError:
            continue
        if isinstance(fields, dict):
            yield Entry._make([str(fields.get(key, "")) for key in _JSON_KEYS])


def _from_stderr(lines: Iterable[str], pattern: re.Pattern[str]) -> Iterator[Entry]:
    entry = None
    for fields, text in _whole_lines(lines, pattern):
        session, severity = fields.get("session") or fields.get("pid", ""), fields["severity"]
        if severity not in _LATER_PARTS:
            if entry:
                yield entry
            user, database = fields.get("user", ""), fields.get("database", "")
            entry = Entry(fields.get("time", ""), session, user, database, severity, text)
            entry = entry._replace(transaction=fields["transaction"]) if "transaction" in fields else entry
        elif entry and entry.session == session and severity == "DETAIL":
            entry = entry._replace(detail=text)
        elif entry and entry.session == session and severity == "STATEMENT":
            entry = entry._replace(statement=text)
    if entry:
        yield entry


def _whole_lines(lines: Iterable[str], pattern: re.Pattern[str]) -> Iterator[tuple[dict[str, str], str]]:
    """Yield the fields of each prefix and the text after it. A line that starts with a tab continues one."""
    match, parts = None, []
    for line in lines:
        if line.startswith("\t"):
            parts.append(line[1:])
            continue
        if match:
            yield match.groupdict(""), "".join(parts).rstrip("\r\n")
        match = pattern.match(line)
        parts = [line[match.end() :]] if match else []
    if match and parts[-1].endswith("\n"):
        yield match.groupdict(""), "".join(parts).rstrip("\r\n")
