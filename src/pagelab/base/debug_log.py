"""The debug log: every command and SQL statement that pagelab runs, with secrets left out."""

import logging
import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

_LOG = logging.getLogger("pagelab")
_MOST_CHARACTERS = 4000
_SECRET_NAME = r"[\w.-]*(?:password|passphrase|secret|token|[._]key)[\w.-]*"
_QUOTED = r"""[Ee]?'(?:[^'\\]|\\.|'')*'|\$(?P<tag>\w*)\$.*?\$(?P=tag)\$"""
# In each pattern, what follows the first group is the secret.
_SECRETS = [
    re.compile(pattern, re.IGNORECASE | re.DOTALL)
    for pattern in (
        rf"""(\b{_SECRET_NAME}['"]?\s*(?:=|,|\bto\b)?\s*)(?:{_QUOTED})""",
        rf"(\b{_SECRET_NAME}\s*=\s*)[^\s'\"&,*]+",
        r"(://[^/\s:@]*:)[^\s@]+(?=@)",
        r"(https?://)[^/\s:@]+(?=@)",
    )
]


def start_debug_log(*, to_stderr: bool, file: str | None) -> None:
    """A Python program can instead add its own handler to the logger "pagelab"."""
    handlers: list[logging.Handler] = [logging.StreamHandler()] if to_stderr else []
    if file:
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
        words = shlex.join(without_secrets(os.fsdecode(word)) for word in command)
        _LOG.debug("command: %s%s", words, f"  (in {directory})" if directory else "")


def log_statement(statement: str) -> None:
    if is_logging():
        _LOG.debug("statement: %s", without_secrets(statement)[:_MOST_CHARACTERS])


def without_secrets(text: str) -> str:
    for pattern in _SECRETS:
        text = pattern.sub(r"\1***", text)
    return text
