"""The entry point. It serves `exec` and the shims without importing the command line's libraries."""

import os
import sys

from pagelab.dispatch.arguments import take_option
from pagelab.dispatch.launch import initdb_arguments, launch
from pagelab.errors import PagelabError, from_os_error
from pagelab.registry.builds import Build

_SIGINT, _SIGPIPE = 2, 13
_KILLED_BY_SIGNAL = 128


def main() -> int:
    try:
        return _run(sys.argv[1:])
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _KILLED_BY_SIGNAL + _SIGPIPE
    except (PagelabError, OSError) as caught:
        error = caught if isinstance(caught, PagelabError) else from_os_error(caught)
        sys.stderr.write(f"error: {error}\n")
        return error.exit_status
    except KeyboardInterrupt as interrupt:
        sys.stderr.write("\n".join(["interrupted", *getattr(interrupt, "__notes__", ())]) + "\n")
        return _KILLED_BY_SIGNAL + int(interrupt.args[0] if interrupt.args else _SIGINT)


def _run(arguments: list[str]) -> int:
    own, passed_on = _split_arguments(arguments)
    if "--verbose" in own or os.environ.get("PAGELAB_LOG"):
        from pagelab.base.debug_log import start_debug_log

        start_debug_log(to_stderr="--verbose" in own, file=os.environ.get("PAGELAB_LOG"))
    own = [word for word in own if word != "--verbose"]
    if own[:1] == ["exec"] and passed_on and not passed_on[0].startswith("-"):
        spec = take_option(own, "--build")[0]
        return _exec(passed_on[0], passed_on[1:], os.environ.get("PAGELAB_BUILD") if spec is None else spec)

    arguments = own + passed_on
    if arguments in ([], ["--help"], ["-h"], ["help"]):
        from pagelab.cli.overview import overview

        sys.stdout.write(overview())
        return 0
    return _run_command(arguments)


def _run_command(arguments: list[str]) -> int:
    _unwind_on_termination()
    _find_libraries()
    from pagelab.cli.app import run

    return run(arguments)


def _split_arguments(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Split pagelab's own arguments from those after `--`, or from the command line that `exec` runs."""
    is_exec = [word for word in arguments if word != "--verbose"][:1] == ["exec"]
    end = arguments.index("exec") + 1 if is_exec else [*arguments, "--"].index("--")
    while is_exec and end < len(arguments) and arguments[end].partition("=")[0] in ("--verbose", "--build"):
        end += 2 if arguments[end] == "--build" else 1
    return arguments[:end], arguments[end:]


def _exec(program: str, words: list[str], spec: str | None) -> int:
    initdb_words = initdb_arguments(program, words)
    if initdb_words is None:
        launch(program, words, spec, _find_build)
    return _run_command(["initdb", "--drop-in", *([f"--spec={spec}"] if spec else []), *initdb_words])


def _find_build(spec: str) -> Build:
    _find_libraries()
    from pagelab.build import find_build

    return find_build(spec)


def _find_libraries() -> None:
    """A shim starts Python without its installed packages, which is quicker."""
    if sys.flags.no_site:
        import site

        site.main()


def _unwind_on_termination() -> None:
    """Treat SIGTERM and a lost terminal like Ctrl-C, so that every clean-up runs."""
    import signal

    def interrupt(number: int, _: object) -> None:
        raise KeyboardInterrupt(number)

    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, interrupt)


if __name__ == "__main__":
    sys.exit(main())
