"""Translates the old cluster's configuration, wherever it lives, into files in the new data directory.

Includes are written out in place, which keeps the order of assignments and every comment.
"""

import os
import re
import stat
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from pagelab.convert.config.block_units import BlockUnits
from pagelab.convert.config.search import MAIN, default_rule_file, locate
from pagelab.convert.old_cluster.last_start import last_start
from pagelab.convert.results import Finding
from pagelab.errors import Refused
from pagelab.pgdata.config_files import INCLUDES, included_files, parse_line, quote_value, read_text
from pagelab.storage import read_file

AUTOMATIC = "postgresql.auto.conf"
CARRIED = "conf-files"  # This directory gets the keys and name lists that lay beside the old files.

_RULE_FILES = {"hba_file": "pg_hba.conf", "ident_file": "pg_ident.conf"}
_PLACES = ("config_file", "data_directory", "external_pid_file", *_RULE_FILES)
_NAMES_A_FILE = re.compile(r"\w+_file|ssl_crl_dir|krb_server_keyfile")
_RULE_INCLUDE = re.compile(rf'\s*({"|".join(INCLUDES)})\s+(?:"([^"]*)"|([^\s#]+))\s*(?:#.*)?$')
_RULE_TOKEN = re.compile(r'#.*|(?:"[^"]*"|[^\s,#"])+')


@dataclass
class Configuration:
    source: Path
    directory: Path  # The new data directory, as the settings spell it.
    files: dict[str, bytes] = field(default_factory=dict)  # The keys are paths within `directory`.
    settings: dict[str, str] = field(default_factory=dict)
    warnings: list[Finding] = field(default_factory=list)
    private_lines: set[str] = field(default_factory=set)  # They come from includes that not all can read.

    def settings_in(self, directory: Path) -> dict[str, str]:
        """Return the settings for a server that runs the new cluster while it is still in `directory`."""
        own_path = _path_pattern(self.directory)
        return {name: own_path.sub(lambda _: str(directory), value) for name, value in self.settings.items()}

    @property
    def carried_files(self) -> dict[str, bytes]:
        return {name: content for name, content in self.files.items() if name.startswith(f"{CARRIED}/")}

    @property
    def rules_without_files(self) -> str:
        """Return pg_hba.conf without its references to other files, so that any server can parse it."""
        return re.sub(rf'@"{CARRIED}/[^"]*"', "all", os.fsdecode(self.files.get("pg_hba.conf", b"")))


