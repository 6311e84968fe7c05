"""Each variant's settings: checked before measuring, and made equal in bytes across block sizes."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psycopg

from pagelab.base.accounts import server_account
from pagelab.base.processes import last_lines, run_program
from pagelab.base.units import KB, MB, exact_size, format_size, parse_size
from pagelab.errors import Refused, ServerFailed, did_you_mean
from pagelab.lab.data.cluster_settings import server_settings_of
from pagelab.lab.rounds.machine import available_memory_bytes, supports_direct_io
from pagelab.lab.study import steady_settings
from pagelab.lab.study.variants import Variant
from pagelab.lab.study.workload import Workload
from pagelab.pgdata.block_settings import nearest_allowed_bytes
from pagelab.server import Server, setting_options

SUPERUSER = "pagelab"

# An idle server must do no background work while another is timed, and none may contact other hosts.
QUIET = {
    "archive_mode": "off",
    "autovacuum": "off",
    "bgwriter_lru_maxpages": "0",
    "checkpoint_timeout": "1d",
    "log_checkpoints": "off",
    "log_line_prefix": "%n ",
    "max_logical_replication_workers": "0",
    "max_wal_size": "256GB",
    "restart_after_crash": "off",
}

# With these, a server's log gets neither the replayed statements nor the errors that quote their values.
_PRIVATE_VALUES = {
    "log_min_messages": "log",
    "log_min_error_statement": "panic",
    "log_error_verbosity": "terse",
}

_RESERVED = re.compile(
    r"config_file|data_directory|external_pid_file|hba_file|ident_file|listen_addresses|port|log_destination"
    r"|log_line_prefix|logging_collector|unix_socket_\w+"
)
_CACHE_SETTINGS = ("shared_buffers", "effective_cache_size")
SMALLEST_DIRECT_IO_BLOCK = 4 * KB


class Setting(NamedTuple):
    value: str
    unit: str
    default: str
    least: str
    most: str
    is_default: bool

    @property
    def block_bytes(self) -> int:
        """Return the size of the setting's unit if it is counted in blocks, and otherwise 0."""
        return parse_size(self.unit) if re.fullmatch(r"\d+kB", self.unit) else 0

    def __str__(self) -> str:
        if re.fullmatch(r"\d*[kM]?B", self.unit) and int(self.value) > 0:
            return exact_size(int(self.value) * (self.block_bytes or parse_size(f"1{self.unit}")))
        return self.value + (self.unit if self.unit in ("us", "ms", "s", "min") else "")


@dataclass(frozen=True)
class Tuning:
    given: list[dict[str, str]]  # The settings that each variant's server is started with.
    effective: list[dict[str, str]]  # Its settings that are not the default or count blocks, with units.
    warnings: list[str]


