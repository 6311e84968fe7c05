"""Opens the old cluster: as it is, or through a recovered copy if it is a backup or a standby."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pagelab.base.scratch import place_for_servers, scratch_directory
from pagelab.build import ensure_build
from pagelab.convert.request import STOCK_SIZES
from pagelab.errors import Refused
from pagelab.pgdata.control import ClusterFormat, read_control, released_major
from pagelab.pgdata.pid_file import server_pid
from pagelab.progress import Step, report_progress
from pagelab.registry.clusters import build_for, format_pairs
from pagelab.server import check_copyable, needs_recovery, recover_copy

_PACKAGED = ("/usr/lib/postgresql/{}/bin", "/usr/pgsql-{}/bin")


def require_stopped(old: Path) -> None:
    for_check = " To check or rehearse without an outage, give a base backup of it."
    if (pid := server_pid(old)) is not None:
        detail, hint = f"Its process id is {pid}.", f"Stop it first.{for_check}"
        raise Refused(f'a server is running on "{old}"', detail=detail, hint=hint)
    state = read_control(old).state
    if not state.startswith("shut down") and not (old / "backup_label").exists():
        raise Refused(
            f'"{old}" was not shut down cleanly',
            detail=f'Its state is "{state}": it crashed, or is running out of our sight.',
            hint=f"Let its server recover it, then stop that with `pg_ctl stop -m fast`.{for_check}",
        )


@contextmanager
def at_rest(old: Path) -> Iterator[Path]:
    if not needs_recovery(old):
        yield old
        return
    check_copyable(old)
    bindir = bindir_for(old)
    with scratch_directory(place_for_servers()) as scratch:
        report_progress(Step("Recovering a scratch copy"))
        recover_copy(old, scratch / "copy", bindir)
        yield scratch / "copy"


def bindir_for(old: Path) -> Path:
    """Find or build a PostgreSQL that can run the cluster as it is."""
    return existing_bindir_for(old) or bindir_for_format(read_control(old).format)


def bindir_for_format(found: ClusterFormat) -> Path:
    spec = ",".join([f"pg={released_major(found)}", *format_pairs(found)])
    return _packaged_bindir(found) or Path(ensure_build(spec).bindir)


def existing_bindir_for(old: Path) -> Path | None:
    with suppress(Refused):
        return Path(build_for(old).bindir)
    return _packaged_bindir(read_control(old).format)


def _packaged_bindir(found: ClusterFormat) -> Path | None:
    packaged = (
        Path(pattern.format(released_major(found))) for pattern in _PACKAGED if found.sizes == STOCK_SIZES
    )
    # The links that stand in for a major that Debian has not installed have a postgres, but no initdb.
    return next((bindir for bindir in packaged if (bindir / "initdb").exists()), None)
