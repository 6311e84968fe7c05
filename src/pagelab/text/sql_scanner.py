"""The one scanner of SQL text. It finds tokens, the ends of statements and the data of COPY, as psql does."""

import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Literal, NamedTuple

END_OF_DATA = (b"\\.\n", b"\\.\r\n")

_TOKEN = re.compile(
    r"""
      (?P<space>\s+|--[^\n\r]*)
    | (?P<comment>/\*)
    | (?P<quoted>[eE]'(?:[^'\\]|\\.|'')*+' | '[^']*+' | "[^"]*+"
        | (?P<tag>\$(?:[^\W\d]\w*)?\$).*?(?P=tag))
    | (?P<unclosed>[eE]?' | " | \$(?:[^\W\d]\w*)?\$)
    | (?P<word>\w[\w$]*)
    | (?P<command>\\(?![;:])(?:\\\n|[^\n])*)
    | (?P<other>::|\\?.)
    """,
    re.VERBOSE | re.DOTALL,
)
_COMMENT_MARK = re.compile(r"/\*|\*/")
_SENDS_QUERY = re.compile(r"\\(g|crosstabview|watch|parse|sendpipeline)")
_PSQL_COPY_IN = re.compile(r"\\copy\s.*\bfrom\s+stdin\b")
# A line with no comment, command or special quoting. Most lines of a dump made with --inserts are like this.
_PLAIN_LINE = re.compile(r"""(?:[^'"$\\;/-]++|(?<![eE])'[^']*+'|"[^"]*+"|-(?!-))*+(?P<end>;\s*)?""")
_ROWS_IN_A_PART = 100


class Token(NamedTuple):
    kind: str  # One of quoted, unclosed, word, command (a backslash command of psql or pgbench) and other.
    text: str
    position: int


class ScriptPart(NamedTuple):
    kind: Literal["sql", "command", "data"]  # A command is on the part's last line. Data belongs to a COPY.
    lines: list[bytes]


def tokens(text: str, position: int = 0) -> Iterator[Token]:
    """Yield all but spaces and comments. If a quote or comment is never closed, its opening comes last."""
    while match := _TOKEN.match(text, position):
        kind, token, end = match.lastgroup or "", match[0], match.end()
        if kind == "comment":
            depth = 0
            for mark in _COMMENT_MARK.finditer(text, position):
                depth, end = depth + (1 if mark[0] == "/*" else -1), mark.end()
                if depth == 0:
                    break
            else:
                kind, token = "unclosed", "/*" * depth
        if kind not in ("space", "comment"):
            yield Token(kind, token, position)
        if kind == "unclosed":
            return
        position = end


class StatementReader:
    """Collects tokens into statements. A semicolon inside parentheses or BEGIN ATOMIC does not end one."""

    def __init__(self) -> None:
        self.words: list[str] = []  # The tokens of the unfinished statement, in lower case.
        self._parentheses = self._blocks = 0

    def add(self, token: Token) -> list[str]:
        """Return the words of the statement that this token ends, or an empty list if it ends none."""
        words, word = self.words, token.text.lower()
        words.append(word)
        if word in ("(", ")"):
            self._parentheses = max(self._parentheses + (1 if word == "(" else -1), 0)
        elif word == "atomic" and words[-2:-1] == ["begin"]:
            self._blocks += 1
        elif self._blocks and word in ("case", "end") and words[-2] not in (".", "as"):
            self._blocks += 1 if word == "case" else -1
        elif (word == ";" and not self._parentheses and not self._blocks) or (
            token.kind == "command" and (len(words) == 1 or _SENDS_QUERY.match(word))
        ):
            self.restart()
            return words
        return []

    def restart(self, *words: str) -> None:
        self.words, self._parentheses, self._blocks = list(words), 0, 0


def script_parts(path: Path) -> Iterator[ScriptPart]:
    """Yield every line of a psql script, grouped into whole statements. The file may be of any size."""
    reader, unclosed = StatementReader(), ""
    group: list[bytes] = []
    with path.open("rb") as lines:
        for line in lines:
            group.append(line)
            # Repeating the opening of a quote or comment lets the scan continue inside it.
            text = unclosed + line.decode(errors="surrogateescape")
            unclosed, has_command, copies = "", False, 0
            is_insert = reader.words[0] == "insert" if reader.words else text.startswith("INSERT ")
            if is_insert and (plain := _PLAIN_LINE.fullmatch(text)):  # This is far quicker than tokens.
                reader.restart(*([] if plain["end"] else ["insert"]))
            else:
                for token in tokens(text):
                    unclosed = token.text if token.kind == "unclosed" else ""
                    has_command = token.kind == "command"
                    if not unclosed and (words := reader.add(token)) and _is_copy_from_stdin(words):
                        copies += 1
            if has_command or copies or not (reader.words or unclosed):
                yield ScriptPart("command" if has_command else "sql", group)
                group = []
            for _ in range(copies):
                yield from _copy_data(lines)
    yield ScriptPart("sql", group)


def _is_copy_from_stdin(words: list[str]) -> bool:
    return bool(_PSQL_COPY_IN.match(words[0])) or ("copy" in words and ("from", "stdin") in pairwise(words))


def _copy_data(lines: Iterator[bytes]) -> Iterator[ScriptPart]:
    rows: list[bytes] = []
    for row in lines:
        rows.append(row)
        if row in END_OF_DATA:
            break
        if len(rows) == _ROWS_IN_A_PART:
            yield ScriptPart("data", rows)
            rows = []
    yield ScriptPart("data", rows)