class Tuner:
    """Works out each variant's settings, by asking its own server on an empty cluster."""

    def __init__(self, variants: list[Variant], clusters: list[Path]) -> None:
        self._variants = variants
        self._clusters = clusters
        self._answers: dict[tuple[object, ...], dict[str, Setting]] = {}
        self._known = [self._read_settings(position, {}) for position in range(len(variants))]
        for variant, known in zip(variants, self._known, strict=True):
            _check_names(variant.spec.settings, known, f'variant "{variant.label}"')

    @property
    def setting_names(self) -> list[str]:
        return list(dict.fromkeys(name for known in self._known for name in known))

    def tune(self, workload: Workload, cache_bytes: int = 0) -> Tuning:
        """Work out the settings for a workload. `cache_bytes` is the size that --memory stands for."""
        of_lab = self._of_lab(workload)
        cache_names = [name for name in _CACHE_SETTINGS if cache_bytes and name not in workload.point]
        cache = dict.fromkeys(cache_names, exact_size(cache_bytes))
        direct, warnings = self._direct_io() if workload.direct_io else ({}, [])
        of_cluster = server_settings_of(Path(workload.dataset.cluster)) if workload.dataset.cluster else {}
        given = []
        for variant, known in zip(self._variants, self._known, strict=True):
            # A patch may add the setting that is swept. The other sides then stay as they are.
            lacking = [
                name
                for name in workload.settings
                if name in workload.point and name not in known and name in self.setting_names
            ]
            warnings += [f'"{variant.label}" has no {name}, so it ignores that sweep.' for name in lacking]
            of_workload = {name: value for name, value in workload.settings.items() if name not in lacking}
            _check_names(of_workload, known, f'workload "{workload.label}"')
            inherited = {name: value for name, value in of_cluster.items() if name in known}
            given.append(of_lab | inherited | of_workload | cache | direct | variant.spec.settings)
        self._check_memory(given, 2 if workload.standby else 1)
        shown = [self._read_settings(position, settings) for position, settings in enumerate(given)]
        asked = [dict(settings) for settings in given]
        for position in range(1, len(given)):
            if _block_sizes(shown[position]) != _block_sizes(shown[0]):
                equal, unequal = _equal_in_bytes(shown[0], shown[position], asked[0], asked[position])
                given[position] |= equal
                shown[position] = self._read_settings(position, given[position])
                if unequal:
                    label, names = self._variants[position].label, ", ".join(unequal)
                    warnings.append(f'On "{label}", these settings cannot match the baseline\'s: {names}.')
        for variant, settings, found in zip(self._variants, given, shown, strict=True):
            if unknown := [name for name in settings if name not in (*found, steady_settings.SPACING_FACTOR)]:
                _check_library_settings(unknown, [name for each in shown for name in each], variant)
                warnings.append(f'No loaded library of "{variant.label}" defines {", ".join(unknown)}.')
        effective = [_effective(found) for found in shown]
        if workload.steady:
            given = [self._for_turns(workload, *side) for side in zip(given, shown, strict=True)]
        if workload.steady and not self._is_spacing_given(workload):
            for settings in given:
                settings["checkpoint_timeout"] = steady_settings.own_checkpoint_timeout(
                    workload, len(given), settings
                )
        elif any(steady_settings.SPACING_FACTOR in settings for settings in given) and workload.is_continuous:
            hint = "Add --steady, and leave out checkpoint_timeout and max_wal_size."
            raise Refused(f"{steady_settings.SPACING_FACTOR} has no effect here", hint=hint)
        if workload.log:
            given = [settings | _PRIVATE_VALUES for settings in given]
        return Tuning(given, effective, warnings)

    def _of_lab(self, workload: Workload) -> dict[str, str]:
        if not workload.steady:
            return QUIET
        return steady_settings.steady_defaults(QUIET, is_spacing_given=self._is_spacing_given(workload))

    def _is_spacing_given(self, workload: Workload) -> bool:
        asked = [workload.settings, *(variant.spec.settings for variant in self._variants)]
        return any(name in settings for settings in asked for name in steady_settings.SPACING)

    def _for_turns(
        self, workload: Workload, given: dict[str, str], shown: dict[str, Setting]
    ) -> dict[str, str]:
        """Stretch the timers of a steady server, since it runs for only its share of the time."""
        stretch = steady_settings.stretch_of(workload, len(self._variants))
        timers = {
            name: f"{min(int(shown[name].value) * stretch, int(shown[name].most))}{shown[name].unit}"
            for name in steady_settings.TIMERS
        }
        return given | timers | steady_settings.REQUIRED

    def _read_settings(self, position: int, settings: dict[str, str]) -> dict[str, Setting]:
        variant = self._variants[position]
        key = (variant.install.identity, *sorted(settings.items()))
        if key not in self._answers:
            quick = {"fsync": "off"} if not settings else {}
            arguments = as_arguments(quick | settings)
            server = Server(variant.install.bindir, self._clusters[position], arguments, superuser=SUPERUSER)
            try:
                with server, server.connect() as connection:
                    rows = connection.execute(
                        "SELECT lower(name), setting, coalesce(unit, ''), boot_val, min_val, max_val,"
                        " source IN ('default', 'override') FROM pg_settings"
                    ).fetchall()
            except ServerFailed as error:
                raise _bad_settings(variant, error) from None
            except psycopg.Error as error:
                raise Refused(
                    f'the settings of variant "{variant.label}" stop the lab\'s own queries',
                    detail=str(error).splitlines()[0],
                    hint="Raise the limit that this names. Nothing was measured.",
                ) from None
            self._answers[key] = {name: Setting(*fields) for name, *fields in rows}
        return self._answers[key]

    def _check_memory(self, given: list[dict[str, str]], servers_a_side: int) -> None:
        needs = [self._shared_memory_bytes(*side) for side in enumerate(given)] * servers_a_side
        if sum(needs) > (available := available_memory_bytes()):
            raise Refused(
                "the servers together need more memory than this machine has",
                detail=f"They run at once and need {' + '.join(map(format_size, needs))} of shared memory; "
                f"{format_size(available)} is available.",
                hint="Lower shared_buffers, or compare fewer variants at a time.",
            )

    def _shared_memory_bytes(self, position: int, settings: dict[str, str]) -> int:
        """Ask `postgres -C`, because starting the server would already allocate the memory."""
        variant, known = self._variants[position], self._known[position]
        name = "shared_memory_size" if "shared_memory_size" in known else "shared_buffers"
        command = [str(variant.install.bindir / "postgres"), "-D", str(self._clusters[position])]
        command += setting_options(as_arguments(settings))
        try:
            count = int(run_program([*command, "-C", name], server_account()))
        except ServerFailed as error:
            raise _bad_settings(variant, error) from None
        return count * (known[name].block_bytes or MB)

    def _direct_io(self) -> tuple[dict[str, str], list[str]]:
        """Return the setting for direct I/O if every variant supports it, and otherwise a warning."""
        if supports_direct_io(self._clusters[0]) and all(
            "debug_io_direct" in known and _block_sizes(known)[0] >= SMALLEST_DIRECT_IO_BLOCK
            for known in self._known
        ):
            return {"debug_io_direct": "data"}, []
        why = "it needs PostgreSQL 16, blocks of 4 kB or more, and a filesystem that supports it"
        return {}, [f"Direct I/O is off for all variants ({why}), so reads may come from the kernel's cache."]


