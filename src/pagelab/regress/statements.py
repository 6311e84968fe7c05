"""The facts about a test's statement that the rules need, found from its tokens without a parser."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from pagelab.text.sql_scanner import tokens

Words = tuple[str, ...]

_NAME = r'(?:[\w$"]+ \. )?([\w$"]+)'
_DEFINES = re.compile(
    rf"(?:create (?:or replace )?(?:(?:temp|temporary|recursive) )?(?:function|procedure|view)"
    rf"|prepare|declare) {_NAME}"
)
_ROUTINE = re.compile(r"create (or replace )?(function|procedure) |do ")
_QUOTED_NAME = re.compile(r"""'[\w."]+'""")
_OBJECT_KINDS = "table|index|view|function|procedure|sequence"
_CREATES = re.compile(
    rf"create (?:\w+ ){{0,3}}?(?:{_OBJECT_KINDS}) (?:concurrently )?(?:if not exists )?(?!on ){_NAME}"
)
_CHANGES = re.compile(
    r"\b(?:insert into|(?<!for )(?<!do )(?<!then )(?<!on )(?<!key )update|delete from|merge into|^copy"
    rf"|^alter (?:table|index)|^refresh materialized view) (?:only )?{_NAME}"
)
_DROPS = re.compile(rf"drop (?:\w+ )?(?:{_OBJECT_KINDS}) (?:concurrently )?(?:if exists )?([^;(]*)")
_SET_OPERATORS = ("union", "intersect", "except")
_ENDS_SELECT_LIST = ("from", "into", "where", "order", "group", "limit", ";", "\\gset", *_SET_OPERATORS)
_ENDS_SORT_KEYS = ("limit", "offset", "fetch", "for", ";")


@dataclass(frozen=True)
class ScriptStatement:
    """The SQL that ends on one line of a script, which is nearly always a single statement."""

    text: str
    line: int
    words: Words  # In lower case, without comments.

    @classmethod
    def of(cls, text: str, line: int = 0) -> "ScriptStatement":
        return cls(text, line, tuple(token.text.lower() for token in tokens(text)))

    @cached_property
    def plain(self) -> str:
        """Join the words, leaving out the contents of strings and routine bodies."""
        return " ".join("''" if word.endswith(("'", "$")) else word for word in self.words)

    @cached_property
    def code(self) -> str:
        """Join the words, including a routine's body and strings that hold a name, as in 't'::regclass."""
        is_routine = _ROUTINE.match(self.plain)
        kept = (each for each in self.words if is_routine or each[-1] != "'" or _QUOTED_NAME.fullmatch(each))
        return " ".join(re.findall(r"\w+|\(", " ".join(kept)))

    @cached_property
    def names(self) -> frozenset[str]:
        return frozenset(self.code.split())

    def runs(self, definition: "ScriptStatement") -> bool:
        """Return whether this uses what `definition` defines. A column of the same name does not count."""
        name = re.escape(definition.defines)
        if definition.words[0] in ("prepare", "declare"):
            return re.search(rf"\b(execute|fetch\b.*|current of) {name}\b", self.plain) is not None
        if _ROUTINE.match(definition.plain):
            return re.search(rf"\b{name} \(", self.code) is not None
        return bool(re.search(rf"(\b(from|join|table|into|update|copy)|,) (\w+ \. )?{name}\b", self.plain))

    @property
    def defines(self) -> str:
        """Return the name of the routine, view, cursor or prepared statement that this defines, if any."""
        return _bare(match[1]) if (match := _DEFINES.match(self.plain)) else ""

    @property
    def sets_variables(self) -> list[str]:
        """Return the psql variables that this sets with \\gset."""
        command, *prefix = self.words[-1].split() if self.words else [""]
        items = self.select_list if command == "\\gset" else []
        return ["".join(prefix) + item[-1] for item in items if item]

    @property
    def reads_variables(self) -> list[str]:
        return re.findall(r"(?<!:): (\w+)", self.plain)

    @property
    def outlives_session(self) -> bool:
        return not re.match(r"prepare|declare|create (or replace )?temp", self.plain)

    @property
    def creates(self) -> str:
        return _bare(match[1]) if (match := _CREATES.match(self.plain)) else ""

    @property
    def writes(self) -> set[str]:
        if self.creates or self.defines:
            return {self.creates or self.defines}
        is_reading = re.match(r"copy .*\bto (stdout|'')|explain (?!.*\banalyze\b)", self.plain)
        return set() if is_reading else {_bare(name) for name in _CHANGES.findall(self.plain)}

    @property
    def drops(self) -> set[str]:
        return set(re.findall(r"\w+", match[1])) if (match := _DROPS.match(self.plain)) else set()

    @cached_property
    def query(self) -> Words:
        """Return the outermost query, without any parentheses or COPY around it."""
        words = self.words[self.words[:2] == ("copy", "(") :]
        while words[:1] == ("(",):
            end = next((at for at, _ in _outermost(words) if at), len(words))
            if end < len(words) and words[end] not in ("to", ";"):
                break
            words = words[1 : end - 1]
        return words

    @property
    def select_list(self) -> list[Words]:
        items = self._clause(("select",), _ENDS_SELECT_LIST)
        return [item[1:] if item[:1] == ("distinct",) else item for item in items]

    @property
    def sort_keys(self) -> list[Words]:
        direction = ("asc", "desc", "nulls", "using")
        keys = self._clause(("order", "by"), _ENDS_SORT_KEYS)
        return [key[: next((at for at, word in _outermost(key) if word in direction), None)] for key in keys]

    def _clause(self, opening: Words, closing: Words) -> list[Words]:
        words = self.query
        outer = list(_outermost(words))
        start = next((at + len(opening) for at, _ in outer if words[at : at + len(opening)] == opening), None)
        if start is None:
            return []
        end = next((at for at, word in outer if at >= start and word in closing), len(words))
        commas = [at for at, word in outer if start <= at < end and word == ","]
        return [words[after + 1 : before] for after, before in pairwise([start - 1, *commas, end])]


def _outermost(words: Words) -> Iterator[tuple[int, str]]:
    depth = 0
    for position, word in enumerate(words):
        if depth == 0:
            yield position, word
        depth += (word in ("(", "[")) - (word in (")", "]"))


def _bare(name: str) -> str:
    return name.strip('"')
