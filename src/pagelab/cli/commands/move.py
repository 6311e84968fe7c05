"""The commands under `pagelab move`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import App, Parameter

from pagelab.cli.commands.convert import showing_blockers, tablespace_pair
from pagelab.cli.show import JsonFlag, own_command, progress_display, show_json, show_text
from pagelab.errors import Refused

if TYPE_CHECKING:
    from pagelab.move import MoveOptions, MoveStatus

app = App(name="move", help="Move a running cluster to another block size or major version.")


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class _Options:
    """The options of `check` and `start`.

    Parameters
    ----------
    block_size
        1k, 2k, 4k, 8k, 16k or 32k. By default it stays.
    pg
        A later major version, to which the copy is upgraded.
    port
        The new server's port; by default the first free one after the source's.
    copy_from
        A standby's connection string, or a recent base backup, to copy in place of the source.
    max_wal
        The most WAL that the source keeps for the move; 16GB by default.
    address
        Where the source can reach this machine, for the way back.
    set
        NAME=VALUE: a setting for the new server, such as listen_addresses. Repeatable.
    accept
        Go on despite blockers of this kind; each blocker names its own. Repeatable.
    debian_cluster
        Register NEW under this name with Debian's pg_lsclusters and pg_ctlcluster.
    wal_block_size
        1k to 64k. By default it stays.
    bindir
        An installed PostgreSQL to run the new cluster, in place of one that pagelab builds.
    spec
        Options for building the new cluster's server, as in configure=--with-ldap.
    tablespace
        OLD=NEW: a tablespace's directory or name, and its new directory. Repeatable.
    waldir
        An empty directory for the new cluster's WAL.
    defer_index
        Leave this non-unique index invalid and empty, for a later REINDEX. Repeatable.
    data_checksums
        Turn checksums on. They stay on if they were.
    verify
        Have the new server check the converted copy, as convert --verify does.
    jobs
        Threads and sessions for the conversion; by default one for each core, up to 8.
    work_mem
        The memory that the conversion's jobs share for sorting; 256MB by default.
    """

    block_size: str | None = None
    pg: int | None = None
    port: int | None = None
    copy_from: Annotated[str | None, Parameter(name="--from")] = None
    max_wal: str | None = None
    address: str | None = None
    set: list[str] = field(default_factory=list)
    accept: list[str] = field(default_factory=list)
    debian_cluster: str | None = None
    wal_block_size: str | None = None
    bindir: Path | None = None
    spec: str = ""
    tablespace: list[str] = field(default_factory=list)
    waldir: Path | None = None
    defer_index: list[str] = field(default_factory=list)
    data_checksums: bool = False
    verify: bool = False
    jobs: Annotated[int | None, Parameter(name=("--jobs", "-j"))] = None
    work_mem: str = "256MB"

    def for_library(self) -> "MoveOptions":
        for setting in self.set:
            if "=" not in setting:
                raise Refused(f'"{setting}" is not a setting', hint="Write --set NAME=VALUE.")
        return {
            "block_size": self.block_size,
            "pg": self.pg,
            "port": self.port,
            "copy_from": self.copy_from,
            "max_wal": self.max_wal,
            "address": self.address,
            "settings": {name: value for name, _, value in (one.partition("=") for one in self.set)},
            "accept": self.accept,
            "debian_cluster": self.debian_cluster,
            "wal_block_size": self.wal_block_size,
            "bindir": self.bindir,
            "spec": self.spec,
            "tablespaces": dict(map(tablespace_pair, self.tablespace)),
            "waldir": self.waldir,
            "defer_indexes": self.defer_index,
            "data_checksums": self.data_checksums,
            "verify": self.verify,
            "jobs": self.jobs,
            "work_mem": self.work_mem,
        }


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class _SwitchOptions:
    """The options of `switch` and `back`.

    Parameters
    ----------
    max_pause
        Reopen the side that took writes if the switch takes longer than this; 5s by default.
    pgbouncer
        The console of a PgBouncer on this machine, to pause, repoint and resume.
    wait
        How long to wait for the lag to become small; 10min by default.
    accept
        schema-changes, configuration-changes or no-way-back. Repeatable.
    skip_comparison
        Do not compare all rows before the pause.
    """

    max_pause: str = "5s"
    pgbouncer: str | None = None
    wait: str = "10min"
    accept: list[str] = field(default_factory=list)
    skip_comparison: bool = False


_DEFAULTS, _SWITCH_DEFAULTS = _Options(), _SwitchOptions()


@app.command(sort_key=1)
def check(
    conninfo: str,
    new: Path | None = None,
    /,
    *,
    options: _Options = _DEFAULTS,
    quick: bool = False,
    json: JsonFlag = False,
) -> int:
    """List all that blocks a move. It changes nothing.

    Parameters
    ----------
    conninfo
        A superuser's connection string to the source.
    new
        The new cluster's directory. The scratch copy then goes beside it, and its disk is checked.
    quick
        Take no copy, and so check only replication and not the conversion.
    """
    from pagelab.move import check_move
    from pagelab.report import move_check_text

    with progress_display():
        found = check_move(conninfo, new, quick=quick, **options.for_library())
    show_json(found) if json else show_text(move_check_text(found))
    return Refused.exit_status if found.blockers else 0


@app.command(sort_key=2)
def start(conninfo: str, new: Path, /, *, options: _Options = _DEFAULTS, json: JsonFlag = False) -> int:
    """Copy and convert the source, and return when the new server follows it.

    Parameters
    ----------
    conninfo
        A superuser's connection string to the source.
    new
        A directory that is empty or does not exist.
    """
    from pagelab.move import start_move

    with showing_blockers(json), progress_display():
        found = start_move(conninfo, new, **options.for_library())
    return _show(found, json)


@app.command(sort_key=3)
def status(new: Path, /, *, json: JsonFlag = False) -> int:
    """Show the phase, the lag, the WAL that is held, and why applying has stopped, if it has."""
    from pagelab.move import move_status

    return _show(move_status(new), json)


@app.command(sort_key=4)
def switch(
    new: Path,
    /,
    *,
    options: _SwitchOptions = _SWITCH_DEFAULTS,
    address: str | None = None,
    json: JsonFlag = False,
) -> int:
    """Compare the rows, close the source, and open the new server.

    Parameters
    ----------
    address
        Where the source can reach this machine, for the way back.
    """
    from pagelab.move import switch_move

    with progress_display():
        found = switch_move(new, address=address, **vars(options))
    return _show(found, json)


@app.command(sort_key=5)
def back(new: Path, /, *, options: _SwitchOptions = _SWITCH_DEFAULTS, json: JsonFlag = False) -> int:
    """Return to the source, with all that was written since the switch."""
    from pagelab.move import move_back

    with progress_display():
        found = move_back(new, **vars(options))
    return _show(found, json)


@app.command(sort_key=6)
def finish(new: Path, /, *, json: JsonFlag = False) -> int:
    """Stay on the side that takes writes, and remove what the move made from both."""
    from pagelab.move import finish_move

    with progress_display():
        found = finish_move(new)
    return _show(found, json)


@app.command(sort_key=7)
def abort(new: Path, /, *, json: JsonFlag = False) -> int:
    """Stay on the source, remove what the move made, and stop the new server."""
    from pagelab.move import abort_move

    with progress_display():
        found = abort_move(new)
    return _show(found, json)


def _show(found: "MoveStatus", json: bool) -> int:
    from pagelab.report import move_status_text

    show_json(found) if json else show_text(move_status_text(found, own_command()))
    return 0
