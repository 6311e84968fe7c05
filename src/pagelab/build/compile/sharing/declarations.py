"""Tell whether a marker in preprocessed C can reach the code that the compiler makes of it.

A declaration is affected if it contains the marker, or a name that an affected declaration introduces. Types,
prototypes and static inline functions make no code unless something else uses them. So the object is safe
if all the affected declarations are of those kinds. Whatever is not understood counts as code.
"""

import re
from bisect import bisect_right
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

MARKER = "@pagelab@"

_ASSERTION = b"_Static_assert"
_LITERAL = re.compile(rb""""(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'""")
_DIRECTIVE = re.compile(rb"\n[ \t]*#[^\n]*")
_NAME = rb"[A-Za-z_]\w*"
_ATTRIBUTE = re.compile(rb"__attribute__\s*\(\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)\)")
_EMITTING_ATTRIBUTE = re.compile(rb"\b_*(used|constructor|destructor|alias|ifunc|asm)_*\b")
_INLINE_FUNCTION = re.compile(rb"static\s+inline\b[^(){};=]*?\b(%s)\s*\([^{};=]*\)\s*\{" % _NAME)
_PROTOTYPE = re.compile(rb"(?:extern|static)\b[^(){};=,]*?\b(%s)\s*\((?!\s*\*)[^{};=]*\)\s*;" % _NAME)
_EXTERN_VARIABLE = re.compile(rb"extern\b[^(){};=,]*?\b(%s)\s*(?:\[[^{};]*\])?\s*;" % _NAME)
_TYPE_WITH_BODY = re.compile(
    rb"(?:typedef\s+(?:struct|union)\s*(%s)?\s*\{.*\}\s*\**\s*(%s)|(?:struct|union)\s+(%s)\s*\{.*\})\s*;"
    % (_NAME, _NAME, _NAME),
    re.DOTALL,
)
_PLAIN_TYPE = re.compile(rb"typedef\b[^(){};,\[]*?\b(%s)\s*(?:\[[^{};]*\])?\s*;" % _NAME)
_FUNCTION_TYPE = re.compile(rb"typedef\b[^(){};,]*\(\s*\*\s*(%s)\s*\)\s*\([^{};]*\)\s*;" % _NAME)
_BARE_TAG = re.compile(rb"(?:struct|union)\s+(%s)\s*;" % _NAME)
_TAG_WITH_BODY = re.compile(rb"\b(?:struct|union)\s+(%s)\s*\{" % _NAME)
_KINDS_WITHOUT_CODE = (_PROTOTYPE, _EXTERN_VARIABLE, _TYPE_WITH_BODY, _PLAIN_TYPE, _FUNCTION_TYPE, _BARE_TAG)


class Reach(NamedTuple):
    is_code: bool
    assertions: frozenset[bytes] = frozenset()  # These make no code, but may fail with another value.


def reach_of_marker(preprocessed: bytes) -> Reach:
    marker = MARKER.encode()
    if any(marker in directive for directive in _DIRECTIVE.findall(preprocessed)):
        return Reach(is_code=True)
    # Literals may hold brackets and semicolons. The marker gets into one through the # operator.
    text = _LITERAL.sub(lambda literal: marker if marker in literal[0] else b'""', preprocessed)
    text = _DIRECTIVE.sub(b"", text)
    ends = _ends_of_declarations(text)
    waiting, names = [marker], {marker}
    affected: dict[int, bytes] = {}
    while waiting:
        numbers = {bisect_right(ends, place) for place in _places_of(waiting.pop(), text)}
        for number in numbers.difference(affected):
            affected[number] = text[ends[number - 1] if number else 0 : ends[number]].strip()
            introduced = _names_if_without_code(affected[number])
            if introduced is None:
                return Reach(is_code=True)
            waiting += introduced - names
            names |= introduced
    return Reach(False, frozenset(each for each in affected.values() if _ASSERTION in each))


def _places_of(name: bytes, text: bytes) -> Iterator[int]:
    """Yield where a whole name, or the marker, stands. A pattern that begins with a literal is far faster."""
    pattern = name if name == MARKER.encode() else rb"%s\b(?<!\w%s)" % (name, name)
    return (found.start() for found in re.finditer(pattern, text))


def _ends_of_declarations(text: bytes) -> list[int]:
    """Return the offset after each declaration: a semicolon, or a function's body, outside all braces."""
    import numpy as np  # Every command's help would otherwise wait for it.

    characters = np.frombuffer(text, np.uint8)
    places = np.flatnonzero((characters == ord("{")) | (characters == ord("}")) | (characters == ord(";")))
    marks = characters[places]
    depth = np.cumsum((marks == ord("{")).astype(np.int32) - (marks == ord("}")))
    openings = places[(marks == ord("{")) & (depth == 1)].tolist()
    closings = places[(marks == ord("}")) & (depth == 0)].tolist()
    ends = places[(marks == ord(";")) & (depth == 0)].tolist()
    for opening, closing in zip(openings, closings, strict=False):
        if text[max(opening - 40, 0) : opening].rstrip().endswith(b")"):
            ends.append(closing)
    return [*sorted(end + 1 for end in ends), len(text)]


@lru_cache(maxsize=4096)  # Most declarations come from headers, and so are seen again in every file.
def _names_if_without_code(declaration: bytes) -> frozenset[bytes] | None:
    """Return the names that a declaration introduces, or None if it may make code or data."""
    if declaration.startswith(_ASSERTION):
        return frozenset()
    if _EMITTING_ATTRIBUTE.search(declaration.partition(b"{")[0]):
        return None
    declaration = _ATTRIBUTE.sub(b" ", declaration).strip()
    if function := _INLINE_FUNCTION.match(declaration):
        return frozenset(function.groups()) if declaration.endswith(b"}") else None
    if re.search(rb"\benum\b[^;]*\{", declaration):  # Its constants would be names too.
        return None
    if match := next(filter(None, (kind.fullmatch(declaration) for kind in _KINDS_WITHOUT_CODE)), None):
        return frozenset(filter(None, [*match.groups(), *_TAG_WITH_BODY.findall(declaration)]))
    return None
