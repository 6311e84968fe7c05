"""The special cases of pg_ctl: restarting a server, and signalling one."""

import os
import sys

from pagelab.dispatch.arguments import parse
from pagelab.errors import PagelabError, Refused
from pagelab.pgdata.control import control_path
from pagelab.registry.builds import Build, list_builds
from pagelab.registry.clusters import build_for

_NEED_ONLY_THE_PID_FILE = ("logrotate", "reload", "status", "stop")


def action_of(words: list[str]) -> str:
    return next(iter(parse("pg_ctl", words).positionals), "")


def build_for_signalling(words: list[str], directory: str) -> Build | None:
    """Return a build for an action that any pg_ctl can do, or None for the other actions.

    A damaged pg_control or a lost build then does not stand in the way, and pg_ctl itself answers for a
    directory that holds no cluster, with the exit status that scripts expect of it.
    """
    action = action_of(words)
    has_nothing_to_promote = action == "promote" and not os.path.exists(control_path(directory))
    if action not in _NEED_ONLY_THE_PID_FILE and not has_nothing_to_promote:
        return None
    try:
        return build_for(directory)
    except PagelabError:
        runnable = [build for build in list_builds() if build.runs_here]
        return min(runnable, key=lambda build: not build.is_plain, default=None)


def restart_arguments(words: list[str], directory: str, build: Build, *, is_users_choice: bool) -> list[str]:
    """Add -p with the server to start. Without it, pg_ctl would run the one in postmaster.opts."""
    arguments = parse("pg_ctl", words)
    if arguments.values("p"):
        return words
    server = os.path.join(build.bindir, "postgres")
    previous = _previous_server(directory)
    if previous and os.path.realpath(previous) != os.path.realpath(server):
        if not is_users_choice:
            _require_same_modules(previous, build)
        if not arguments.values("s", "silent"):
            sys.stderr.write(f'Restarting on build {build.name}. The server last ran as "{previous}".\n')
            sys.stderr.flush()
    return ["-p", server, *words]


def _previous_server(directory: str) -> str:
    try:
        with open(os.path.join(directory, "postmaster.opts"), "rb") as file:
            return os.fsdecode(file.readline()).rstrip("\n").partition(' "')[0]
    except OSError:
        return ""


def _require_same_modules(previous_server: str, build: Build) -> None:
    """Refuse to stop a server that might not start again, because a module was installed by hand."""
    previous_directory = os.path.realpath(os.path.dirname(os.path.dirname(previous_server)))
    for previous in list_builds():
        is_predecessor = (previous.format, previous.lineage) == (build.format, build.lineage)
        if not is_predecessor or os.path.realpath(previous.directory) != previous_directory:
            continue
        if missing := sorted(_modules(previous) - _modules(build)):
            raise Refused(
                f"build {build.name} lacks modules that the server had in build {previous.name}",
                detail=f"It has no {', '.join(missing)}. The server was not stopped.",
                hint="Add them with `pagelab extension install`. If the cluster does not use them, run: "
                f"pagelab exec --build {build.name} pg_ctl restart ...",
            )


def _modules(build: Build) -> set[str]:
    places = {"lib": ".so", "share/extension": ".control"}
    return {
        name
        for place, suffix in places.items()
        if os.path.isdir(directory := os.path.join(build.directory, place))
        for name in os.listdir(directory)
        if name.endswith(suffix)
    }
