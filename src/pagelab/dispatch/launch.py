"""Replace this process with the right build's program, and undo what Python changed in its environment."""

import _signal  # type: ignore[import-not-found]  # `signal` takes longer to import than dispatch to run.
import os
import sys
from collections.abc import Callable
from typing import NoReturn

from pagelab.base.accounts import Account, current_account, server_account
from pagelab.dispatch.arguments import parse, split_words, take_option
from pagelab.dispatch.data_directories import data_directories, may_open_a_cluster
from pagelab.dispatch.pg_ctl import action_of, build_for_signalling, restart_arguments
from pagelab.dispatch.size_guards import SizesDiffer, require_same_sizes, require_same_sizes_as_server
from pagelab.errors import Corrupt, PagelabError, Refused, did_you_mean, from_os_error
from pagelab.pgdata.control import control_path
from pagelab.registry.builds import Build
from pagelab.registry.client_note import build_for_clients
from pagelab.registry.clusters import build_for, remember_cluster

REACH_HINT = "Choose a place that this user can reach, such as a directory under /var/lib or /var/tmp."
HOME_HINT = "Set PAGELAB_HOME to a place that this user can reach, or unset it to use /var/lib/pagelab."

_REFUSE_ROOT = (
    "initdb",
    "pg_checksums",
    "pg_createsubscriber",
    "pg_ctl",
    "pg_resetwal",
    "pg_rewind",
    "pg_upgrade",
    "postgres",
)
# These are useful even without a valid pg_control, so they accept --block-size.
_TAKE_BLOCK_SIZE = ("initdb", "pg_config", "pg_controldata", "pg_resetwal", "pg_waldump")
# The callers of these two would mistake pagelab's usual exit statuses for the state of the server.
_PG_CTL_STATUS_UNKNOWN, _PG_ISREADY_NO_ATTEMPT = 4, 3
_INITDB_MAKES_NOTHING = ("help", "?", "version", "V", "show", "s", "sync-only", "S")


def is_client(program: str) -> bool:
    """Tell whether a program is run in the same way whatever its arguments are."""
    return not (may_open_a_cluster(program) or program in (*_TAKE_BLOCK_SIZE, *_REFUSE_ROOT))


def initdb_arguments(program: str, words: list[str]) -> list[str] | None:
    """Return the arguments for initdb if this call creates a cluster, which takes more than an exec."""
    if program == "initdb":
        return words if makes_cluster(words) else None
    if program == "pg_ctl" and (arguments := parse(program, words)).positionals in (["init"], ["initdb"]):
        directory = arguments.last("D", "pgdata")
        return [*(["-D", directory] if directory else []), *split_words(arguments.values("o", "options"))]
    return None


def makes_cluster(initdb_words: list[str]) -> bool:
    return not parse("initdb", initdb_words).values(*_INITDB_MAKES_NOTHING)


def launch(program: str, words: list[str], spec: str | None, find_build: Callable[[str], Build]) -> NoReturn:
    """Exec the program. `spec` overrides the choice of build, and only then is `find_build` called."""
    try:
        _launch(program, words, spec, find_build)
    except (PagelabError, OSError) as caught:
        error = caught if isinstance(caught, PagelabError) else from_os_error(caught)
        if program == "pg_isready":
            error.exit_status = _PG_ISREADY_NO_ATTEMPT
        elif program == "pg_ctl" and action_of(words) == "status":
            error.exit_status = _PG_CTL_STATUS_UNKNOWN
        raise error from None


