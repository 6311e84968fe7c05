"""Parse the errors that psql and pg_restore print, and report them with the line of the user's file."""

import re
from collections import deque
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from pagelab.errors import ServerFailed
from pagelab.lab.data.setup.file import SetupFile

# Each report starts a line with the program's name. psql adds the file and the line that it has reached.
_REPORT_START = re.compile(r"(?m)^(?:psql:(?:(.+?):(\d+):)?|pg_restore:) ")
_IS_ERROR = re.compile(r"ERROR|FATAL|PANIC|error: |server closed the connection")
_CLIENT_PREFIX = re.compile(r'error: (could not execute query: |COPY failed for table ".*?": (?=ERROR))?')
_STATEMENT_PREFIX = "STATEMENT:  "
_POSITION = re.compile(r"(?m)^LINE (\d+): ")
_COPY_ROW = re.compile(r"(?m)^CONTEXT:  COPY .*?, line (\d+)")
_NEWER_ARCHIVE = re.compile(r"unsupported version \(.*\) in file header")
_MOST_LINES, _MOST_COLUMNS = 8, 300


@dataclass(frozen=True)
class SetupError:
    text: str  # The message, and the lines of detail under it. Bytes that are not UTF-8 are escaped.
    statement: str = ""
    line: int = 0  # The last line of the statement or its data; 0 if there is no script.
    included_file: str = ""  # Empty if the line is in the setup file itself.

    @property
    def message(self) -> str:
        return self.text.partition("\n")[0].removeprefix("ERROR:  ")


def parse_errors(printed: str, script_name: str = "") -> list[SetupError]:
    """Return the errors in order, without notices. `script_name` is what psql calls the setup file."""
    errors: list[SetupError] = []
    pieces = _REPORT_START.split(printed)[1:]
    for file, line, text in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=True):
        if text.startswith(_STATEMENT_PREFIX) and errors:
            errors[-1] = replace(errors[-1], statement=text.removeprefix(_STATEMENT_PREFIX).rstrip())
        elif _IS_ERROR.match(text):
            text = text[prefix.end() :] if (prefix := _CLIENT_PREFIX.match(text)) else text
            included = file if file and file != script_name else ""
            errors.append(SetupError(text.rstrip(), "", int(line or 0), included))
    return errors


def failure_of(error: SetupError, setup: SetupFile) -> ServerFailed:
    """Build the exception. The server's error goes only in the detail, or it would be printed twice."""
    name = Path(error.included_file or setup.given).name
    script = Path(error.included_file or setup.readable)
    place = f'line {_line_at_fault(error, script)} of "{name}"' if error.line else f'"{name}"'
    # The server's own LINE counts from the start of the statement, which would contradict the file's line.
    text = _POSITION.sub(lambda match: " " * len(match[0]), error.text)
    text = text.encode(errors="surrogateescape").decode(errors="replace")
    lines = [line[:_MOST_COLUMNS] for line in text.split("\n")[:_MOST_LINES]]
    detail = re.sub(r"[\x00-\x08\x0b-\x1f\x7f]", "?", "\n".join(lines).replace("\r", ""))
    if _NEWER_ARCHIVE.match(detail):
        detail += "\nA newer pg_dump wrote it. Give the output of that release's `pg_restore -f FILE.sql`."
    return ServerFailed(f"the setup failed in {place}", detail=detail)


def _line_at_fault(error: SetupError, script: Path) -> int:
    """Find the line that the server points at, or else the statement's first. psql names only its last."""
    statement = error.statement.split("\n")
    if row := _COPY_ROW.search(error.text):
        end_of_command = _find_line(statement[-1:], script, error.line)
        has_data_here = end_of_command and end_of_command < error.line
        return min(end_of_command + int(row[1]), error.line) if has_data_here else error.line
    position = _POSITION.search(error.text)
    is_in_statement = position and "\nQUERY:  " not in error.text
    first = int(position[1]) - 1 if position and is_in_statement else 0
    return _find_line(statement[first:], script, error.line) or error.line


def _find_line(ending: list[str], script: Path, last_line: int) -> int:
    """Return the line where these last lines of a statement start, or 0 if psql's variables changed them.

    Counting lines would not do, because psql drops the empty ones before it sends a statement.
    """
    lines = [line.strip().encode(errors="surrogateescape") for line in ending]
    if not (lines and lines[0] and script.is_file()):
        return 0
    repeats = sum(lines[0] in line for line in lines)
    with script.open("rb") as file:
        numbered = enumerate(islice(file, last_line), 1)
        found = deque((number for number, line in numbered if lines[0] in line), maxlen=repeats)
    return found[0] if len(found) == repeats else 0
