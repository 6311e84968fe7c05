"""Split a test's output into what each statement printed.

Every line that is not the script's own echo lands in some statement's output. So a wrong split can leave a
difference unexplained, but cannot hide one.
"""

import re
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest

from pagelab.regress.statements import ScriptStatement
from pagelab.text.sql_scanner import StatementReader, tokens

Lines = tuple[str, ...]

ENDS_EARLY = "(the output ends here)"

_COPIES_IN = re.compile(r"(?i)(?!\s*--).*\bfrom\s+std(in|out)\b")
_END_OF_DATA = "\\."
# This matches the lines for which echo is off, and the one after `\echo -n`, whose echo starts mid-line.
_NOT_ECHOED = re.compile(
    r"(?ms)^\\set ECHO (?!all)[^\n]*\n(.*?^\\set ECHO all)$|^\\q?echo -n [^\n]*\n([^\n]*)"
)
_STEP = re.compile(r"step ([^:]+): ")


@dataclass(frozen=True)
class OutputPair:
    statement: ScriptStatement
    expected: Lines
    actual: Lines


class Script:
    """A file that psql runs with its input echoed."""

    def __init__(self, text: str) -> None:
        self._lines = text.split("\n")
        data = set(_copy_data(self._lines))
        self._may_be_silent = data | set(_not_echoed(text))
        self.statements = list(_split(["" if at in data else line for at, line in enumerate(self._lines)]))

    def output_pairs(self, expected: str, actual: str) -> list[OutputPair]:
        statements = [statement for _, statement in self.statements]
        if expected == actual:
            return [OutputPair(statement, (), ()) for statement in statements]
        return list(map(OutputPair, statements, self._outputs(expected), self._outputs(actual)))

    def _outputs(self, transcript: str) -> list[Lines]:
        last_lines = [last for last, _ in self.statements]
        outputs: list[list[str]] = [[] for _ in self.statements]
        echoed, current = -1, outputs[0]
        for line in transcript.removesuffix("\n").split("\n"):
            if (number := self._echo_of(line, echoed + 1)) is None:
                current.append(line)
            else:
                echoed, current = number, outputs[min(bisect_left(last_lines, number), len(outputs) - 1)]
        remaining = range(echoed + 1, len(self._lines))
        if any(self._lines[at] for at in remaining if at not in self._may_be_silent):
            current.append(ENDS_EARLY)
        return list(map(tuple, outputs))

    def _echo_of(self, line: str, first: int) -> int | None:
        for number in range(first, len(self._lines) if line else 0):
            if self._lines[number] == line:
                return number
            if self._lines[number] and number not in self._may_be_silent:
                break
        return None


def _copy_data(lines: list[str]) -> Iterator[int]:
    """Yield the numbers of the lines that are COPY data.

    The scanner cannot tell, because tests also run COPY commands that fail and have no data. So each end
    marker closes the lines since the last COPY or marker before it.
    """
    start = None
    is_in_command = False
    for number, line in enumerate(lines):
        if line == _END_OF_DATA and start is not None:
            yield from range(start, number + 1)
            start, is_in_command = number + 1, False
        elif is_in_command or _COPIES_IN.match(line):
            start, is_in_command = number + 1, ";" not in line and not line.startswith("\\")


def _not_echoed(text: str) -> Iterator[int]:
    for match in _NOT_ECHOED.finditer(text):
        group = match.lastindex or 0
        first = text.count("\n", 0, match.start(group))
        yield from range(first, first + match[group].count("\n") + 1)


def _split(lines: list[str]) -> Iterator[tuple[int, ScriptStatement]]:
    """Yield each statement with the number of its last line, after which psql prints its output."""
    text = "\n".join(lines)
    line_ends = [match.start() for match in re.finditer(r"\n|\Z", text)]
    words: list[str] = []
    reader, start, last_line = StatementReader(), 0, None

    def statement(source: str) -> ScriptStatement:
        return ScriptStatement(source, bisect_left(line_ends, start) + 1, tuple(words))

    for token in tokens(text):
        if last_line is not None and token.position > line_ends[last_line]:
            yield last_line, statement(text[start : line_ends[last_line]])
            words, last_line = [], None
            reader.restart()
        start = start if words else token.position
        words.append(token.text.lower())
        if reader.add(token):
            last_line = bisect_left(line_ends, token.position)
    yield len(lines), statement(text[start:].rstrip())


def isolation_output_pairs(expected: str, actual: str) -> list[OutputPair]:
    """Pair the outputs step by step, or as a whole permutation if the steps themselves differ."""
    output_pairs = []
    line = 1
    permutations = _parts(expected, "starting "), _parts(actual, "starting ")
    for wanted, found in zip_longest(*permutations, fillvalue=""):
        steps = _parts(wanted, "step "), _parts(found, "step ")
        if _first_lines(steps[0]) != _first_lines(steps[1]):
            title = (wanted or found).partition("\n")[0]
            output_pairs.append(OutputPair(ScriptStatement(title, line, ()), _lines(wanted), _lines(found)))
        else:
            texts: dict[str, str] = {}
            for before, after in zip(*steps, strict=True):
                text = _step_text(before, texts)
                output_pairs.append(OutputPair(ScriptStatement.of(text, line), _lines(before), _lines(after)))
        line += wanted.count("\n")
    return output_pairs


def _parts(text: str, opening: str) -> list[str]:
    return re.split(f"(?m)^(?={opening})", text)


def _first_lines(parts: list[str]) -> list[str]:
    return [part.partition("\n")[0] for part in parts]


def _lines(text: str) -> Lines:
    return tuple(text.removesuffix("\n").split("\n")) if text else ()


def _step_text(step: str, earlier: dict[str, str]) -> str:
    """Return a step's SQL. A step that had to wait is printed again without it, so `earlier` keeps it."""
    if not (name := _STEP.match(step)):
        return ""
    if "<... completed>" not in step.partition("\n")[0]:
        sql = re.split(r" <waiting \.\.\.>|\n[^\n]*\n[-+]+\n|\n(?:\w+: )?[A-Z]+:  ", step[name.end() :])[0]
        earlier[name[1]] = sql.strip()
    return earlier.get(name[1], "")