def _launch(program: str, words: list[str], spec: str | None, find_build: Callable[[str], Build]) -> NoReturn:
    if program in _TAKE_BLOCK_SIZE:
        block_size, words = take_option(words, "--block-size")
        if block_size is not None:
            spec = ",".join(filter(None, [spec, f"block={block_size}"]))
    directories = data_directories(program, words) if program == "pg_ctl" else []
    if directories and (any_build := build_for_signalling(words, directories[0])):
        build = any_build
    elif spec:
        build = find_build(spec)
        directories = _directories_that_fit(program, words, build)
    else:
        directories = data_directories(program, words)
        build = _build_for(program, directories[0]) if directories else build_for_clients()
        require_same_sizes(program, build, directories if len(directories) > 1 else [])

    path = _program_path(build, program)
    account = _account_for(program, words, build, directories)
    environment = account.environment(original_environment())
    if program == "pg_rewind" and directories and (source := parse(program, words).last("source-server")):
        require_same_sizes_as_server(build, source, directories[0], account, environment)
    if program == "pg_upgrade" and directories and not parse(program, words).last("b", "old-bindir"):
        environment["PGBINOLD"] = environment.get("PGBINOLD") or build_for(directories[1]).bindir
    if program == "pg_ctl" and directories and action_of(words) == "restart":
        words = restart_arguments(words, directories[0], build, is_users_choice=bool(spec))
    if program in ("postgres", "pg_ctl") and directories and os.path.exists(control_path(directories[0])):
        remember_cluster(directories[0])

    if debug_log := sys.modules.get("pagelab.base.debug_log"):  # It is loaded only when logging is on.
        debug_log.log_command([path, *words])
    if account.is_borrowed and account.obstacle("."):
        os.chdir("/")  # PostgreSQL's programs complain about a working directory that they cannot enter.
    account.become()
    for ignored_by_python in (_signal.SIGPIPE, _signal.SIGXFSZ):
        _signal.signal(ignored_by_python, _signal.SIG_DFL)
    os.execve(path, [path, *words], environment)


def original_environment() -> dict[str, str]:
    """Return the environment without the LC_CTYPE that Python sets, which would change initdb's encoding."""
    environment = dict(os.environ)
    if environment.get("LC_CTYPE") in ("C.UTF-8", "C.utf8", "UTF-8"):
        with open("/proc/self/environ", "rb") as file:
            given = [entry for entry in file.read().split(b"\0") if entry.startswith(b"LC_CTYPE=")]
        del environment["LC_CTYPE"]
        if given:
            environment["LC_CTYPE"] = os.fsdecode(given[0].partition(b"=")[2])
    return environment


def _build_for(program: str, directory: str) -> Build:
    try:
        return build_for(directory)
    except Corrupt as error:
        if program in _TAKE_BLOCK_SIZE:
            error.hint += f" To run {program} anyway, add --block-size."
        raise


def _directories_that_fit(program: str, words: list[str], build: Build) -> list[str]:
    """Check a named build against each data directory. Some programs may run without a valid pg_control."""
    directories: list[str] = []
    try:
        directories = data_directories(program, words) if program != "pg_config" else []
        require_same_sizes(program, build, directories)
    except PagelabError as error:
        if program not in _TAKE_BLOCK_SIZE or isinstance(error, SizesDiffer):
            raise
    return directories


def _program_path(build: Build, program: str) -> str:
    programs = os.listdir(build.bindir)
    if program not in programs:
        raise Refused(
            f'PostgreSQL {build.version} has no program "{program}"',
            hint=did_you_mean(program, programs) + f'Its programs are in "{build.bindir}".',
        )
    return os.path.join(build.bindir, program)


def _account_for(program: str, words: list[str], build: Build, directories: list[str]) -> Account:
    # Even without a directory, pg_ctl must get far enough to say so, with its own exit status.
    needs_cluster = program == "initdb" or (program == "pg_ctl" and action_of(words) not in ("", "kill"))
    if program not in _REFUSE_ROOT or not (directories or needs_cluster):
        return current_account()
    if program == "pg_checksums" and os.stat(directories[0]).st_uid == 0:
        return current_account()  # A backup that root took and owns.
    account = server_account(directories[0] if directories else None)
    account.require_reach(build.bindir, "the build in", HOME_HINT)
    for directory in directories:
        if program == "pg_ctl" and not os.path.exists(control_path(directory)):
            continue  # pg_ctl itself will say that there is no cluster.
        if account.is_borrowed and os.stat(directory).st_uid == 0:
            import shlex

            raise Refused(
                f'the cluster in "{directory}" belongs to root',
                detail="PostgreSQL does not run as root, and a server must own its data directory.",
                hint=f"Change its owner: chown -R {account.name}: {shlex.quote(directory)}",
            )
        account.require_reach(directory, "the cluster in", REACH_HINT)
    return account