def as_arguments(settings: dict[str, str]) -> dict[str, str]:
    """Prepare settings for a server's command line, so that they arrive as UTF-8 whatever our locale."""
    return {name: os.fsdecode(value.encode(errors="surrogateescape")) for name, value in settings.items()}


def _check_library_settings(names: list[str], known: list[str], variant: Variant) -> None:
    """Refuse a misspelt setting of a library. The server would ignore it and hide the change under test."""
    libraries = {name.partition(".")[0] for name in known if "." in name}
    for name in names:
        if name not in known and name.partition(".")[0] in libraries:
            hint = did_you_mean(name, known) + "Nothing was measured."
            subject = f'variant "{variant.label}"'
            raise Refused(f'{subject} sets "{name}", which its library does not know', hint=hint)


def _check_names(settings: dict[str, str], known: dict[str, Setting], subject: str) -> None:
    for name in settings:
        if _RESERVED.fullmatch(name):
            raise Refused(f"{subject} sets {name}, which the lab needs to control", hint="Leave it out.")
        if name not in known and "." not in name:
            hint = did_you_mean(name, list(known)) + "Nothing was measured."
            raise Refused(f'{subject} sets "{name}", which its server does not know', hint=hint)


def _bad_settings(variant: Variant, error: ServerFailed) -> Refused:
    return Refused(
        f'the server of variant "{variant.label}" does not accept its settings',
        detail=last_lines(re.sub(r"(?m)^.*?(?=FATAL|ERROR|DETAIL|HINT|LOG)", "", error.detail), 4),
        hint="Correct them. Nothing was measured.",
    )


def _block_sizes(shown: dict[str, Setting]) -> tuple[int, int]:
    return int(shown["block_size"].value), int(shown["wal_block_size"].value)


def _equal_in_bytes(
    baseline: dict[str, Setting],
    other: dict[str, Setting],
    asked_of_baseline: dict[str, str],
    asked: dict[str, str],
) -> tuple[dict[str, str], list[str]]:
    """Return the settings that make `other` match the baseline in bytes, and those that cannot match."""
    equal, unequal = {}, []
    for name, setting in other.items():
        reference = baseline.get(name)
        if not (reference and setting.block_bytes and reference.block_bytes) or name == "segment_size":
            continue
        if name in asked and asked[name] != asked_of_baseline.get(name):
            continue  # This difference is what the user is comparing.
        is_only_the_baselines = name in asked_of_baseline and name not in asked
        if is_only_the_baselines and name == "shared_buffers":
            continue  # initdb writes it in bytes.
        wanted_blocks = int(reference.default if is_only_the_baselines else reference.value)
        wanted_bytes = wanted_blocks * reference.block_bytes
        if wanted_bytes <= 0 or wanted_bytes == int(setting.value) * setting.block_bytes:
            continue
        nearest_bytes = nearest_allowed_bytes(
            name, wanted_bytes, setting.block_bytes, int(setting.least), int(setting.most)
        )
        equal[name] = exact_size(nearest_bytes)
        if nearest_bytes != wanted_bytes:
            unequal.append(f"{name} ({equal[name]} against {exact_size(wanted_bytes)})")
    return equal, unequal


def _effective(shown: dict[str, Setting]) -> dict[str, str]:
    always_shown = ("block_size", "wal_block_size", "data_checksums", "debug_assertions")
    return {
        name: str(setting)
        for name, setting in shown.items()
        if (setting.block_bytes or not setting.is_default or name in always_shown)
        and not _RESERVED.fullmatch(name)
    }
