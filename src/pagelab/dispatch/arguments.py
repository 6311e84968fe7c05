"""Read a PostgreSQL program's arguments as its getopt would, far enough to find the files they name."""

from collections.abc import Sequence
from typing import NamedTuple


class Syntax(NamedTuple):
    """The options that take a value. Any other is a flag."""

    short: str
    long: str = ""


SYNTAX = {
    "initdb": Syntax(
        "AcDELTUX",
        "auth auth-host auth-local builtin-locale encoding icu-locale icu-rules lc-collate lc-ctype "
        "lc-messages lc-monetary lc-numeric lc-time locale locale-provider pgdata pwfile set sync-method "
        "text-search-config username wal-segsize waldir xlogdir",
    ),
    "postgres": Syntax("BCcDdfhkNprStvW"),
    "pg_ctl": Syntax("DelmNopPStU", "log mode options pgdata timeout"),
    "pg_checksums": Syntax("Df", "filenode pgdata sync-method"),
    "pg_config": Syntax(""),
    "pg_controldata": Syntax("D", "pgdata"),
    "pg_resetwal": Syntax(
        "cDelmoOux",
        "char-signedness commit-timestamp-ids epoch multixact-ids multixact-offset next-oid "
        "next-transaction-id next-wal-file oldest-transaction-id pgdata wal-segsize",
    ),
    "pg_rewind": Syntax("D", "config-file source-pgdata source-server sync-method target-pgdata"),
    "pg_combinebackup": Syntax("oT", "manifest-checksums output sync-method tablespace-mapping"),
    "pg_waldump": Syntax(
        "BeFnprRstx", "block end fork limit path relation rmgr save-fullpage start timeline xid"
    ),
    "pg_verifybackup": Syntax("Fimw", "format ignore manifest-path wal-directory"),
    "pg_upgrade": Syntax(
        "bBdDjoOpPsU",
        "jobs new-bindir new-datadir new-options new-port old-bindir old-datadir old-options old-port "
        "set-char-signedness socketdir sync-method username",
    ),
    "pg_createsubscriber": Syntax(
        "dDpPstU",
        "clean config-file database pgdata publication publisher-server recovery-timeout replication-slot "
        "socketdir subscriber-port subscriber-username subscription",
    ),
}


class Arguments(NamedTuple):
    options: list[tuple[str, str]]  # Names without their dashes; a flag's value is empty.
    positionals: list[str]

    def values(self, *names: str) -> list[str]:
        return [value for name, value in self.options if name in names]

    def last(self, *names: str) -> str | None:
        return next(reversed(self.values(*names)), None)


def parse(program: str, words: Sequence[str]) -> Arguments:
    """Never fails: the program itself will object to what is malformed."""
    syntax = SYNTAX[program]
    parsed = Arguments([], [])
    remaining = iter(words)
    for word in remaining:
        if word == "--":
            parsed.positionals.extend(remaining)
        elif word.startswith("--"):
            name, has_value, value = word[2:].partition("=")
            full_name = _complete(name, syntax.long.split())
            parsed.options.append(
                (full_name or name, next(remaining, "") if full_name and not has_value else value)
            )
        elif word.startswith("-") and word != "-":
            for position, letter in enumerate(word[1:], start=2):
                if letter in syntax.short:
                    parsed.options.append((letter, word[position:] or next(remaining, "")))
                    break
                parsed.options.append((letter, ""))
        else:
            parsed.positionals.append(word)
    return parsed


def take_option(words: Sequence[str], option: str) -> tuple[str | None, list[str]]:
    """Split one of pagelab's own long options from a program's arguments."""
    value, kept = None, []
    remaining = iter(words)
    for word in remaining:
        if word == option:
            value = next(remaining, "")
        elif word.startswith(option + "="):
            value = word.partition("=")[2]
        else:
            kept.append(word)
    return value, kept


def split_words(texts: Sequence[str]) -> list[str]:
    """The arguments inside pg_ctl's -o, which a shell will split."""
    if not texts:
        return []
    import shlex

    try:
        return shlex.split(" ".join(texts))
    except ValueError:
        return []


def _complete(abbreviation: str, names: list[str]) -> str | None:
    matches = [name for name in names if name.startswith(abbreviation)]
    return abbreviation if abbreviation in matches else matches[0] if len(matches) == 1 else None
