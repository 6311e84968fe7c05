"""The command `pagelab convert`."""

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from pagelab.cli.show import JsonFlag, own_command, progress_display, show_json, show_table, show_text
from pagelab.errors import Refused

_OBJECTS_BETWEEN_COLLECTIONS = 100_000  # Numba and the catalogs make many objects, which all stay in use.


def convert(
    old: Path,
    new: Path | None = None,
    /,
    *,
    block_size: str | None = None,
    wal_block_size: str | None = None,
    check: bool = False,
    verify: bool = False,
    bindir: Path | None = None,
    spec: str = "",
    config_file: Path | None = None,
    tablespace: list[str] | None = None,
    waldir: Path | None = None,
    defer_index: list[str] | None = None,
    accept: list[str] | None = None,
    data_checksums: Annotated[bool, Parameter(name=("--data-checksums", "--checksums"))] = False,
    jobs: Annotated[int | None, Parameter(name=("--jobs", "-j"))] = None,
    work_mem: str = "256MB",
    debian_cluster: str | None = None,
    json: JsonFlag = False,
) -> int:
    """Write a stopped cluster anew, with another block size. The old one is only read.

    Parameters
    ----------
    old
        Its data directory, or Debian's directory of its configuration. It may be a base backup or a
        stopped standby.
    new
        A directory that is empty or does not exist.
    block_size
        1k, 2k, 4k, 8k, 16k or 32k. By default it stays, and the cluster is compacted.
    wal_block_size
        1k to 64k. By default it stays.
    check
        Rehearse on a sample instead of writing NEW; list every blocker, the sizes and the expected downtime.
    verify
        Have the new server count each table's rows, and run amcheck on all that it can check.
    bindir
        An installed PostgreSQL to run the new cluster, in place of one that pagelab builds.
    spec
        Options for building the new cluster's server, as in configure=--with-ldap,extension=./pgvector.
    config_file
        The old postgresql.conf, if it is not found.
    tablespace
        OLD=NEW: a tablespace's directory or name, and its new directory. Repeatable.
    waldir
        An empty directory for the new cluster's WAL.
    defer_index
        Leave this non-unique index invalid and empty, for a later REINDEX. Repeatable.
    accept
        Go on despite blockers of this kind: tid-columns, lost-slots, possible-loss, declared-widths or
        wal-inside. Repeatable.
    data_checksums
        Turn checksums on. They stay on if they were.
    jobs
        Threads, and sessions that rebuild or verify; by default one for each core, up to 8.
    work_mem
        For sorting TOAST chunks and hash codes, and for rebuilding indexes; 256MB by default.
    debian_cluster
        Register NEW under this name with Debian's pg_lsclusters and pg_ctlcluster.
    """
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)  # This skips the slow garbage collection at exit.
    from pagelab.convert import (  # --help must not wait for this import.
        Options,
        check_conversion,
        convert_cluster,
    )
    from pagelab.report import check_text, closing_text, headline, size_table, with_cutover

    options = Options(
        block_size=block_size,
        wal_block_size=wal_block_size,
        spec=spec,
        bindir=bindir,
        config_file=config_file,
        tablespaces=dict(map(tablespace_pair, tablespace or ())),
        waldir=waldir,
        defer_indexes=defer_index or (),
        accept=accept or (),
        data_checksums=data_checksums,
        verify=verify,
        jobs=jobs,
        work_mem=work_mem,
        debian_cluster=debian_cluster,
    )
    if check:
        with showing_blockers(json), progress_display():
            found = check_conversion(old, new, **options)
        if json:
            show_json(found)
        else:
            show_table(size_table(found))
            show_text("\n" + check_text(found))
        return Refused.exit_status if found.blockers else 0
    if new is None:
        raise Refused(
            "convert needs a directory for the new cluster",
            hint="For example: pagelab convert OLD NEW --block-size 4k",
        )
    with showing_blockers(json), progress_display():
        done = convert_cluster(old, new, **options)
    if json:
        show_json(with_cutover(done, own_command()))
    else:
        show_text(headline(done) + "\n")
        show_table(size_table(done))
        show_text("\n" + closing_text(done, own_command()))
    return 0


@contextmanager
def showing_blockers(json: bool) -> Iterator[None]:
    from pagelab.convert import Blocked

    try:
        yield
    except Blocked as blocked:
        if json:
            show_json({"blockers": blocked.blockers})
        raise


def tablespace_pair(text: str) -> tuple[str, str]:
    """Split OLD=NEW. Either path may hold a "=", so one that is followed by "/" is preferred."""
    at = text.find("=/") if "=/" in text else text.find("=")
    if not 0 < at < len(text) - 1:
        raise Refused(
            f'"{text}" is not a mapping of a tablespace',
            hint="Write --tablespace OLD_DIRECTORY=NEW_DIRECTORY.",
        )
    return text[:at], text[at + 1 :]
