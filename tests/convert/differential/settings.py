"""Random settings at every level. Each has one winning level, and other values that must lose to it."""

from dataclasses import dataclass

from psycopg import sql

from differential.clusters import DATABASE, OWNER, SUPERUSER, VISITOR, append, running
from differential.model import Fault, Piece, Question
from pagelab.base.accounts import server_account
from pagelab.pgdata.config_files import quote_value

# The values are spelled as the server shows them.
_VALUES = {
    "default_text_search_config": ["pg_catalog.english", "pg_catalog.simple", "pg_catalog.german"],
    "TimeZone": ["Asia/Tokyo", "America/Los_Angeles", "Pacific/Kiritimati"],
    "bytea_output": ["escape", "hex"],
    "DateStyle": ["German, DMY", "SQL, DMY", "SQL, MDY"],
    "IntervalStyle": ["iso_8601", "sql_standard", "postgres_verbose"],
    "extra_float_digits": ["-6", "-3", "0"],
    "search_path": ["public, app, pg_catalog", "public, app", "public"],
    "app.lang": ["de", "pt BR", "l'autre"],
}
SHADOWING_PATH = _VALUES["search_path"][0]

_FILES = {"postgresql.conf": "postgresql.conf", "include": "site.conf", "include_dir": "conf.d/local.conf"}
_COMMAND_LINE = "command line"
_ALTER_SYSTEM = "alter system"
# From the weakest to the strongest.
_LEVELS = [
    *_FILES,
    _ALTER_SYSTEM,
    _COMMAND_LINE,
    "alter role all",
    f"alter database {DATABASE}",
    f"alter role {OWNER}",
    f"alter role {OWNER} in database {DATABASE}",
]
# No writer ever sees what is set here.
_UNRELATED_LEVELS = [
    "alter database postgres",
    f"alter role {OWNER} in database postgres",
    f"alter role {VISITOR}",
]
_STRICT_RULES = "strict_hba.conf"


@dataclass(frozen=True)
class Settings:
    effective: dict  # The values that the owner's sessions see, by name.
    assignments: list  # Triples of a level, a name and a value.
    has_strict_rules: bool  # The command line names a file of rules that keeps the visitor out.
    uses_long_options: bool

    def command_line(self, directory):
        pairs = [(name, value) for level, name, value in self.assignments if level == _COMMAND_LINE]
        if self.has_strict_rules:
            pairs.append(("hba_file", directory / _STRICT_RULES))
        if self.uses_long_options:
            return [f"--{name.replace('_', '-')}={value}" for name, value in pairs]
        return [word for name, value in pairs for word in ("-c", f"{name}={value}")]

    def apply(self, bindir, directory):
        """Store all but the command line in a stopped cluster."""
        (directory / "conf.d").mkdir()
        server_account().give(directory / "conf.d")
        for file_level, file in _FILES.items():
            chosen = [(name, value) for level, name, value in self.assignments if level == file_level]
            append(directory / file, "".join(f"{name} = {quote_value(value)}\n" for name, value in chosen))
        append(directory / "postgresql.conf", "include 'site.conf'\ninclude_dir 'conf.d'\n")
        append(directory / _STRICT_RULES, f"local all {VISITOR} reject\nlocal all all trust\n")
        with running(bindir, directory) as server, server.connect(SUPERUSER) as connection:
            for level, name, value in self.assignments:
                if level.startswith("alter"):
                    written = value if name == "search_path" else sql.quote(value)
                    connection.execute(f"{level} set {name} = {written}")

    def piece(self):
        questions = [
            Question(f"select current_setting('{name}', true)", None, Fault.WRONG_SETTING, [(value,)])
            for name, value in self.effective.items()
        ]
        return Piece("settings", steps=questions, traits={level for level, _, _ in self.assignments})


def random_settings(rng, required):
    """`required` has the values that the scenario depends on."""
    effective = {name: rng.choice(values) for name, values in _VALUES.items() if rng.random() < 0.7}
    effective |= required
    levels = [level for level in _LEVELS if rng.random() < 0.5] or [rng.choice(_LEVELS)]
    assignments = []
    for name, value in effective.items():
        winner = rng.choice(levels)
        losers = [*levels[: levels.index(winner)], *_UNRELATED_LEVELS]
        others = [other for other in _VALUES[name] if other != value]
        assignments += [(level, name, rng.choice(others)) for level in losers if rng.random() < 0.3]
        assignments.append((winner, name, value))
    has_strict_rules = _COMMAND_LINE in levels and rng.random() < 0.3
    return Settings(effective, assignments, has_strict_rules, rng.random() < 0.5)
