"""Read a PostgreSQL program's arguments as its getopt would, far enough to find the files they name."""

from collections.abc import Sequence
from typing import NamedTuple

# For each program of PostgreSQL 15, the options that take a value, without their dashes. A single letter is a
# short option. Any other option is a flag. pgdata/majors.py lists what later majors have added.
_VALUE_OPTIONS = (
    "initdb A D E L T U X auth auth-host auth-local encoding icu-locale lc-collate lc-ctype lc-messages "
    "lc-monetary lc-numeric lc-time locale locale-provider pgdata pwfile text-search-config username "
    "wal-segsize waldir xlogdir",
    "postgres B C c D d f h k N p r S t v W",
    "pg_checksums D f filenode pgdata",
    "pg_controldata D pgdata",
    "pg_ctl D e l m N o p P S t U log mode options pgdata timeout",
    "pg_resetwal c D e l m o O u x commit-timestamp-ids epoch multixact-ids multixact-offset next-oid "
    "next-transaction-id next-wal-file oldest-transaction-id pgdata wal-segsize",
    "pg_rewind D config-file source-pgdata source-server target-pgdata",
    "pg_upgrade b B d D j o O p P s U jobs new-bindir new-datadir new-options new-port old-bindir "
    "old-datadir old-options old-port socketdir username",
    "pg_verifybackup i m w ignore manifest-path wal-directory",
    "pg_waldump B e F n p r R s t x block end fork limit path relation rmgr start timeline xid",
)


class Arguments(NamedTuple):
    options: list[tuple[str, str]]  # Names without their dashes; a flag's value is empty.
    positionals: list[str]

    def values(self, *names: str) -> list[str]:
        return [value for name, value in self.options if name in names]

    def last(self, *names: str) -> str | None:
        return next(reversed(self.values(*names)), None)


def value_options(program: str) -> set[str]:
    """Return the options that take a value in any major, since the cluster's own is not known yet."""
    from pagelab.pgdata.majors import MAJORS  # Programs that need no parsing start faster without it.

    entries = (entry.split() for entry in (*_VALUE_OPTIONS, *MAJORS[-1].added_options))
    return {option for name, *options in entries if name == program for option in options}


def parse(program: str, words: Sequence[str]) -> Arguments:
    """Parse without ever failing, since the program itself will report malformed arguments."""
    takes_value = value_options(program)
    parsed = Arguments([], [])
    remaining = iter(words)
    for word in remaining:
        if word == "--":
            parsed.positionals.extend(remaining)
        elif word.startswith("--"):
            name, has_value, value = word[2:].partition("=")
            full_name = _complete(name, [option for option in takes_value if len(option) > 1])
            value = next(remaining, "") if full_name and not has_value else value
            parsed.options.append((full_name or name, value))
        elif word.startswith("-") and word != "-":
            for position, letter in enumerate(word[1:], start=2):
                if letter in takes_value:
                    parsed.options.append((letter, word[position:] or next(remaining, "")))
                    break
                parsed.options.append((letter, ""))
        else:
            parsed.positionals.append(word)
    return parsed


def take_option(words: Sequence[str], option: str) -> tuple[str | None, list[str]]:
    """Return the value of one of pagelab's own long options, and the program's other arguments."""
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
    """Split the values of pg_ctl's -o into arguments, as the shell will."""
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
