"""Find the settings that SQL text changes, for its session or for one transaction."""

import re
from collections.abc import Iterator

from pagelab.text.sql_scanner import tokens

_QUOTED_NAME = re.compile(r"'[\w.]+'")
_DOLLAR_QUOTED = re.compile(r"(\$\w*\$)(.*)\1", re.DOTALL)
_CHANGE = re.compile(
    r"""(?:;|\b(?:begin|then|else|loop)) set (?:session |local )?((?:[\w"]+ \. )*[\w"]+)"""
    r"|\bset_config \( '([\w.]+)'"
)


def settings_changed_by(script: str) -> set[str]:
    """Return the names in SET, SET LOCAL and set_config(), also in DO blocks and pgbench scripts."""
    found = _CHANGE.findall(" ".join(_words(script)))
    return {re.sub('[ "]', "", by_set or by_function) for by_set, by_function in found}


def _words(script: str) -> Iterator[str]:
    """Yield the tokens in lower case, with a semicolon before each statement, and without free text."""
    yield ";"
    previous = ""
    for token in tokens(script):
        word = token.text.lower()
        if token.kind == "command":
            yield ";"
        elif previous == "do" and (body := _DOLLAR_QUOTED.fullmatch(token.text)):
            yield from _words(body[2])
        elif token.kind != "quoted" or word.startswith('"') or _QUOTED_NAME.fullmatch(word):
            yield word
        previous = word
