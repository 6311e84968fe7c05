"""Split SQL as people save it into statements, seeing through quotes, comments and routine bodies."""

import re
from collections.abc import Iterator

from pagelab.errors import Refused

_TOKEN = re.compile(
    r"""
      (?P<space>\s+|--[^\n]*)
    | (?P<comment>/\*)
    | (?P<quoted>[eE]'(?:[^'\\]|\\.|'')*+' | '[^']*+' | "[^"]*+"
        | (?P<tag>\$(?:[^\W\d]\w*)?\$).*?(?P=tag))
    | (?P<unclosed>[eE]?' | " | \$(?:[^\W\d]\w*)?\$)
    | (?P<word>\w[\w$]*)
    | (?P<command>\\[^\n]*)
    | (?P<other>::|.)
    """,
    re.VERBOSE | re.DOTALL,
)
# What a file saved from psql may hold that changes only how psql shows things. Its variables are in capitals.
_HARMLESS_COMMAND = re.compile(r"\\(timing|echo|qecho|pset|x|a|t|set\s+[A-Z_]+)(\s|$)")
_PGBENCH_COMMAND = re.compile(r"\\(set|sleep|gset|aset|if|setshell|shell|startpipeline)(\s|$)")
_PGBENCH_VARIABLE = re.compile(r":(client_id|scale|random_seed|default_seed)\b")
_EXPLAINABLE = ("select", "with", "values", "table", "insert", "update", "delete", "merge", "execute", "(")


def split_statements(text: str, subject: str) -> list[str]:
    text = _with_plain_spaces(text, subject)
    statements = []
    start = end = depth = 0
    words: list[str] = []
    for kind, token, position in tokens(text, subject):
        if kind == "command" and not _HARMLESS_COMMAND.match(token) and token.strip() != "\\g":
            raise Refused(
                f"{subject} has the psql command {token.split()[0]} in line {_line(text, position)}",
                hint="A workload is plain SQL or a pgbench script. psql's commands belong in --setup.",
            )
        if kind == "command" or (token == ";" and depth == 0):
            statements += [text[start:end]] if words else []
            words, depth = [], 0
            continue
        start, end = start if words else position, position + len(token)
        words.append(token.lower())
        depth = max(depth + _nesting(words, depth), 0)
    return statements + ([text[start:end]] if words else [])


def is_pgbench_script(text: str, subject: str) -> bool:
    return any(
        (kind == "command" and _PGBENCH_COMMAND.match(token) and not _HARMLESS_COMMAND.match(token))
        or (token == ":" and _PGBENCH_VARIABLE.match(text, position))
        for kind, token, position in tokens(text, subject)
    )


def is_explainable(statement: str) -> bool:
    return statement.lower().startswith(_EXPLAINABLE)


def _with_plain_spaces(text: str, subject: str) -> str:
    """SQL copied from a web page has no-break spaces, which the server would read as letters."""
    pieces, end = [], 0
    for _, token, position in tokens(text, subject):
        pieces += [text[end:position].replace("\N{NO-BREAK SPACE}", " "), token]
        end = position + len(token)
    return "".join(pieces)


def _nesting(words: list[str], depth: int) -> int:
    """Semicolons do not end a statement inside parentheses, or inside BEGIN ATOMIC ... END."""
    if words[-1] == "(" or words[-2:] == ["begin", "atomic"]:
        return 1
    if depth and words[-1] in ("case", "end") and words[-2] != ".":
        return 1 if words[-1] == "case" else -1
    return -1 if words[-1] == ")" else 0


def tokens(text: str, subject: str) -> Iterator[tuple[str, str, int]]:
    position = 0
    while match := _TOKEN.match(text, position):
        kind = match.lastgroup or ""
        end = _comment_end(text, position) if kind == "comment" else match.end()
        if kind == "unclosed" or end is None:
            raise Refused(
                f"{subject} has an unclosed {match[0]} in line {_line(text, position)}", hint="Close it."
            )
        if kind not in ("space", "comment"):
            yield kind, match[0], position
        position = end


def _comment_end(text: str, start: int) -> int | None:
    depth = 0
    for mark in re.compile(r"/\*|\*/").finditer(text, start):
        depth += 1 if mark[0] == "/*" else -1
        if depth == 0:
            return mark.end()
    return None


def _line(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1
