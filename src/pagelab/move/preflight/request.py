"""Reads and validates the options of a move."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from pagelab import convert
from pagelab.base.accounts import StrPath
from pagelab.base.units import MB, parse_block_size, parse_size
from pagelab.build import SETTING_NAME
from pagelab.debian import check_name
from pagelab.errors import Refused
from pagelab.pgdata.majors import READABLE_MAJORS, READABLE_RANGE

UNIDENTIFIED_ROWS, BACKGROUND_WORKERS, SYNCHRONOUS_STANDBYS, NO_WAY_BACK = _OWN_ACCEPTABLE = (
    "unidentified-rows",
    "background-workers",
    "synchronous-standbys",
    "no-way-back",
)
_LEAST_WAL_BYTES = 32 * MB


class MoveOptions(convert.Options, total=False):
    pg: int | None
    port: int | None
    address: str | None
    copy_from: StrPath | None
    max_wal: str | int | None
    settings: Mapping[str, str]


@dataclass(frozen=True)
class Request:
    new: Path | None
    conversion: convert.Options
    accepted: frozenset[str]
    pg: int | None
    port: int | None
    address: str | None
    copy_from: StrPath | None
    max_wal_bytes: int | None
    settings: dict[str, str]
    debian_cluster: str | None


def make_request(new: StrPath | None, options: MoveOptions) -> Request:
    if unknown := sorted(options.keys() - (MoveOptions.__annotations__.keys() - {"config_file"})):
        raise TypeError(f"unexpected keyword argument {unknown[0]!r}")
    accepted = convert.accepted_kinds(options.get("accept", ()), (*_OWN_ACCEPTABLE, *convert.ACCEPTABLE))
    conversion = convert.Options()
    conversion.update({name: options[name] for name in options if name in convert.Options.__annotations__})  # type: ignore[literal-required, typeddict-item]
    debian_cluster = conversion.pop("debian_cluster", None)  # The move registers it, once it is closed.
    conversion["accept"] = accepted.intersection(convert.ACCEPTABLE)
    if (size := options.get("block_size")) is not None:
        parse_block_size(size)
    pg, port, max_wal = options.get("pg"), options.get("port"), options.get("max_wal")
    if pg is not None and pg not in READABLE_MAJORS:
        raise Refused(f"--pg {pg} is out of range", hint=f"Give a major version from {READABLE_RANGE}.")
    if port is not None and not 0 < port < 1 << 16:
        raise Refused(f"--port {port} is out of range", hint="Give 1 to 65535.")
    max_wal_bytes = None if max_wal is None else parse_size(max_wal)
    if max_wal_bytes is not None and max_wal_bytes < _LEAST_WAL_BYTES:
        raise Refused(f"--max-wal {max_wal} is too small", hint="Give at least 32MB, with the unit.")
    settings = {name.lower(): value for name, value in options.get("settings", {}).items()}
    for name in settings:
        if not re.fullmatch(SETTING_NAME, name) or name == "port":
            hint = "Write --set NAME=VALUE, and give the port with --port."
            raise Refused(f'--set cannot set "{name}"', hint=hint)
    place = None if new is None else Path(new).resolve()
    if debian_cluster is not None:
        check_name(debian_cluster, place)
    address, copy_from = options.get("address"), options.get("copy_from")
    return Request(
        place, conversion, accepted, pg, port, address, copy_from, max_wal_bytes, settings, debian_cluster
    )
