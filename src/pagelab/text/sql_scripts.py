"""Turn the SQL file of a workload into statements that know their line, and tell psql from pgbench."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from pagelab.errors import Refused
from pagelab.text.sql_copy import (
    DataFile,
    InlineData,
    copies_from_client,
    data_file,
    data_path,
    is_copy_command,
    lift_inline_data,
    no_data,
    parse_copy_command,
)
from pagelab.text.sql_scanner import StatementReader, Token, tokens

# These psql commands change only how psql shows things, or a variable that has been filled in already.
_HARMLESS_COMMAND = re.compile(r"\\(timing|echo|qecho|pset|x|a|t|set|unset|g(?=\s*$))(\s|$)")
_VARIABLE = re.compile(r""":(?P<quote>['"]?)(?P<name>\w+)(?P=quote)""")
_SET_ARGUMENT = re.compile(rf"""'(?P<text>(?:[^'\\]|\\.|'')*)'|{_VARIABLE.pattern}|"[^"]*"|\S""")
_ESCAPES = {"n": "\n", "t": "\t", "b": "\b", "r": "\r", "f": "\f"}
_ONLY_PGBENCH = re.compile(r"""\\(sleep|aset|setshell|shell|startpipeline)\b|\\set\s+\w+\s[^'"`]*\w\s*\(""")
_EITHER_PROGRAM = re.compile(r"\\(set\s+(?![A-Z_]+\s)|gset\b|if\b)")  # psql's own variables are in capitals.
_PGBENCH_VARIABLES = ("client_id", "scale", "random_seed", "default_seed")
_EXPRESSION_WORD = re.compile(r"and|or|not|is|isnull|notnull|null|true|false|case|when|then|else|end")
_EXPLAINABLE = ("select", "with", "values", "table", "insert", "update", "delete", "merge", "execute", "(")


class Origin(NamedTuple):
    """The position of a piece of SQL in the user's file."""

    file: str
    first_line: int = 1
    keeps_lines: bool = True  # False for a TOML string whose line ends are written as escapes.

    def place(self, line: int) -> str:
        """Return FILE:LINE for a line of this SQL, counted from 1."""
        return f"{self.file}:{self.first_line + (line - 1 if self.keeps_lines else 0)}"


class Statement(str):
    """SQL that knows where the user wrote it. It compares and is stored as its text alone."""

    origin = Origin("")
    line = 1
    data: InlineData | DataFile | None = None  # What a COPY FROM STDIN sends.
    output = ""  # The file that a \copy writes to.

    def place(self, position: int = 0) -> str:
        """Name the file and line of the character at this position."""
        return self.origin.place(self.line + self.count("\n", 0, position))


def located(text: str, origin: Origin, line: int = 1) -> Statement:
    statement = Statement(text)
    statement.origin, statement.line = origin, line
    return statement


def split_statements(text: str, subject: str, origin: Origin | None = None) -> list[Statement]:
    text, inline_data = lift_inline_data(text, subject)
    text = _as_psql_sends_it(text, subject)
    reader, spans, start, end = StatementReader(), [], 0, 0
    for token in _checked_tokens(text, subject):
        if is_copy_command(token):
            if reader.words:
                raise Refused(
                    f"{subject} has a \\copy within a statement, in line {line_at(text, token.position)}",
                    hint="End the statement before it with a semicolon.",
                )
            spans.append((token.position, token.position + len(token.text)))
            continue
        if token.kind == "command" and not _HARMLESS_COMMAND.match(token.text):
            command, line = token.text.split()[0], line_at(text, token.position)
            raise Refused(
                f"{subject} has the psql command {command} in line {line}",
                hint="A workload is SQL or a pgbench script. Other psql commands belong in --setup.",
            )
        has_begun = bool(reader.words)
        if reader.add(token) or token.kind == "command":
            spans += [(start, end)] if has_begun else []
            reader.restart()
        else:
            start, end = start if has_begun else token.position, token.position + len(token.text)
    statements, line, counted = [], 1, 0
    for first, last in spans + ([(start, end)] if reader.words else []):
        line, counted = line + text.count("\n", counted, first), first
        statements.append(located(text[first:last], origin or Origin(subject), line))
    return list(_with_copy_data(statements, iter(inline_data), subject))


def _with_copy_data(
    statements: list[Statement], inline_data: Iterator[InlineData], subject: str
) -> Iterator[Statement]:
    """Turn each \\copy into SQL, and give each COPY its data.

    The digest of the data goes into a comment. So whatever a statement's text identifies, such as a stored
    run or loaded data, changes when the data does.
    """
    written: set[str] = set()
    for statement in statements:
        sql, path, place = str(statement), None, f"line {statement.line} of {subject}"
        if statement.startswith("\\"):
            sql, _, name = parse_copy_command(statement, place)
            path = data_path(name, statement.origin.file) if name else None
        data: InlineData | DataFile | None = None
        if copies_from_client(sql):
            if path:
                data = DataFile(str(path), "") if str(path) in written else data_file(path, place)
            elif not (data := next(inline_data, None)):
                raise no_data(place)
            sql += f" /* data {data.sha256} */" if data.sha256 else ""
        copy = located(sql, statement.origin, statement.line)
        copy.data, copy.output = data, str(path) if path and not data else ""
        written.add(copy.output)
        yield copy


def is_pgbench_script(text: str, subject: str) -> bool:
    """Return whether the text has pgbench's syntax. Both have \\set, so any psql syntax rules pgbench out."""
    text, inline_data = lift_inline_data(text, subject)
    is_possible, is_psql = False, bool(inline_data)
    for kind, token, position in _checked_tokens(text, subject):
        if kind == "command":
            if _ONLY_PGBENCH.match(token):
                return True
            is_possible |= bool(_EITHER_PROGRAM.match(token))
            is_psql |= _is_only_psqls(token) or is_copy_command(Token(kind, token, position))
        elif token == ":" and (reference := _VARIABLE.match(text, position)):
            is_possible |= reference["name"] in _PGBENCH_VARIABLES
            is_psql |= bool(reference["quote"])
    return is_possible and not is_psql


def _is_only_psqls(command: str) -> bool:
    """Return whether only psql accepts a command. pgbench's \\set takes no quotes and no bare words."""
    word, _, value = [*command.split(maxsplit=2), "", ""][:3]
    if word != "\\set":
        return bool(_HARMLESS_COMMAND.match(command))
    words = re.findall(r"(?<![:\w.])[^\W\d]\w*", value.lower())
    return not value or bool(re.search("['\"`]", value)) or not all(map(_EXPRESSION_WORD.fullmatch, words))


def is_explainable(statement: str) -> bool:
    return statement.lower().startswith(_EXPLAINABLE)


def _as_psql_sends_it(text: str, subject: str) -> str:
    """Fill in the variables of \\set, and replace the no-break spaces of SQL that came from a web page."""
    variables: dict[str, str] = {}
    pieces, end = [], 0
    for kind, token, position in _checked_tokens(text, subject):
        if position < end:
            continue  # This is the name of the variable that was just filled in.
        pieces.append(text[end:position].replace("\N{NO-BREAK SPACE}", " "))
        reference = _VARIABLE.match(text, position) if token == ":" else None
        pieces.append(_value_of(reference, variables) if reference else token)
        end = reference.end() if reference else position + len(token)
        command, name, value = [*token.split(maxsplit=2), "", ""][:3]
        if kind == "command" and command == "\\unset":
            variables.pop(name, None)
        elif kind == "command" and command == "\\set":
            variables[name] = _set_value(value, variables, f"line {line_at(text, position)} of {subject}")
    return "".join(pieces)


def _value_of(reference: re.Match[str], variables: dict[str, str]) -> str:
    """Return the text that replaces a variable. Like psql, leave an undefined one unchanged."""
    if reference["name"] not in variables:
        return reference[0]
    value, quote = variables[reference["name"]], reference["quote"]
    if not quote:
        return value
    if quote == "'" and ("\\" in value or "\n" in value):
        return " E'" + value.replace("\\", "\\\\").replace("'", "''").replace("\n", "\\n") + "'"
    return quote + value.replace(quote, 2 * quote) + quote


def _set_value(arguments: str, variables: dict[str, str], place: str) -> str:
    """Join the arguments of \\set as psql does, without the spaces between them."""
    pieces = []
    for argument in _SET_ARGUMENT.finditer(arguments):
        if argument[0] in ("`", "\\"):
            raise Refused(f"the \\set in {place} runs another command", hint="Write the value itself.")
        if argument["text"] is not None:
            pieces.append(re.sub(r"''|\\([0-7]{1,3}|x[\da-fA-F]{1,2}|.)", _unescaped, argument["text"]))
        else:
            pieces.append(_value_of(argument, variables) if argument["name"] else argument[0])
    return "".join(pieces)


def _unescaped(escape: re.Match[str]) -> str:
    code = escape[1] or "'"
    if code[0] in "01234567":
        return chr(int(code, 8))
    return chr(int(code[1:], 16)) if len(code) > 1 else _ESCAPES.get(code, code)


def _checked_tokens(text: str, subject: str) -> Iterator[Token]:
    for token in tokens(text):
        if token.kind == "unclosed":
            line = line_at(text, token.position)
            raise Refused(f"{subject} has an unclosed {token.text} in line {line}", hint="Close it.")
        yield token


def line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1
