"""Wrap commands and SQL for a mail, so that they mean the same when they are pasted."""

import re
import shlex
from collections.abc import Iterator, Sequence
from typing import Literal

from rich.cells import cell_len

from pagelab.report.tables.table import MAIL_WIDTH, printable
from pagelab.text.sql_scanner import tokens

_CONTINUED = " \\"
# The scanner splits these further than the server does: numbers, operators, variables and B'01'.
_JOINED = re.compile(r"""\d*\.?\d+(?:[eE][-+]?\d+)?|[-+*/<>=~!@#%^&|`?:]{2,}|[:$]\w|\w&?['"]""")
_Context = Literal["code", "comment", "command", "string", "escape", "name"]


def wrapped_command(words: Sequence[str]) -> str:
    """Continue lines with backslashes. A word that is too long goes on at the very start of the next line."""
    room, lines, line = MAIL_WIDTH - len(_CONTINUED), [], ""
    for word, following in zip(words, [*words[1:], ""], strict=True):
        quoted = _quoted(word)
        # An option stays with its value if a line has room for both.
        pair = f"{quoted} {_quoted(following)}" if word.startswith("--") and following[:1] != "-" else quoted
        needed = cell_len(pair if cell_len(pair) + 2 <= room else quoted)
        if line and cell_len(line) + 1 + needed > room:
            lines.append(line + _CONTINUED)
            line = " "
        line += " " * bool(line)
        *whole, last = _pieces(word, room - cell_len(line))
        for piece in whole:
            lines.append(f"{line}{piece}\\")
            line = ""
        line += last
    return "\n".join([*lines, line])


def _pieces(word: str, room: int) -> Iterator[str]:
    """Split a word into pieces that are each quoted, preferably after a comma or a slash."""
    while cell_len(_quoted(word)) > room:
        end = next(end for end in range(min(room, len(word)), 0, -1) if cell_len(_quoted(word[:end])) <= room)
        natural = max(word.rfind(mark, 0, end) for mark in ",/") + 1
        end = natural if natural > end // 2 else end
        yield _quoted(word[:end])
        word = word[end:]
    yield _quoted(word)


def _quoted(word: str) -> str:
    if printable(word) == word:
        return shlex.quote(word)
    content = word.encode(errors="surrogateescape")
    escaped = re.sub(rb"[^\w ,./=-]", lambda match: b"\\x%02x" % match[0][0], content)
    return f"$'{escaped.decode()}'"


def wrapped_sql(text: str) -> str:
    """Break long lines between tokens. A comment, a string and a backslash command each continue as such."""
    text = printable(text, "\n\t")
    contexts, start = _contexts(text), 0
    lines: list[str] = []
    for line in text.split("\n"):
        lines += _broken(line, contexts[start : start + len(line)])
        start += len(line) + 1
    return "\n".join(lines)


def _contexts(text: str) -> list[_Context]:
    """Say what each character is part of. A line cannot break before one that is an `escape` or a `name`."""
    contexts: list[_Context] = ["code"] * len(text)
    end = 0
    for kind, token, position in [*tokens(text), ("end", "", len(text))]:
        for comment in re.finditer(r"(?s)/\*.*?\*/|(--[^\n]*)", text[end:position]):
            if comment[1]:
                contexts[end + comment.start() : end + comment.end()] = ["comment"] * len(comment[1])
        end = position + len(token)
        if kind == "command":
            contexts[position:end] = ["command"] * len(token)
        elif kind == "quoted" and token.startswith("$"):  # This is mostly the body of a function.
            tag = token.index("$", 1) + 1
            contexts[position + 1 : position + tag] = ["name"] * (tag - 1)
            contexts[position + tag : end - tag] = _contexts(token[tag:-tag])
            contexts[end - tag + 1 : end] = ["name"] * (tag - 1)
        elif kind == "quoted" and token.endswith("'"):
            contexts[position + 1 : end] = ["string"] * (len(token) - 1)
            for escape in re.finditer(r"(?s)\\(\w{1,9}|.)|'", token):
                inside = range(max(escape.start() + (escape[0] != "'"), 1), escape.end())
                for offset in inside:
                    contexts[position + offset] = "escape"
            if text[position - 1 : position] == "'":  # The scanner takes 'it''s' as two strings.
                contexts[position] = "escape"
        elif token:
            contexts[position + 1 : end] = ["name"] * (len(token) - 1)
    for joined in _JOINED.finditer(text):
        for position in range(joined.start() + 1, joined.end()):
            if contexts[position] == "code" or contexts[position - 1] == "code":
                contexts[position] = "name"
    return contexts


def _broken(line: str, contexts: list[_Context]) -> Iterator[str]:
    indent = " " * min(len(line.expandtabs()) - len(line.expandtabs().lstrip()) + 2, MAIL_WIDTH // 3)
    opening, start = "", 0
    while _width(opening + line[start:]) > MAIL_WIDTH:
        reach = range(start + 1, min(start + MAIL_WIDTH, len(line)))
        ends = [end for end in reach if _width(opening + line[start:end]) <= MAIL_WIDTH - len(_CONTINUED)]
        end = max(ends, key=lambda end: (_merit(line, contexts, start, end), end))
        closing, next_opening = {
            "string": ("'", indent + "'"),  # SQL joins two strings that have a line break between them.
            "comment": ("", indent + "-- " if contexts[end - 1] == "comment" else indent),
            "command": (_CONTINUED, indent),
            "code": ("", indent),
        }.get(contexts[end], ("", ""))
        piece = opening + line[start:end]
        yield (piece if contexts[end] == "string" else piece.rstrip()) + closing
        opening, start = next_opening, end
        if contexts[end] != "string":
            start += len(line[end:]) - len(line[end:].lstrip())
    yield opening + line[start:]


def _merit(line: str, contexts: list[_Context], start: int, end: int) -> int:
    """Rate a break before the character at `end`."""
    context, before = contexts[end], line[end - 1]
    if context in ("escape", "name") or not line[start:end].strip():
        return 0
    if context == "string":
        return 2
    if line[end].isspace():
        return 4
    return 3 if context != "comment" and before in ",(" else 1


def _width(text: str) -> int:
    return cell_len(text.expandtabs())
