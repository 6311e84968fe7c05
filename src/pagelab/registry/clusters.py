"""Choose the build that runs a cluster.

pg_control says which builds can open the cluster. A marker file in the data directory says which one made it,
and is included in copies and base backups. A cluster without a marker gets a plain build.
"""

import os
import zlib
from typing import NamedTuple

from pagelab.base.home import home_directory
from pagelab.base.units import exact_size, short_size
from pagelab.errors import Corrupt, Refused
from pagelab.geometry import DEFAULT_BLOCK_SIZE, DEFAULT_SEGMENT_BYTES
from pagelab.pgdata.control import ClusterFormat, read_format, recorded_major, released_major
from pagelab.registry.builds import Build, list_builds, read_record

MARKER = "pagelab.json"
MARKER_VERSION = 1


class Needs(NamedTuple):
    format: ClusterFormat
    lineage: str = ""
    spec: str = ""
    features: tuple[str, ...] = ()

    def are_met_by(self, build: Build) -> bool:
        is_compatible = build.format == self.format and build.lineage == self.lineage
        return is_compatible and set(self.features) <= set(build.features) and build.runs_here


def marker_for(build: Build) -> dict[str, object]:
    fields = {"lineage": build.lineage, "spec": build.spec, "features": build.features}
    return {"format_version": MARKER_VERSION, **fields}


def read_needs(data_directory: str) -> Needs:
    found = read_format(data_directory)
    path = os.path.join(data_directory, MARKER)
    remedy = "Restore it from a backup; or delete it, if the cluster was made with a plain build."
    marker = read_record(path, MARKER_VERSION, remedy)
    if marker is None:
        return Needs(found)
    try:
        return Needs(found, marker["lineage"], marker["spec"], tuple(marker["features"]))
    except (KeyError, TypeError):
        raise Corrupt(f'"{path}" is damaged', hint=remedy) from None


def build_for(data_directory: str | os.PathLike[str]) -> Build:
    """Return the newest minor release that can run a cluster, at the highest CPU level that runs here."""
    needs = read_needs(os.fspath(data_directory))
    builds = list_builds()
    for build in builds:
        if needs.are_met_by(build):
            return build
    raise _no_build(os.fspath(data_directory), needs, builds)


def newest_plain_build() -> Build:
    for build in list_builds():
        if build.is_plain and build.runs_here:
            return build
    raise Refused(
        f'there is no plain build in "{home_directory()}"',
        detail="A program that names no cluster runs from the newest build without patches or flags.",
        hint="Make one with `pagelab builds add 8k`, or name another: pagelab exec --build SPEC PROGRAM",
    )


def format_pairs(found: ClusterFormat) -> list[str]:
    """Return the sizes of a format as the key=value pairs of a SPEC."""
    pairs = [f"block={short_size(found.block_size)}"]
    if found.wal_block_size != DEFAULT_BLOCK_SIZE:
        pairs.append(f"wal-block={short_size(found.wal_block_size)}")
    if found.segment_bytes != DEFAULT_SEGMENT_BYTES:
        pairs.append(f"segment={exact_size(found.segment_bytes)}")
    return pairs


def remember_cluster(data_directory: str) -> None:
    """Record a cluster so that its build is not removed. Do nothing if the home is read-only."""
    path = os.path.realpath(data_directory)
    name = f"{zlib.crc32(os.fsencode(path)):08x}{zlib.adler32(os.fsencode(path)):08x}"
    try:
        os.makedirs(_known_directory(), exist_ok=True)
        os.symlink(path, os.path.join(_known_directory(), name))
    except OSError:
        return


def known_clusters() -> list[str]:
    root = _known_directory()
    links = [os.path.join(root, name) for name in os.listdir(root)] if os.path.isdir(root) else []
    return sorted({*(os.readlink(link) for link in links if os.path.exists(link)), *_started_by_debian()})


def _started_by_debian() -> list[str]:
    """pg_ctlcluster starts a build without pagelab, so only Debian's files say where the data is by now."""
    import glob

    from pagelab.pgdata.config_files import read_settings

    found = []
    root = os.environ.get("PG_CLUSTER_CONF_ROOT") or "/etc/postgresql"
    for configuration in glob.glob(f"{glob.escape(root)}/*/*/"):
        try:
            if f"{home_directory()}/" in read_settings(f"{configuration}pg_ctl.conf").get(
                "pg_ctl_options", ""
            ):
                found.append(read_settings(f"{configuration}postgresql.conf").get("data_directory", ""))
        except Refused:  # It is private to another user, whose builds are in another home.
            continue
    return [os.path.realpath(directory) for directory in found if os.path.isdir(directory)]


def _known_directory() -> str:
    return os.path.join(home_directory(), "clusters")


def _no_build(data_directory: str, needs: Needs, builds: list[Build]) -> Refused:
    import shlex

    from pagelab.pgdata.majors import NEWEST_MAJOR, READABLE_RANGE

    message = f'no build in "{home_directory()}" can run the cluster in "{data_directory}"'
    found = needs.format
    major = released_major(found) or recorded_major(data_directory) or 0
    if not needs.lineage and not released_major(found) and major <= NEWEST_MAJOR:
        return Refused(
            message,
            detail=f"It is from PostgreSQL {major or 'of an unknown version'}, with control version "
            f"{found.control_version} and catalog version {found.catalog_version}. No release from "
            f"{READABLE_RANGE} writes those.",
            hint="Run it with the PostgreSQL that made it. For a development version, build that with "
            "`pagelab builds add source=REPO@REV,...` and name it: pagelab exec --build SPEC PROGRAM",
        )
    spec = needs.spec if needs.lineage else ",".join([f"pg={major}", *format_pairs(found)])
    detail = (
        f"It has {exact_size(found.block_size)} blocks, {exact_size(found.wal_block_size)} WAL blocks and "
        f"{exact_size(found.segment_bytes)} segments"
    )
    detail += ", and was made with a special build." if needs.lineage else f", and needs PostgreSQL {major}."
    for build in builds:
        if build.format == found and build.lineage == needs.lineage:
            lacking = ", ".join(sorted(set(needs.features) - set(build.features)))
            why = f"lacks {lacking}: install the libraries first" if lacking else "needs another processor"
            detail += f" Build {build.name} {why}."
    return Refused(message, detail=detail, hint=f"Make one: pagelab builds add {shlex.quote(spec)}")
