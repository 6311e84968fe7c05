"""Refuse to mix block or segment sizes. pg_rewind and pg_combinebackup would silently corrupt the data."""

from pagelab.base.accounts import Account
from pagelab.base.units import exact_size
from pagelab.errors import Refused
from pagelab.pgdata.control import read_format
from pagelab.registry.builds import Build

Sizes = tuple[int, ...]

_SIZE_NAMES = ("block size", "WAL block size", "segment size")
_SIZES_QUERY = (
    "SELECT current_setting('block_size'), current_setting('wal_block_size'),"
    " pg_size_bytes(current_setting('segment_size'))"
)


class SizesDiffer(Refused):
    """Clusters or builds that must have the same sizes do not."""


def require_same_sizes(program: str, build: Build, directories: list[str]) -> None:
    for directory in directories:
        _compare(program, build, f'"{directory}"', read_format(directory).sizes, directories[0])


def require_same_sizes_as_server(
    build: Build, connection: str, target: str, account: Account, environment: dict[str, str]
) -> None:
    from pagelab.base.processes import run_process  # Other programs start faster without this import.

    answer = run_process(
        [f"{build.bindir}/psql", "-XAt", "-F", " ", "-c", _SIZES_QUERY, "-d", connection],
        capture_output=True,
        text=True,
        env=environment,
        account=account,
    )
    if answer.returncode != 0:
        raise Refused(
            "cannot get the block size of pg_rewind's source server",
            detail=answer.stderr.strip(),
            hint="Check --source-server. Nothing was changed.",
        )
    _compare("pg_rewind", build, "the source server", tuple(map(int, answer.stdout.split())), target)


def _compare(program: str, build: Build, subject: str, sizes: Sizes, first: str) -> None:
    reference = f"build {build.name}" if subject == f'"{first}"' else f'"{first}"'
    mismatches = [
        f"The {name} is {exact_size(expected)} in {reference} and {exact_size(size)} in {subject}."
        for name, size, expected in zip(_SIZE_NAMES, sizes, build.format.sizes, strict=True)
        if size != expected
    ]
    if mismatches:
        raise SizesDiffer(
            f"{program} cannot work across sizes",
            detail=" ".join(mismatches),
            hint="Use clusters, backups and builds of the same sizes. Nothing was changed.",
        )
