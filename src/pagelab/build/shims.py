"""Write drop-in programs for PATH. Each is a short shell script that runs `pagelab exec`."""

import os
import shlex
import sys
from pathlib import Path

import pagelab
from pagelab.base.accounts import server_account
from pagelab.base.files import make_public_directory, write_atomically
from pagelab.base.home import home_directory
from pagelab.dispatch.launch import is_client
from pagelab.errors import Refused
from pagelab.pgdata.majors import MAJORS
from pagelab.progress import Notice, report_progress
from pagelab.registry.builds import list_builds
from pagelab.registry.client_note import CLIENT_NOTE

# The programs of PostgreSQL 15. pgdata/majors.py lists what later majors have added.
_PROGRAMS = """
    clusterdb createdb createuser dropdb dropuser ecpg initdb oid2name pg_amcheck pg_archivecleanup
    pg_basebackup pg_checksums pg_config pg_controldata pg_ctl pg_dump
    pg_dumpall pg_isready pg_receivewal pg_recvlogical pg_resetwal pg_restore pg_rewind pg_test_fsync
    pg_test_timing pg_upgrade pg_verifybackup pg_waldump pgbench postgres psql reindexdb
    vacuumdb vacuumlo
""".split()  # noqa: SIM905

_HEADER = "#!/bin/sh\n# Written by `pagelab shims`.\n"
_WITHOUT_PYTHON = """\
pagelab_note=$PAGELAB_HOME/{note} pagelab_builds=$PAGELAB_HOME/builds
if [ -z "$PAGELAB_BUILD$PAGELAB_LOG" ] && [ -r "$pagelab_note" ] &&
    ! [ "$pagelab_builds" -nt "$pagelab_note" ] && ! [ "$pagelab_builds" -ot "$pagelab_note" ] &&
    read -r pagelab_build <"$pagelab_note" && [ -x "$pagelab_builds/$pagelab_build/bin/"{program} ]; then
    exec "$pagelab_builds/$pagelab_build/bin/"{program} "$@"
fi
"""


def write_shims(directory: str | Path) -> list[Path]:
    """Write or refresh the shims. They remember this Python and this PAGELAB_HOME."""
    built = (name for build in list_builds() if build.is_plain for name in os.listdir(build.bindir))
    programs = sorted({*_PROGRAMS, *MAJORS[-1].added_programs, *built})
    paths = [Path(directory).absolute() / program for program in programs]
    if foreign := [path.name for path in paths if os.path.lexists(path) and not _is_shim(path)]:
        raise Refused(
            f'"{directory}" holds programs that are not shims',
            detail=f"They would be overwritten: {', '.join(foreign)}.",
            hint="Choose a directory of its own, and put it first on PATH. Nothing was changed.",
        )
    make_public_directory(Path(directory).absolute())
    for path in paths:
        write_atomically(path, _script(path.name), mode=0o755)

    account = server_account()
    obstacle = account.is_borrowed and (account.obstacle(sys.executable) or account.obstacle(_package_root()))
    if obstacle:
        report_progress(Notice(f'These shims work for root only: other users cannot enter "{obstacle}".'))
    return paths


def _script(program: str) -> str:
    code = (
        f"import sys; sys.path.append({_package_root()!r}); "
        "from pagelab.__main__ import main; sys.exit(main())"
    )
    # -S skips the site's packages, which only the full command line needs.
    command = shlex.join([sys.executable, "-I", "-S", "-c", code, "exec", program])
    quick = (
        _WITHOUT_PYTHON.format(note=CLIENT_NOTE, program=shlex.quote(program)) if is_client(program) else ""
    )
    return f'{_HEADER}export PAGELAB_HOME={shlex.quote(home_directory())}\n{quick}exec {command} "$@"\n'


def _package_root() -> str:
    return str(Path(pagelab.__file__).parent.parent)


def _is_shim(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_HEADER)) == _HEADER.encode()
