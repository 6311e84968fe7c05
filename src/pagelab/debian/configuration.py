"""Turns the configuration files in a data directory into those of Debian's layout.

Every user's psql reads every cluster's postgresql.conf there, through pg_wrapper. So that file must be
public, and one line that Debian's stricter parser rejects would break the tools for all clusters.
"""

import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from pagelab.pgdata.config_files import INCLUDES, parse_line, quote_value, read_text, settings_text

MAIN = "postgresql.conf"
PRIVATE = "private.conf"  # It stays in the data directory.

_RULE_FILES = {"hba_file": "pg_hba.conf", "ident_file": "pg_ident.conf"}
MOVED_FILES = (MAIN, *_RULE_FILES.values())

# This is the grammar of read_conf_file in PgCommon.pm.
_DEBIAN_READS = re.compile(
    r"\s*[\w.]+\s*[=\s]\s*(?:'(?:[^']|'')*'|-?[A-Za-z\d][A-Za-z\d._:/+-]*)\s*(?:#.*)?", re.ASCII
)
# Any command, and any setting of an extension unless it is a short number or a switch, may hold a secret.
_SECRET_NAME = re.compile(r"conninfo|_command$|\..*(?:passw|secret|token|key)")
_HARMLESS_VALUE = re.compile(r"(?i)on|off|true|false|all|none|top|-?[\d.]{1,6} ?[a-z]{0,3}")
_SECRET_TEXT = re.compile(r"(?i)(?:passw(?:or)?d|secret|token|_key)\w*=|://[^/\s]*:[^/\s]*@")
_NAME_LIST = re.compile(r'#.*|"[^"]*"|(?<![^\s,])@(?:"([^"/][^"]*)"|([^\s,#"/][^\s,#"]*))')


class DebianFiles(NamedTuple):
    main: str
    private: str  # The lines of postgresql.conf that other users must not read.
    rules: dict[str, str]


def debian_files(
    data: Path,
    directory: Path,
    fixed: dict[str, str],
    defaults: dict[str, str],
    private_lines: Collection[str] = (),
) -> DebianFiles:
    """Return the files for `directory`. Includes have been written out already, or there never were any."""
    places = {setting: str(directory / name) for setting, name in _RULE_FILES.items()}
    fixed = {"data_directory": str(data), **places, **fixed}
    lines = (read_text(str(data / MAIN)) or "").removesuffix("\n").split("\n")
    assigned = [parse_line(line) for line in lines]
    secret_lines = {line for line in lines if line in private_lines or _is_secret(line)}
    # All assignments of a name go to the same file, so that the last one still wins.
    secret_names = {parse_line(line)[0] for line in secret_lines} - {""}
    public, private = [], []
    for line, (name, value) in zip(lines, assigned, strict=True):
        if name in fixed or (name == "cluster_name" and re.fullmatch(r"\d+/[\w.-]+", value)):
            public.append(f"# Replaced below: {line.strip()}")
        elif name in secret_names or line in secret_lines:
            private.append(_for_debian(line, name, value))
        elif name in INCLUDES:
            public.append(f"{name} {quote_value(str(data / value))}")
        else:
            public.append(_for_debian(line, name, value))
    kept = {parse_line(line)[0] for line in (*public, *private)}
    added = {name: value for name, value in defaults.items() if name not in kept} | fixed
    if private:  # It comes first, so that an edit of this file takes effect.
        public[:0] = [
            "# The settings that may hold a password:",
            f"include {quote_value(str(data / PRIVATE))}",
            "",
        ]
    return DebianFiles(
        "\n".join([*public, "", "# For Debian's cluster tools.", settings_text(added)]),
        "".join(f"{line}\n" for line in private),
        {name: _with_full_paths(read_text(str(data / name)) or "", data) for name in _RULE_FILES.values()},
    )


def _is_secret(line: str) -> bool:
    """A setting that is commented out is judged like one that is not."""
    name, value = parse_line(line.lstrip("# \t") if re.match(r"[#\s]*[\w.]+\s*=", line) else line)
    is_extensions_text = "." in name and not _HARMLESS_VALUE.fullmatch(value)
    return bool((value and (is_extensions_text or _SECRET_NAME.search(name))) or _SECRET_TEXT.search(line))


def _for_debian(line: str, name: str, value: str) -> str:
    return line if not name or _DEBIAN_READS.fullmatch(line) else f"{name} = {quote_value(value)}"


def _with_full_paths(rules: str, data: Path) -> str:
    """A list of names, written @FILE, is looked for beside the file that names it, and stays behind."""
    return _NAME_LIST.sub(lambda at: f'@"{data / (at[1] or at[2])}"' if at[1] or at[2] else at[0], rules)
