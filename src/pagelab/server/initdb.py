"""Create a permanent cluster with safe authentication rules, and start it."""

import os
import re
import shlex
import shutil
import signal
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from pagelab.base.accounts import Account, server_account
from pagelab.base.files import make_public_directory, require_makeable, write_json
from pagelab.base.processes import last_lines, run_process, start_process
from pagelab.build import Install, Spec, ensure_build, ensure_install, expected_major, parse_spec
from pagelab.debian import DebianCluster, check_name, check_registration, register, registered_ports
from pagelab.dispatch.arguments import Arguments, parse
from pagelab.dispatch.launch import HOME_HINT, REACH_HINT, makes_cluster, original_environment
from pagelab.errors import Refused, ServerFailed
from pagelab.pgdata.config_files import read_settings, settings_text
from pagelab.pgdata.pid_file import read_pid_file
from pagelab.progress import Notice, Progress, Step, report_progress, reporting_to
from pagelab.registry.builds import Build, builds_directory, list_builds
from pagelab.registry.clusters import MARKER, build_for, marker_for, remember_cluster
from pagelab.server.ports import free_port

LOG_NAME = "server.log"

_FIRST_PORT = 5432
_START_TRIES = 3


@dataclass(frozen=True)
class Cluster:
    """A new cluster. `port` and `socket_directory` are known once it has been started."""

    directory: Path
    build: Build | None  # None for the user's own install.
    bindir: Path
    version: str
    owner: str
    superuser: str
    initdb_output: str
    port: int | None = None
    socket_directory: str | None = None
    debian_cluster: DebianCluster | None = None


def create_cluster(
    directory: str | Path,
    spec: str | Spec = "8k",
    options: Sequence[str] = (),
    *,
    start: bool = False,
    debian_cluster: str | None = None,
    progress: Progress | None = None,
) -> Cluster:
    """Create a cluster. `options` are passed to initdb, and the SPEC's settings go into postgresql.conf."""
    with reporting_to(progress):
        spec = parse_spec(spec) if isinstance(spec, str) else spec
        target = Path(os.path.abspath(directory))
        arguments = parse("initdb", options)
        account = server_account(target)
        check_request(target, options, account)
        password = _read_password(arguments)
        if debian_cluster is not None:
            check_debian_cluster(debian_cluster, target, spec)
        install = _install_for(spec, account)
        if debian_cluster is not None:
            check_registration(
                install.major, debian_cluster, target, None if install.build else install.bindir
            )

        report_progress(Step("Running initdb"))
        with _password_option(password, account) as password_option:
            all_options = [*_default_options(arguments), *options, *password_option]
            output = _run_initdb(install.bindir, target, all_options, account)
        if install.build:
            install = _mark(target, install.build, account)
        superuser = arguments.last("U", "username") or account.name
        if not arguments.values("A", "auth", "auth-local"):
            _admit_administrators(target, account, superuser)
        _append_settings(target, spec.settings)
        registered = None if debian_cluster is None else _register(target, debian_cluster, install)
        made = Cluster(
            target, install.build, install.bindir, install.version, account.name, superuser, output,
            debian_cluster=registered,
        )  # fmt: skip
        if not start:
            return made
        if registered:
            _start_registered(registered)
        else:
            _start(target, install.bindir, account)
        recorded = read_pid_file(target)
        return replace(
            made, port=int(recorded.port), socket_directory=recorded.socket_directory or "localhost"
        )


def check_debian_cluster(name: str, target: Path, spec: Spec) -> None:
    """Check as much of a registration as the SPEC allows before anything is built or measured."""
    check_name(name, target)
    if not spec.bindir and (major := expected_major(spec)):
        check_registration(major, name, target, None)


def _install_for(spec: Spec, account: Account) -> Install:
    if spec.bindir and not spec.extensions:
        install = ensure_install(spec)
        kept = (build for build in list_builds() if Path(build.bindir).resolve() == install.bindir)
        account.require_reach(install.bindir, "the programs in", "Copy the installation to /opt.")
        return replace(install, build=next(kept, None))
    build = ensure_build(spec)
    build.require_runnable()
    account.require_reach(build.bindir, "the build in", HOME_HINT)
    return Install(Path(build.bindir), build.version, build)