class Translation:
    def __init__(self, source: Path, old: Path, new: Path, units: BlockUnits) -> None:
        self._old, self._new, self._units = old, new, units
        self._result = Configuration(source, new)
        self._original: dict[str, str] = {}
        self._old_path = _path_pattern(old)
        self._options = last_start(old).settings

    def run(self) -> Configuration:
        result = self._result
        lines = list(self._lines(str(result.source), depth=0))
        automatic = list(self._lines(str(self._old / AUTOMATIC), depth=0, is_optional=True))
        if recorded := list(self._command_line()):
            lines += ["", "# The old server was last started with these on its command line.", *recorded]
            overridden = "# The command line overrode this: "
            automatic = [
                overridden + line if parse_line(line)[0] in self._options else line for line in automatic
            ]
        if pinned := self._units.pinned_defaults(self._original):
            lines += [
                "",
                "# These defaults are counted in blocks. Here they keep the size they had before conversion.",
            ]
            lines += (f"{name} = {quote_value(value)}" for name, value in pinned.items())
            result.settings |= pinned
            if "wal_buffers" in pinned:  # An explicit -1 from ALTER SYSTEM would win.
                automatic = [line for line in automatic if parse_line(line)[0] != "wal_buffers"]
        self._store(MAIN, lines)
        self._store(AUTOMATIC, automatic)
        for setting, name in _RULE_FILES.items():
            usual = default_rule_file(self._old, result.source, name)
            path = locate(self._old, self._original.get(setting, str(usual)), result.source.parent)
            self._store(name, list(self._rules(str(path), "", depth=0, is_optional=setting == "ident_file")))
        result.warnings += self._cautions()
        return result

    def _store(self, name: str, lines: list[str]) -> None:
        self._result.files[name] = os.fsencode("".join(f"{line}\n" for line in lines))

    def _lines(self, path: str, depth: int, *, is_optional: bool = False) -> Iterator[str]:
        for line in _read_lines(path, depth, is_optional):
            name, value = parse_line(line)
            if name in INCLUDES:
                yield f"# Written out below: {line.strip()}"
                for included in included_files(path, name, value):
                    lines = list(self._lines(included, depth + 1, is_optional=name == "include_if_exists"))
                    if lines and not _is_public(Path(included).resolve()):
                        self._result.private_lines.update(filter(str.strip, lines))
                    yield from lines
                    yield f"# End of {included!r}"
            elif name in _PLACES:
                self._original[name] = value
                yield f"# Of the old cluster: {line.strip()}"
            elif name:
                self._original[name] = value
                self._result.settings[name] = changed = self._value(name, value)
                yield line if changed == value else f"{name} = {quote_value(changed)}\t# was: {line.strip()}"
            else:
                yield line

    def _command_line(self) -> Iterator[str]:
        for name, value in self._options.items():
            self._original[name] = value
            if name not in _PLACES:
                self._result.settings[name] = changed = self._value(name, value)
                yield f"{name} = {quote_value(changed)}"

    def _value(self, name: str, value: str) -> str:
        if self._old_path.search(value):
            return self._old_path.sub(lambda _: str(self._new), value)
        path = Path(value)
        if (
            _NAMES_A_FILE.fullmatch(name)
            and path.is_relative_to(self._result.source.parent)
            and path.is_file()
        ):
            carried = self._carried_name(path.name)
            self._result.files[carried] = read_file(path) or b""
            return str(self._new / carried)
        changed = self._units.translated(name, value)
        if not self._units.keeps_size(name, value):
            detail = f"It was {value}; the nearest that the new server allows is {changed}."
            self._result.warnings.append(Finding("setting", f"{name} cannot keep its size", detail))
        return changed

    def _rules(self, path: str, prefix: str, depth: int, *, is_optional: bool = False) -> Iterator[str]:
        """Yield the lines of a pg_hba.conf or pg_ident.conf. `prefix` is the folder that they will be in."""

        def carry(token: re.Match[str]) -> str:
            if not token[0].startswith("@") or len(token[0]) == 1:
                return token[0]
            listed = os.path.join(os.path.dirname(path), token[0][1:].replace('"', ""))
            name = self._carried_name(os.path.basename(listed))
            self._store(name, [])  # This reserves the name before nested lists are read.
            self._store(name, list(self._rules(listed, f"{CARRIED}/", depth + 1)))
            return f'@"{name.removeprefix(prefix)}"'

        for line in _read_lines(path, depth, is_optional):
            if include := _RULE_INCLUDE.match(line):
                yield f"# Written out below: {line.strip()}"
                for included in included_files(path, include[1], include[2] or include[3]):
                    yield from self._rules(
                        included, prefix, depth + 1, is_optional=include[1] == "include_if_exists"
                    )
            else:
                yield _RULE_TOKEN.sub(carry, line)

    def _carried_name(self, name: str) -> str:
        numbered = (f"{CARRIED}/{name}.{number}" for number in range(1, len(self._result.files) + 1))
        choices = [f"{CARRIED}/{name}", *numbered]
        return next(choice for choice in choices if choice not in self._result.files)

    def _cautions(self) -> Iterator[Finding]:
        settings = self._result.settings
        if settings.get("archive_mode", "off").lower() not in ("off", "false", "no", "0"):
            detail = "The new WAL cannot be replayed on the old base backups. Its files have other names."
            yield Finding(
                "archive",
                "archiving is on",
                detail,
                "Take a new base backup. A tool that checks the system identifier needs a new archive.",
            )
        if settings.get("synchronous_standby_names"):
            hint = "Clear it until the standbys have been made again."
            yield Finding(
                "standbys",
                "commits will wait for synchronous_standby_names",
                "No standby follows the new cluster yet.",
                hint,
            )
        if names := [name for name in self._options if name not in _PLACES]:
            yield Finding(
                "options",
                "the old server was last started with settings on its command line",
                f"They are at the end of the new {MAIN}: {', '.join(names)}.",
                "Remove those that were meant for that one start.",
            )


def _is_public(file: Path) -> bool:
    is_reached = all(directory.stat().st_mode & stat.S_IXOTH for directory in file.parents)
    return is_reached and bool(file.stat().st_mode & stat.S_IROTH)


def _path_pattern(directory: Path) -> re.Pattern[str]:
    spellings = "|".join(re.escape(str(path)) for path in {directory, directory.resolve()})
    return re.compile(rf"(?<![\w.-])(?:{spellings})(?![\w.-])")


def _read_lines(path: str, depth: int, is_optional: bool) -> list[str]:
    text = read_text(path, depth)
    if text is None and not is_optional:
        raise Refused(
            f'the configuration file "{path}" is missing',
            hint="Restore it, or give another with --config-file.",
        )
    return text.removesuffix("\n").split("\n") if text else []
