"""Gets the PostgreSQL that will run the new cluster, and makes an empty cluster on which to query it."""

import functools
import os
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from pagelab.base.accounts import server_account
from pagelab.base.scratch import scratch_directory
from pagelab.base.units import exact_size
from pagelab.build import Install, ensure_install
from pagelab.convert.preflight.empty_cluster import make_empty_cluster
from pagelab.convert.request import Request
from pagelab.errors import Refused
from pagelab.pgdata.control import Control, read_control, with_new_identity
from pagelab.pgdata.majors import major_version
from pagelab.registry.builds import list_builds


@dataclass(frozen=True)
class NewServer:
    install: Install
    empty_cluster: Path
    control: Control
    control_file: bytes  # The empty cluster's pg_control, with an identity of its own.
    directories: list[Path]  # Those that initdb makes, as relative paths and without the databases'.


@contextmanager
def preparing_new_server(request: Request) -> Iterator[Callable[[], NewServer]]:
    """Make the empty cluster in the background, and yield a function that waits for the result."""
    install = ensure_install(request.spec)
    if install.build is None:
        kept = (build for build in list_builds() if Path(build.bindir).resolve() == install.bindir)
        install = replace(install, build=next(kept, None))
    if install.major != request.control.major:
        raise Refused(
            f'"{install.bindir}" has PostgreSQL {install.version}, and not {request.control.major}',
            hint="A conversion keeps the major version. Run pg_upgrade before or after it.",
        )
    server_account(request.old).require_reach(
        install.bindir, "the programs in", "Move them to where that user can."
    )
    checksums = ["--data-checksums"] if request.has_checksums else []
    if not request.has_checksums and major_version(install.major).has_checksums_by_default:
        checksums = ["--no-data-checksums"]
    with scratch_directory(Path(tempfile.gettempdir())) as scratch, ThreadPoolExecutor(1) as pool:
        empty = scratch / "empty"
        made = pool.submit(make_empty_cluster, install.bindir, empty, ["--wal-segsize=1", *checksums])

        @functools.cache
        def new_server() -> NewServer:
            made.result()
            inside = [Path(directory).relative_to(empty) for directory, _, _ in os.walk(empty)]
            directories = [directory for directory in inside if directory.parent != Path("base")]
            found = NewServer(install, empty, read_control(empty), with_new_identity(empty), directories)
            _require_match(request, found)
            return found

        yield new_server


def _require_match(request: Request, new_server: NewServer) -> None:
    old, new = request.control, new_server.control
    sizes = {
        "block size": (request.block_size, new.format.block_size),
        "WAL block size": (request.wal_block_size, new.format.wal_block_size),
    }
    others = {
        "catalog version": (old.format.catalog_version, new.format.catalog_version),
        "alignment": (old.max_align, new.max_align),
        "NAMEDATALEN": (old.name_bytes, new.name_bytes),
        "INDEX_MAX_KEYS": (old.index_max_keys, new.index_max_keys),
        "float8 passing": (old.float8_by_value, new.float8_by_value),
    }
    differences = [
        *(
            f"Its {name} is {exact_size(has)}, not {exact_size(asked)}."
            for name, (asked, has) in sizes.items()
            if asked not in (None, has)
        ),
        *(
            f"Its {name} is {has}, and the cluster's {needed}."
            for name, (needed, has) in others.items()
            if needed != has
        ),
    ]
    if differences:
        raise Refused(
            f'the PostgreSQL in "{new_server.install.bindir}" cannot run the new cluster',
            detail=" ".join(differences),
            hint="Name another PostgreSQL, or leave the choice to pagelab.",
        )
