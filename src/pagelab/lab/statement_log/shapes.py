"""A statement's shape: its text without the values, which are private, and what it means for a replay."""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Literal, NamedTuple

from pagelab.text.sql_scanner import StatementReader, Token, tokens

Control = Literal["begin", "commit", "rollback", "rollback to"]

COPY_DATA = "COPY FROM STDIN, whose data is not logged"
OUTSIDE = "would reach outside the copy"

_LONGEST_TEXT, _MOST_REMEMBERED, _LONGEST_REMEMBERED = 2000, 5000, 8000
_VALUES = re.compile(r"'[^']*'|\b\d+")  # Statements that differ only in these have the same shape.
_TIDYING = [
    (re.compile(pattern, re.IGNORECASE), replacement)
    for pattern, replacement in (
        (r"\$\?|(?<![\w)?] )(?<![\w)?])-\?|\?\.\??|\?{2,}", "?"),
        (r"\?(?:, ?\?)+", "?, ..."),
        (r"(\([^()]*\))(?:, ?\1)+", r"\1, ..."),
        (r"\b(savepoint|declare|close|(?:fetch|move) (?:[\w?]+ )*?(?:from|in)) \S*\d\S*", r"\1 ?"),
    )
]
_SETTING = re.compile(r'set (?:session |local )?((?:[\w"]+ \. )*[\w"]+)')
_CONTROLS: list[tuple[Control, re.Pattern[str]]] = [
    ("begin", re.compile(r"begin\b|start transaction")),
    ("rollback to", re.compile(r"rollback (work |transaction )?to\b|(commit|rollback) .*and chain")),
    ("commit", re.compile(r"(commit|end)\b(?! prepared)|prepare transaction")),
    ("rollback", re.compile(r"(rollback|abort)\b(?! prepared)")),
]
_SESSION_STATE = re.compile(
    r"set (?!local|transaction|constraints)|reset |discard |deallocate |prepare (?!transaction)"
    r"|create (global |local )?temp|select (pg_catalog \. )?set_config"
)
_ABOUT_OTHERS = re.compile(r"set (session )?(client_encoding|names)\b|.*\bpg_(cancel|terminate)_backend\b")
_REACHES_OUTSIDE = re.compile(r"alter system|(create|alter|drop) (subscription|tablespace)")
_WRITES = re.compile(
    r"\b(insert|(?<!for )update|delete|merge|call|truncate)\b|^(do|refresh|create|copy .*from)\b"
)
_LEARNS_KEYS = re.compile(r"\b(insert\b.*\breturning|nextval|currval|lastval)\b")


class Shape(NamedTuple):
    text: str
    controls: tuple[Control, ...]  # A simple query may hold several statements.
    obstacle: str  # Why it is not replayed, or "".
    is_ignored: bool  # It is about the client's encoding or about the original server's processes.
    has_parameters: bool
    is_session_state: bool
    may_change_settings: bool
    writes: bool
    learns_keys: bool  # It tells the application a key that the server generated.


_remembered: dict[str, Shape] = {}


def shape_of(statement: str) -> Shape:
    key = _VALUES.sub("?", statement)
    if not (shape := _remembered.get(key)):
        shape = _work_out(statement)
        if len(_remembered) >= _MOST_REMEMBERED:
            _remembered.clear()
        if len(key) <= _LONGEST_REMEMBERED:
            _remembered[key] = shape
    return shape


def _work_out(statement: str) -> Shape:
    parts = list(_parts(statement))
    plain = [" ".join(token.text.lower() for token in part) for part in parts]
    text = "; ".join(map(_text_of, parts, plain))[: 10 * _LONGEST_TEXT]
    for pattern, replacement in _TIDYING:
        text = pattern.sub(replacement, text)
    controls = (next((name for name, pattern in _CONTROLS if pattern.match(each)), None) for each in plain)
    first = plain[0] if plain else ""
    return Shape(
        text=text[:_LONGEST_TEXT].encode(errors="surrogateescape").decode(errors="replace"),
        controls=tuple(filter(None, controls)),
        obstacle=next(filter(None, map(_obstacle, plain)), ""),
        is_ignored=len(plain) == 1 and bool(_ABOUT_OTHERS.match(first)),
        has_parameters="$ ?" in first and not first.startswith(("prepare", "create", "explain")),
        is_session_state=bool(plain) and all(map(_SESSION_STATE.match, plain)),
        may_change_settings=any(each.startswith(("set ", "do ")) or "set_config" in each for each in plain),
        writes=any(map(_WRITES.search, plain)),
        learns_keys=any(map(_LEARNS_KEYS.search, plain)),
    )


def _parts(statement: str) -> Iterator[list[Token]]:
    """Yield the tokens of each statement, with a question mark for each value. `position` counts the gaps."""
    reader, gaps, end = StatementReader(), 0, 0
    part: list[Token] = []
    for token in tokens(statement):
        gaps, end = gaps + (token.position > end), token.position + len(token.text)
        if reader.add(token) and token.text == ";":
            yield from [part] if part else []
            part = []
            continue
        part.append(Token(token.kind, "?" if _is_value(token) else token.text, gaps))
        if token.text.startswith("'") and token.text.endswith("\\'"):
            break  # With standard_conforming_strings off, the value goes on.
    yield from [part] if part else []


def _is_value(token: Token) -> bool:
    if token.kind == "word":
        return token.text[0].isdigit() or token.text.lower() in ("true", "false")
    return token.kind != "other" and not token.text.startswith('"')


def _text_of(part: list[Token], plain: str) -> str:
    if setting := _SETTING.match(plain):  # The value of a setting needs no quotes.
        return f"SET {setting[1].replace(' ', '')} ?"
    if setting := re.match(rf"alter (system|(role|user|database) .*?) {_SETTING.pattern}", plain):
        part = [*part[: setting[0].count(" ") + 1], Token("other", "?", part[-1].position + 1)]
    spaced = (" " * (after.position > before.position) + after.text for before, after in pairwise(part))
    return part[0].text + "".join(spaced)


def _obstacle(plain: str) -> str:
    if not plain.startswith("copy "):
        return OUTSIDE if _REACHES_OUTSIDE.match(plain) else ""
    if re.search(r"\bfrom stdin\b", plain):
        return COPY_DATA
    return "" if re.search(r"\bto stdout\b", plain) else OUTSIDE
