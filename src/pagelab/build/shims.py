"""Write drop-in programs for PATH. Each is a short shell script that runs `pagelab exec`."""

import os
import shlex
import sys
from pathlib import Path

import pagelab
from pagelab.base.accounts import server_account
from pagelab.base.files import make_public_directory, write_atomically
from pagelab.base.home import home_directory
from pagelab.errors import Refused
from pagelab.pgdata.majors import MAJORS
from pagelab.progress import Notice, report_progress
from pagelab.registry.builds import list_builds

# The programs of PostgreSQL 15. pgdata/majors.py lists what later majors have added.
_PROGRAMS = """
    clusterdb createdb createuser dropdb dropuser ecpg initdb oid2name pg_amcheck pg_archivecleanup
    pg_basebackup pg_checksums pg_config pg_controldata pg_ctl pg_dump
    pg_dumpall pg_isready pg_receivewal pg_recvlogical pg_resetwal pg_restore pg_rewind pg_test_fsync
    pg_test_timing pg_upgrade pg_verifybackup pg_waldump pgbench postgres psql reindexdb
    vacuumdb vacuumlo
""".split()  # noqa: SIM905

_HEADER = "#!/bin/sh\n# Written by `pagelab shims`.\n"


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
    command = shlex.join([sys.executable, "-I", "-c", code, "exec", program])
    return f'{_HEADER}export PAGELAB_HOME={shlex.quote(home_directory())}\nexec {command} "$@"\n'


def _package_root() -> str:
    return str(Path(pagelab.__file__).parent.parent)


def _is_shim(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_HEADER)) == _HEADER.encode()