def _mark(target: Path, build: Build, account: Account) -> Install:
    """Record which build made the cluster, and return the one that will run it."""
    write_json(target / MARKER, marker_for(build), mode=(target / "PG_VERSION").stat().st_mode & 0o777)
    account.give(target / MARKER)
    remember_cluster(str(target))
    chosen = build_for(target)
    if chosen.version != build.version:
        report_progress(
            Notice(f"The cluster was made by {build.version}, and runs on the newer {chosen.version}.")
        )
    return Install(Path(chosen.bindir), chosen.version, chosen)


def _register(target: Path, name: str, install: Install) -> DebianCluster:
    if "port" not in read_settings(target / "postgresql.conf"):  # pg_ctlcluster does not pass PGPORT on.
        port = os.environ.get("PGPORT") or free_port(_FIRST_PORT, registered_ports().values())
        _append_settings(target, {"port": str(port)})
    return register(target, name, install.build or install.bindir)


def _start_registered(cluster: DebianCluster) -> None:
    report_progress(Step("Starting the server"))
    try:
        cluster.start()
    except ServerFailed as error:
        error.hint += (
            f" The cluster was made; when that is mended, run: {shlex.join(cluster.command('start'))}"
        )
        raise


def start_command(
    pg_ctl: Sequence[str], directory: Path, registered: DebianCluster | None = None
) -> list[str]:
    if registered:
        return registered.command("start")
    if not set(str(directory)) & set('"$`\\'):
        return [*pg_ctl, "-D", str(directory), "-l", str(directory / LOG_NAME), "start"]
    # pg_ctl hands the values of -D and -l to a shell, in double quotes and unescaped.
    return ["env", "-C", str(directory), f"PGDATA={directory}", *pg_ctl, "-l", LOG_NAME, "start"]


def stop_command(
    pg_ctl: Sequence[str], directory: Path, registered: DebianCluster | None = None
) -> list[str]:
    return registered.command("stop") if registered else [*pg_ctl, "-D", str(directory), "stop"]


def _start_hint(directory: Path) -> str:
    return shlex.join(start_command(["pagelab", "exec", "pg_ctl"], directory))


def check_request(target: Path, options: Sequence[str], account: Account) -> None:
    """Check the directory and the options before a build that can take minutes."""
    if not makes_cluster(list(options)):
        raise Refused(
            "initdb would not create a cluster with these options",
            hint="Run `pagelab exec initdb` with them.",
        )
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        is_cluster = (target / "PG_VERSION").exists()
        start = f" To start this one: {_start_hint(target)}" if is_cluster else ""
        raise Refused(
            f'"{target}" {"already holds a cluster" if is_cluster else "is not an empty directory"}',
            hint=f"Choose a new directory; nothing was changed.{start}",
        )
    require_makeable(target)
    will_change_owner = target.exists() and not target.is_symlink()
    account.require_reach(
        target.parent if will_change_owner else target.resolve().parent, "the parent directory", REACH_HINT
    )
    account.require_reach(builds_directory(), "the builds in", HOME_HINT)


def _default_options(arguments: Arguments) -> list[str]:
    """Choose peer and SCRAM authentication. initdb's default trusts every local user, even over TCP."""
    defaults = {"auth-local": "peer", "auth-host": "scram-sha-256"}
    unset = [name for name in defaults if not arguments.values("A", "auth", name)]
    return ["--no-instructions", *(f"--{name}={defaults[name]}" for name in unset)]


def _read_password(arguments: Arguments) -> bytes | None:
    """Read --pwfile as the caller. The user that initdb runs as may not open root's files and pipes."""
    path = arguments.last("pwfile")
    if path is None:
        return None
    try:
        with open(path, "rb") as file:
            line = file.readline()
    except OSError as error:
        raise Refused(
            f'cannot read the password file "{path}"',
            detail=f"{error.strerror}.",
            hint="No cluster was made.",
        ) from None
    if not line:
        raise Refused(f'the password file "{path}" is empty', hint="Put the password on its first line.")
    return line


