"""Read postgresql.conf as the server does: includes are followed, and the last assignment wins."""

import os
import re

from pagelab.errors import Refused, unreadable

INCLUDES = ("include", "include_if_exists", "include_dir")

_MAX_INCLUDE_DEPTH = 10
_ASSIGNMENT = r"(?m)^[ \t]*([\w.$]+)[ \t]*=?[ \t]*(?:'((?:[^'\\\n]|\\.|'')*)'|([^\s#']+))"
_ESCAPES = {"b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t"}


def read_settings(path: str | os.PathLike[str]) -> dict[str, str]:
    """Return the settings by lower-case name. A missing file sets nothing, since the server reports it."""
    return _read(os.fspath(path), depth=0)


def quote_value(value: str) -> str:
    return "'" + value.replace("\\", "\\\\").replace("'", "''").replace("\n", "\\n") + "'"


def settings_text(settings: dict[str, str]) -> str:
    return "".join(f"{name} = {quote_value(value)}\n" for name, value in settings.items())


def parse_line(line: str) -> tuple[str, str]:
    """Return the lower-case name and the value that a line assigns, or two empty strings."""
    match = re.match(_ASSIGNMENT, line)
    return (match[1].lower(), match[3] or _unquote(match[2])) if match else ("", "")


def included_files(path: str, directive: str, value: str) -> list[str]:
    target = os.path.join(os.path.dirname(path), value)
    return _files_in(target) if directive == "include_dir" else [target]


def read_text(path: str, depth: int = 0) -> str | None:
    """Return a file's text, or None if it is missing. `depth` counts the includes that led to it."""
    if depth > _MAX_INCLUDE_DEPTH:
        raise Refused(f'"{path}" is included too deeply', hint="Look for a file that includes itself.")
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise unreadable(path, error) from None


def _read(path: str, depth: int) -> dict[str, str]:
    settings: dict[str, str] = {}
    for name, quoted, bare in re.findall(_ASSIGNMENT, read_text(path, depth) or ""):
        name, value = name.lower(), bare or _unquote(quoted)
        if name in INCLUDES:
            for included in included_files(path, name, value):
                settings |= _read(included, depth + 1)
        else:
            settings[name] = value
    return settings


def _files_in(directory: str) -> list[str]:
    names = sorted(os.listdir(directory)) if os.path.isdir(directory) else []
    paths = (os.path.join(directory, name) for name in names if name.endswith(".conf") and name[0] != ".")
    return [path for path in paths if not os.path.isdir(path)]


def _unquote(text: str) -> str:
    if "\\" not in text:
        return text.replace("''", "'")

    def unescape(match: re.Match[str]) -> str:
        octal, character = match.groups()
        if octal:
            return os.fsdecode(bytes([int(octal, 8) & 0xFF]))
        return _ESCAPES.get(character, character) if character else "'"

    return re.sub(r"\\([0-7]{1,3})|\\(.)|''", unescape, text)
