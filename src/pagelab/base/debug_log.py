"""The debug log: every command and SQL statement that pagelab runs, with secrets left out."""

import logging
import os
import re
import shlex
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

_LOG = logging.getLogger("pagelab")
_MOST_CHARACTERS = 4000
_PASSWORD = r"pass(?:word|wd|phrase)\w*"
_OTHER_SECRET = r"(?:secret|token|[._-]key)[\w.-]*"
# A secret may begin where one of these ends. Where the secret ends depends on the quoting of SQL, libpq and
# the shell, one inside another, so all the rest of the statement or argument is hidden with it.
_BEFORE_A_SECRET = (
    r"://[^/\s:]*:(?=.*@)",
    r"https?://(?=[^/\s]*@)",
    rf"{_PASSWORD}\W(?=.)",
    rf"""{_OTHER_SECRET}['"]?\s*(?:=|\bto\b|,?\s*(?=E?'|\$\w*\$))""",
)
_SECRET_OPTION = re.compile(rf"-[\w-]*(?:{_PASSWORD}|{_OTHER_SECRET})", re.IGNORECASE)


def start_debug_log(*, to_stderr: bool, file: str | None) -> None:
    """Start logging. A Python program can instead add its own handler to the logger "pagelab"."""
    handlers: list[logging.Handler] = [logging.StreamHandler()] if to_stderr else []
    if file:
        os.environ["PAGELAB_LOG"] = os.path.abspath(file)  # A child may run in another directory.
        descriptor = os.open(file, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        handlers.append(logging.StreamHandler(open(descriptor, "a", errors="backslashreplace")))  # noqa: SIM115
    for handler in handlers:
        handler.setFormatter(logging.Formatter("%(asctime)s [%(process)d] %(message)s"))
        _LOG.addHandler(handler)
    _LOG.setLevel(logging.DEBUG)


def is_logging() -> bool:
    return _LOG.isEnabledFor(logging.DEBUG)


def log_command(command: Sequence[str | bytes | Path], directory: object = None) -> None:
    if is_logging():
        words = ["", *map(os.fsdecode, command)]
        shown = (
            "***" if _SECRET_OPTION.fullmatch(before) else without_secrets(word)
            for before, word in pairwise(words)
        )
        _LOG.debug("command: %s%s", shlex.join(shown), f"  (in {directory})" if directory else "")


def log_statement(statement: str) -> None:
    if is_logging():
        _LOG.debug("statement: %s", without_secrets(statement)[:_MOST_CHARACTERS])


def without_secrets(text: str) -> str:
    match = re.search("|".join(_BEFORE_A_SECRET), text, re.IGNORECASE | re.DOTALL)
    return text[: match.end()] + "***" if match else text