@contextmanager
def _password_option(password: bytes | None, account: Account) -> Iterator[list[str]]:
    """Yield a --pwfile, to override the user's, that names a file in memory which only `account` can open."""
    if password is None:
        yield []
        return
    with open(os.memfd_create("password", 0), "wb", buffering=0) as file:
        os.fchmod(file.fileno(), 0o600)
        if account.is_borrowed:
            os.fchown(file.fileno(), account.uid, account.gid)
        file.write(password)
        yield [f"--pwfile=/proc/self/fd/{file.fileno()}"]


def _run_initdb(bindir: Path, target: Path, options: list[str], account: Account) -> str:
    wal_directory = parse("initdb", options).last("X", "waldir")
    directories = [target, *([Path(wal_directory)] if wal_directory and os.path.isabs(wal_directory) else [])]
    made = [path for path in directories if account.is_borrowed and not path.exists()]
    for path in made:
        make_public_directory(path.parent)
        path.mkdir(mode=0o700)
    previous_owners = {
        path: path.stat() for path in directories if account.is_borrowed and not any(path.iterdir())
    }
    for path in previous_owners:
        account.give(path.resolve())
    with start_process(
        [bindir / "initdb", *options, "-D", target],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        stdin=None,
        close_fds=False,  # It inherits the password's file.
        cwd="/" if account.is_borrowed and account.obstacle(".") else None,
        env=original_environment(),
        death_signal=signal.SIGTERM,
        account=account,
    ) as process:
        try:
            output, errors = process.communicate()
        finally:
            process.terminate()  # After an interrupt, initdb removes what it has made.
            if process.wait() != 0 and not parse("initdb", options).values("n", "no-clean", "noclean"):
                for path, before in previous_owners.items():
                    os.chown(path, before.st_uid, before.st_gid)
                for path in made:
                    shutil.rmtree(path, ignore_errors=True)
    if process.returncode != 0:
        raise ServerFailed("initdb failed", detail=last_lines(errors), hint="No cluster was made.")
    if errors.strip():
        report_progress(Notice(errors.strip()))
    return str(output)


def _admit_administrators(target: Path, account: Account, superuser: str) -> None:
    """Let the cluster's owner, and root if it made the cluster, connect as the superuser by peer."""
    users = [account.name, "root"] if account.is_borrowed else [account.name]
    administrators = [name for name in users if name != superuser]
    if not administrators:
        return
    rules = target / "pg_hba.conf"
    rules.write_bytes(re.sub(rb"(?m)^(local\s.*\speer)$", rb"\1 map=pagelab", rules.read_bytes()))
    quoted = {name: '"' + name.replace('"', '""') + '"' for name in (superuser, *administrators)}
    with (target / "pg_ident.conf").open("a", encoding="utf-8") as file:
        file.write("\n# Everyone as the role of their own name, and administrators as the superuser.\n")
        file.write("pagelab /^(.*)$ \\1\n")
        file.writelines(f"pagelab {quoted[name]} {quoted[superuser]}\n" for name in administrators)


def _append_settings(target: Path, settings: dict[str, str]) -> None:
    with (target / "postgresql.conf").open("a", encoding="utf-8") as file:
        file.write(settings_text(settings))


def _start(target: Path, bindir: Path, account: Account) -> None:
    report_progress(Step("Starting the server"))
    log = target / LOG_NAME
    chooses_port = "port" not in read_settings(target / "postgresql.conf") and "PGPORT" not in os.environ
    for _ in range(_START_TRIES):  # Another server can take a free port before ours does.
        if chooses_port:
            _append_settings(target, {"port": str(free_port(_FIRST_PORT))})
        done = run_process(
            start_command([f"{bindir}/pg_ctl"], target),
            capture_output=True,
            cwd=target,
            env=original_environment(),
            account=account,
        )
        if done.returncode == 0:
            return
        messages = (log.read_bytes() if log.exists() else done.stderr).decode(errors="replace")
        if not chooses_port or not re.search("already in use|already exists", messages):
            break
    raise ServerFailed(
        "the cluster was made, but its server did not start",
        detail=last_lines(messages, 6),
        hint=f"Correct postgresql.conf, then run: {_start_hint(target)}",
    )
