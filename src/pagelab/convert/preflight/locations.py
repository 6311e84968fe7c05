"""Decides where the new cluster, its tablespaces and its WAL go, and checks that they can."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pagelab.base.accounts import server_account
from pagelab.base.files import free_bytes, nearest_existing, require_makeable
from pagelab.base.units import format_size
from pagelab.convert.new_cluster.staging import is_free, is_free_tablespace, is_free_wal_directory
from pagelab.convert.request import WAL_INSIDE, Request
from pagelab.convert.results import Finding
from pagelab.dispatch.launch import REACH_HINT
from pagelab.errors import Refused, did_you_mean
from pagelab.storage import FIRST_USER_OID, decode_name

if TYPE_CHECKING:
    from pagelab.convert.old_cluster.relations import OldCluster


@dataclass(frozen=True)
class Locations:
    new: Path | None
    version_directory: str
    tablespaces: dict[int, Path | None]  # None for one inside the data directory.
    wal: Path | None

    @property
    def outside(self) -> list[Path]:
        return [place for place in (*self.tablespaces.values(), self.wal) if place]

    def location_of(self, old: Path, relation_path: str) -> Path | None:
        top, oid, *_ = relation_path.removeprefix(f"{old}/").split("/")
        return (self.tablespaces.get(int(oid)) if top == "pg_tblspc" else None) or self.new


def require_new_place(request: Request) -> None:
    if (new := request.new) is None:
        return
    if problem := _overlap(new, request.old):
        raise Refused(
            f'the new cluster cannot be in "{new}"',
            detail=problem,
            hint="Choose a directory beside the old one.",
        )
    if not is_free(new):
        mount = " For a mount point, name a directory under it." if os.path.ismount(new) else ""
        raise Refused(
            f'"{new}" is not an empty directory', hint=f"Choose a new one; nothing was changed.{mount}"
        )
    _require_usable(new, request.old)


def find_locations(request: Request, old: "OldCluster") -> tuple[Locations, list[Finding]]:
    """Return the locations, and a blocker for each that is missing or cannot be used."""
    control, unused, blockers = request.control, dict(request.tablespaces), []
    locations = Locations(
        request.new, f"PG_{control.major}_{control.format.catalog_version}", {}, request.waldir
    )
    names = []
    for oid, raw_name in old.schemas[0].rows.select(
        "pg_tablespace", "oid", "spcname", least_oid=FIRST_USER_OID
    ):
        name, link = decode_name(raw_name), request.old / "pg_tblspc" / str(oid)
        keys = [key for key in unused if key == name or Path(key).resolve() == link.resolve()]
        locations.tablespaces[oid] = location = unused.pop(keys[0]) if keys else None
        names.append(name)
        if location is not None:
            others = [one for other, one in locations.tablespaces.items() if other != oid]
            if problem := _tablespace_problem(location, locations, others, request.old):
                blockers.append(
                    Finding(
                        "tablespace",
                        f'tablespace "{name}" cannot go to "{location}"',
                        problem,
                        "Choose another directory.",
                    )
                )
        elif link.is_symlink() and (request.new or not old.is_copy):
            detail = f'It is in "{link.resolve()}", where the two clusters would write the same files.'
            hint = f"Pass --tablespace {link.resolve()}=NEW_DIRECTORY."
            blockers.append(Finding("tablespace", f'tablespace "{name}" needs a new place', detail, hint))
    for key in unused if not old.is_copy else ():
        hint = (
            did_you_mean(key, names)
            + f"Name its directory or its name. There are: {', '.join(names) or 'none'}."
        )
        raise Refused(f'the old cluster has no tablespace "{key}", or it is given twice', hint=hint)
    return locations, [*blockers, *_wal_blockers(request, locations)]


def shortages(needs: Iterable[tuple[Path | None, int]]) -> Iterator[Finding]:
    """Yield a blocker for each disk that is too full. `needs` pairs directories with their bytes."""
    by_place, by_device = Counter[Path | None](), Counter[int]()
    examples: dict[int, Path] = {}
    for place, size in needs:
        by_place[place] += size
    for place, size in by_place.items():
        if place is not None:
            device = nearest_existing(place).stat().st_dev
            by_device[device] += size
            examples.setdefault(device, place)
    for device, size in by_device.items():
        if size > (free := free_bytes(examples[device])):
            detail = f"The conversion needs {format_size(size)} there, and {format_size(free)} is free."
            yield Finding(
                "disk-space",
                f'there is too little disk space for "{examples[device]}"',
                detail,
                "Free some, or choose another disk.",
            )


def _wal_blockers(request: Request, locations: Locations) -> Iterator[Finding]:
    old_wal, wal = request.old / "pg_wal", locations.wal
    if wal is None:
        if old_wal.is_symlink() or os.path.ismount(old_wal):
            yield Finding(
                WAL_INSIDE,
                "the old cluster keeps its WAL apart from its data",
                f'It is in "{old_wal.resolve()}". Without --waldir, the new WAL shares the data\'s volume.',
                f"Pass --waldir NEW_DIRECTORY, or --accept {WAL_INSIDE}.",
            )
        return
    problem = _overlap(wal, request.old)
    for other in filter(None, (locations.new, *locations.tablespaces.values())):
        if wal.is_relative_to(other) or other.is_relative_to(wal):
            problem = f'It overlaps "{other}".'
    if not problem and not is_free_wal_directory(wal, locations.new):
        problem = "It is not an empty directory."
    if problem:
        yield Finding(
            "wal-directory", f'the new WAL cannot go to "{wal}"', problem, "Choose another directory."
        )
    else:
        _require_usable(wal, request.old)


def _tablespace_problem(location: Path, locations: Locations, others: list[Path | None], old: Path) -> str:
    if problem := _overlap(location / locations.version_directory, old):
        return problem
    if location in others:
        return "Another tablespace goes there too."
    if locations.new and (
        location.is_relative_to(locations.new)
        or locations.new.is_relative_to(location / locations.version_directory)
    ):
        return "It overlaps the new data directory."
    if not is_free_tablespace(location, locations.version_directory, locations.new):
        return f"It is not a directory, or already holds {locations.version_directory}."
    _require_usable(location, old)
    return ""


def _overlap(place: Path, old: Path) -> str:
    links = [old / "pg_wal", *(old / "pg_tblspc").glob("*")]
    for part in (one.resolve() for one in [old, *links]):
        if place.is_relative_to(part) or part.is_relative_to(place):
            return f'It overlaps "{part}", which belongs to the old cluster.'
    return ""


def _require_usable(place: Path, old: Path) -> None:
    require_makeable(place)
    server_account(old).require_reach(place.parent, "the place of", REACH_HINT)
