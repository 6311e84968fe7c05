"""Recognize what must not be posted: passwords, connection strings, home directories and rows of data."""

import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePath

from pagelab.base.units import MB
from pagelab.errors import Refused
from pagelab.text.sql_copy import lift_inline_data

HIDDEN = "***"
LARGEST_SOURCE_FILE_BYTES = 1 * MB

_MOST_LITERAL_ROWS = 100
_VALUE = r"""(?:'(?:[^'\n]|'')*'|"[^"\n]*"|[^\s'",;]+)"""
_SECRET_NAME = r"[\w.]*(?:password|passwd|passphrase|secret|conninfo|(?:api|access|private)_?key|_token)"
_CONNINFO_PAIR = (
    r"(?:host|hostaddr|port|dbname|user|password|passfile|service|ssl\w+)=(?:''[^']*''|[^\s'\"]+)"
)
# The group `secret` of each is what a report hides.
_SECRETS = {
    "a connection string": re.compile(
        rf"(?P<secret>\bpostgres(?:ql)?://[^\s'\"]+|\b{_CONNINFO_PAIR}(?: +{_CONNINFO_PAIR})+"
        r"|(?<=')(?:host|hostaddr|dbname|service)=[^\s']+(?='))"
    ),
    "a password": re.compile(r"(?i)\bpassword\s+E?(?P<secret>'(?:[^'\n]|'')+'|\$(\w*)\$.*?\$\2\$)"),
    "a password in an address": re.compile(r"://(?P<secret>[^\s/@:]+:[^\s/@]+|[\w-]{20,})@"),
    "a password or a key": re.compile(
        rf"(?i)(?<![\w.]){_SECRET_NAME}(?:=(?!=)|(?:\s*=\s*|\s+TO\s+|',\s*)(?=['\"]))(?P<secret>{_VALUE})"
    ),
    "a private key": re.compile(r"(?s)-----BEGIN [A-Z ]*PRIVATE KEY-----(?P<secret>[^-]*)"),
}
_DUMP = re.compile(r"(?m)^\+?-- PostgreSQL database (cluster )?dump\r?$")
_DATA_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".log", ".out", ".dump", ".backup", ".copy", ".data")
_ROW = re.compile(r"(?i)\bVALUES\s*\(|\)\s*,\s*\(\s*(?:[-\d']|NULL\b)")


def without_secrets(text: str) -> str:
    def hide(match: re.Match[str]) -> str:
        quote = match["secret"][:1] if match["secret"][:1] in ("'", '"') else ""
        before, after = text[match.start() : match.start("secret")], text[match.end("secret") : match.end()]
        return f"{before}{quote}{HIDDEN}{quote}{after}"

    for pattern in _SECRETS.values():
        text = pattern.sub(hide, text)
    return text


def shown_setting(name: str, value: str) -> str:
    return HIDDEN if value and re.fullmatch(_SECRET_NAME, name) else without_secrets(value)


def private_parts(text: str, *, is_diff: bool = False) -> Iterator[tuple[int, str]]:
    """Yield the number of each line that seems private, and what it has. Only a diff's new lines count."""
    patterns = _SECRETS | {"a path in a home directory": _home_path(), "a dump": _DUMP}
    for number, line in enumerate(text.split("\n"), 1):
        if is_diff and line == "GIT binary patch":
            yield number, "a binary file, which cannot be checked"
        elif not is_diff or line.startswith("+"):
            yield from [(number, kind) for kind, pattern in patterns.items() if pattern.search(line)][:1]


def _home_path() -> re.Pattern[str]:
    own = os.path.expanduser("~").rstrip("/")
    homes = "|".join(["/home/[\\w.-]+", "/Users/[\\w.-]+", *([re.escape(own)] if own else [])])
    return re.compile(rf"(?:(?<![\w./-])|(?<=-[ILBF]))(?:{homes})(?![\w-])")


def data_in(sql: str) -> str:
    """Say what kind of data a script holds, or return "" if it has only the statements that make its data."""
    if _DUMP.search(sql):
        return "is a dump"
    try:
        has_copy_data = bool(lift_inline_data(sql, "")[1])
    except Refused:
        has_copy_data = True
    if has_copy_data:
        return "holds the data of a COPY"
    return f"holds over {_MOST_LITERAL_ROWS} rows" if len(_ROW.findall(sql)) > _MOST_LITERAL_ROWS else ""


def looks_like_source(directory: Path, name: str) -> bool:
    """Judge a file that git does not track. It may as well be a core file, a dump or somebody's .env."""
    path = directory / name
    if is_hidden(name) or path.suffix.lower() in _DATA_SUFFIXES or path.is_symlink():
        return False
    if path.stat().st_size > LARGEST_SOURCE_FILE_BYTES or b"\0" in (content := path.read_bytes()):
        return False
    text = content.decode(errors="replace")
    is_script = path.suffix.lower() in (".sql", ".psql") and "--" not in path.name  # Not an extension's own.
    if (
        is_script and path.parent.name != "sql" and _ROW.search(text)
    ):  # Only a regression test's rows are public.
        return False
    return not (data_in(text) if is_script else _DUMP.search(text))


def is_hidden(name: str) -> bool:
    return any(part.startswith(".") for part in PurePath(name).parts)
