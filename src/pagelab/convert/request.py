"""Reads and validates the options of a conversion, before any build is made."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypedDict

from pagelab.base.accounts import StrPath
from pagelab.base.units import GB, MB, exact_size, parse_block_size, parse_size
from pagelab.build import Spec, parse_spec
from pagelab.dispatch.data_directories import data_directory_behind
from pagelab.errors import Refused, did_you_mean
from pagelab.geometry import DEFAULT_BLOCK_SIZE, DEFAULT_SEGMENT_BYTES, WAL_BLOCK_SIZES
from pagelab.pgdata.control import Control, read_control
from pagelab.registry.builds import STOCK_LINEAGE
from pagelab.registry.clusters import format_pairs, read_needs

TID_COLUMNS, LOST_SLOTS, POSSIBLE_LOSS, DECLARED_WIDTHS, WAL_INSIDE = ACCEPTABLE = (
    "tid-columns",
    "lost-slots",
    "possible-loss",
    "declared-widths",
    "wal-inside",
)
DEFAULT_WORK_MEM_BYTES = 256 * MB
STOCK_SIZES = (DEFAULT_BLOCK_SIZE, DEFAULT_BLOCK_SIZE, DEFAULT_SEGMENT_BYTES)

_WORK_MEM_BYTES = range(MB, 1024 * GB + 1)
_MOST_JOBS = 256


class Options(TypedDict, total=False):
    block_size: str | int | None
    wal_block_size: str | int | None
    spec: str
    bindir: StrPath | None
    config_file: StrPath | None
    tablespaces: Mapping[str, StrPath]
    waldir: StrPath | None
    defer_indexes: Iterable[str]
    accept: Iterable[str]
    data_checksums: bool
    verify: bool
    jobs: int | None
    work_mem: str | int
    debian_cluster: str | None


@dataclass(frozen=True)
class Request:
    old: Path
    new: Path | None
    control: Control
    spec: Spec
    block_size: int | None  # This and the next are None unless the user gave them.
    wal_block_size: int | None
    config_file: Path | None
    tablespaces: dict[str, Path]
    waldir: Path | None
    deferred_indexes: tuple[str, ...]
    accepted: frozenset[str]
    has_checksums: bool
    verify: bool
    jobs: int | None
    work_mem_bytes: int
    debian_cluster: str | None
    uses_up_old: bool = False  # The old cluster is a scratch copy, which need not survive.


def make_request(old: StrPath, new: StrPath | None, options: Options) -> Request:
    if unknown := sorted(options.keys() - Options.__annotations__.keys()):
        raise TypeError(f"unexpected keyword argument {unknown[0]!r}")
    given, directory = Path(os.path.abspath(old)), find_cluster(old)
    control = read_control(directory)
    block, wal_block, config_file = map(options.get, ("block_size", "wal_block_size", "config_file"))
    block_size = None if block is None else parse_block_size(str(block))
    wal_block_size = None if wal_block is None else parse_block_size(str(wal_block), WAL_BLOCK_SIZES)
    if config_file is None and given != directory:
        config_file = given / "postgresql.conf"
    return Request(
        old=directory,
        new=None if new is None else Path(new).resolve(),
        control=control,
        spec=_target_spec(directory, control, block_size, wal_block_size, options),
        block_size=block_size,
        wal_block_size=wal_block_size,
        config_file=None if config_file is None else Path(os.path.abspath(str(config_file))),
        tablespaces={name: Path(path).resolve() for name, path in options.get("tablespaces", {}).items()},
        waldir=None if (waldir := options.get("waldir")) is None else Path(waldir).resolve(),
        deferred_indexes=tuple(_listed(options.get("defer_indexes", ()))),
        accepted=accepted_kinds(options.get("accept", ()), ACCEPTABLE),
        has_checksums=bool(control.checksum_version or options.get("data_checksums")),
        verify=options.get("verify", False),
        jobs=checked_jobs(options.get("jobs")),
        work_mem_bytes=_work_mem(options.get("work_mem", DEFAULT_WORK_MEM_BYTES)),
        debian_cluster=options.get("debian_cluster"),
    )


def find_cluster(path: StrPath) -> Path:
    return Path(os.path.abspath(data_directory_behind(os.fspath(path))))


def checked_jobs(jobs: int | None) -> int | None:
    if jobs is not None and not 1 <= jobs <= _MOST_JOBS:
        raise Refused(f"--jobs {jobs} is out of range", hint=f"Ask for 1 to {_MOST_JOBS}.")
    return jobs


def _target_spec(
    old: Path, control: Control, block_size: int | None, wal_block_size: int | None, options: Options
) -> Spec:
    """Choose the new build. The major, the sizes and any patches that are not given stay as they were."""
    own, bindir = options.get("spec", ""), options.get("bindir")
    asked = parse_spec(own)
    if asked.settings:
        raise Refused("--spec cannot change settings here", hint="Edit the new cluster's postgresql.conf.")
    if bindir is not None or asked.bindir or asked.stock:
        if bindir is not None and own:
            raise Refused("--bindir and --spec both name the new server", hint="Give one of them.")
        return asked if bindir is None else Spec(bindir=os.path.abspath(bindir))
    needs = read_needs(str(old))
    inherited = [f"pg={control.major}", *format_pairs(control.format)]
    if needs.lineage not in ("", STOCK_LINEAGE) and not own:
        inherited.insert(0, needs.spec)
    spec = parse_spec(*inherited, own)
    spec = replace(
        spec, block_size=block_size or spec.block_size, wal_block_size=wal_block_size or spec.wal_block_size
    )
    if int(spec.pg.partition(".")[0]) != control.major:
        hint = "Convert first, then run pg_upgrade; or the other way round."
        raise Refused(f"a conversion keeps the major version, which is {control.major}", hint=hint)
    is_still_stock = (spec.block_size, spec.wal_block_size, spec.segment_bytes) == STOCK_SIZES and not own
    return parse_spec(needs.spec) if needs.lineage == STOCK_LINEAGE and is_still_stock else spec


def _listed(words: Iterable[str]) -> Iterable[str]:
    return [words] if isinstance(words, str) else words


def accepted_kinds(words: Iterable[str], choices: tuple[str, ...]) -> frozenset[str]:
    accepted = frozenset(word.strip() for one in _listed(words) for word in one.split(","))
    for word in accepted.difference(choices):
        hint = did_you_mean(word, choices) + f"Choose among {', '.join(choices)}."
        raise Refused(f'invalid value "{word}" for --accept', hint=hint)
    return accepted


def _work_mem(given: str | int) -> int:
    if (size := parse_size(given)) not in _WORK_MEM_BYTES:
        limits = f"{exact_size(_WORK_MEM_BYTES[0])} to {exact_size(_WORK_MEM_BYTES[-1])}"
        raise Refused(f"--work-mem {exact_size(size)} is out of range", hint=f"Give {limits}, with the unit.")
    return size
