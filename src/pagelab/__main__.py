"""The entry point. `exec` and the shims are served before the command line's libraries are imported."""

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
    arguments = _start_debug_log(arguments)
    if arguments[:1] == ["exec"]:
        spec, words = os.environ.get("PAGELAB_BUILD"), arguments[1:]
        if words and words[0].partition("=")[0] == "--build":
            own = 1 if "=" in words[0] else 2
            spec, words = take_option(words[:own], "--build")[0], words[own:]
        if words and not words[0].startswith("-"):
            return _exec(words[0], words[1:], spec)

    if arguments in ([], ["--help"], ["-h"], ["help"]):
        from pagelab.cli.overview import overview

        sys.stdout.write(overview())
        return 0
    return _run_command(arguments)


def _run_command(arguments: list[str]) -> int:
    _unwind_on_termination()
    from pagelab.cli.app import run

    return run(arguments)


def _start_debug_log(arguments: list[str]) -> list[str]:
    """Return the arguments without --verbose. After `exec` or `--`, that option is another program's."""
    own = next((at for at, word in enumerate(arguments) if word in ("exec", "--")), len(arguments))
    is_verbose, file = "--verbose" in arguments[:own], os.environ.get("PAGELAB_LOG")
    if is_verbose or file:
        from pagelab.base.debug_log import start_debug_log

        start_debug_log(to_stderr=is_verbose, file=file)
    return [word for word in arguments[:own] if word != "--verbose"] + arguments[own:]


def _exec(program: str, words: list[str], spec: str | None) -> int:
    initdb_words = initdb_arguments(program, words)
    if initdb_words is None:
        launch(program, words, spec, _find_build)
    return _run_command(["initdb", "--drop-in", *([f"--spec={spec}"] if spec else []), *initdb_words])


def _find_build(spec: str) -> Build:
    from pagelab.build import find_build

    return find_build(spec)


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
