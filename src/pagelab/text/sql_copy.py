"""Find the data of a workload's COPY statements: in the lines after them, or in the file of a \\copy."""

import functools
import hashlib
import os
import re
from pathlib import Path
from typing import NamedTuple

from pagelab.base.files import file_sha256
from pagelab.errors import Refused
from pagelab.text.sql_scanner import StatementReader, Token, tokens

_COPY_COMMAND = re.compile(r"\\copy(?![^\s(\"])", re.IGNORECASE)
_FILE_NAME = re.compile(r"\s*(?:'(?P<quoted>(?:[^']|'')*+)'|(?P<bare>[^\s;']+))")
_END_OF_DATA = re.compile(r"(?m)^[ \t]*\\\.[ \t]*$")
_LOOKS_LIKE_SQL = re.compile(
    r"(?im)^ *(?:\\copy |(?:alter|analyze|begin|call|commit|copy|create|delete|do|drop|end|insert|rollback"
    r"|select|set|table|truncate|update|vacuum|with)\b[^\t;]*;\s*?(?:--.*)?$)"
)
_SYNTAX_HINT = "Write it on one line, like: \\copy orders (id, note) from 'orders.csv' (FORMAT csv)"


class InlineData(NamedTuple):
    rows: bytes
    first_line: int

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.rows).hexdigest()


class DataFile(NamedTuple):
    path: str
    sha256: str  # It is empty if an earlier \copy of the workload writes the file.


class CopyCommand(NamedTuple):
    """A \\copy, taken apart."""

    sql: str  # The COPY statement that the server gets.
    is_from: bool
    file: str  # It is empty for stdin and stdout.


def is_copy_command(token: Token) -> bool:
    return token.kind == "command" and bool(_COPY_COMMAND.match(token.text))


def parse_copy_command(command: str, place: str) -> CopyCommand:
    text = command[len("\\copy") :]
    direction = _direction(text)
    name = direction and _FILE_NAME.match(text, direction.position + len(direction.text))
    if not direction or not name or not text[: direction.position].strip() or name["quoted"] == "":
        raise Refused(f"the \\copy in {place} cannot be read", hint=_SYNTAX_HINT)
    is_from, keyword = direction.text.lower() == "from", (name["bare"] or "").lower()
    if keyword == "program" or (is_from and keyword in ("pstdin", "pstdout")):
        raise Refused(
            f"the \\copy in {place} uses {keyword}, which a workload cannot",
            detail="Every side must get the same data each time, and only the server may work on the clock.",
            hint="Copy from or to a file. A file to be read may be compressed.",
        )
    options = [token for token in tokens(text[name.end() :]) if token.text != ";"]
    if options and options[-1].kind == "unclosed":
        raise Refused(f"the \\copy in {place} has an unclosed {options[-1].text}", hint=_SYNTAX_HINT)
    end = name.end() + (options[-1].position + len(options[-1].text) if options else 0)
    target = "FROM STDIN" if is_from else "TO STDOUT"
    sql = f"COPY {text[: direction.position].strip()} {target} {text[name.end() : end].strip()}".strip()
    is_stream = keyword in ("stdin", "stdout", "pstdin", "pstdout")
    return CopyCommand(sql, is_from, "" if is_stream else name["bare"] or name["quoted"].replace("''", "'"))


def copies_from_client(statement: str) -> bool:
    """Return whether this is an SQL statement that makes the server wait for data."""
    if statement[:4].lower() != "copy" or not (direction := _direction(statement)):
        return False
    source = next(tokens(statement[direction.position + len(direction.text) :]), None)
    return direction.text.lower() == "from" and bool(source and source.text.lower() in ("stdin", "stdout"))


def _direction(text: str) -> Token | None:
    """Return the FROM or TO of a COPY. A query or a list of columns before it is in parentheses."""
    depth, previous = 0, ""
    for token in tokens(text):
        depth += {"(": 1, ")": -1}.get(token.text, 0)
        if depth == 0 and previous != "." and token.text.lower() in ("from", "to"):
            return token
        previous = token.text
    return None


def lift_inline_data(text: str, subject: str) -> tuple[str, list[InlineData]]:
    """Return the text with empty lines in place of the data, which is no SQL, and each COPY's data."""
    blocks: list[InlineData] = []
    position = end = 0
    while position := _end_of_next_copy(text, position, subject):
        # Two COPY statements on one line take their data one after the other.
        start = max(text.find("\n", position) + 1 or len(text), end + 1 if blocks else 0)
        line = text.count("\n", 0, start) + 1
        if mark := _END_OF_DATA.search(text, start):
            rows, end = text[start : mark.start()], mark.end()
        else:
            place = f"line {text.count(chr(10), 0, position) + 1} of {subject}"
            rows, end = _rows_to_the_end(text[start:], line, place), len(text)
        blocks.append(InlineData(rows.encode(), line))
        line_ends = text.count("\n", start, end)
        text, end = text[:start] + "\n" * line_ends + text[end:], start + line_ends
    return text, blocks


def _end_of_next_copy(text: str, position: int, subject: str) -> int:
    """Return the position after the next COPY that takes inline data, or 0 if there is none."""
    reader, start = StatementReader(), position
    for token in tokens(text, position):
        start = start if reader.words else token.position
        if is_copy_command(token):
            line = text.count("\n", 0, token.position) + 1
            command = parse_copy_command(token.text, f"line {line} of {subject}")
            if command.is_from and not command.file:
                return token.position + len(token.text)
        if reader.add(token) and copies_from_client(text[start : token.position]):
            return token.position + len(token.text)
    return 0


def _rows_to_the_end(rest: str, first_line: int, place: str) -> str:
    """Without a closing \\. the data ends with the file. Any SQL there would be loaded as rows."""
    if not rest.strip():
        raise no_data(place)
    if sql := _LOOKS_LIKE_SQL.search(rest):
        line = first_line + rest.count("\n", 0, sql.start())
        raise Refused(
            f"the data of the COPY in {place} has no end",
            detail=f"Line {line} looks like SQL, but would be loaded as a row.",
            hint="Put a line with only \\. after the last row.",
        )
    return rest.rstrip("\n") + "\n"


def no_data(place: str) -> Refused:
    return Refused(
        f"the COPY in {place} has no data",
        hint="End the statement with a semicolon, put the rows on the next lines, and close them with \\.",
    )


def data_path(name: str, workload_file: str) -> Path:
    return Path(os.path.normpath(Path(workload_file).absolute().parent / os.path.expanduser(name)))


def data_file(path: Path, place: str) -> DataFile:
    try:
        if path.exists() and not path.is_file():
            raise Refused(
                f'the \\copy in {place} reads "{path}", which is not a regular file',
                hint="It is read many times, so save the data in a file.",
            )
        return DataFile(str(path), current_sha256(path))
    except OSError as error:
        raise Refused(
            f'the \\copy in {place} cannot read "{path}"',
            detail=f"{error.strerror}.",
            hint="A relative path starts in the directory of the workload file.",
        ) from None


def current_sha256(path: Path) -> str:
    """Return the digest of a file, which is read again only if it has been written to."""
    status = path.stat()
    return _sha256(path, status.st_ino, status.st_size, status.st_ctime_ns)


@functools.cache
def _sha256(path: Path, *_version: int) -> str:
    return file_sha256(path)
