"""The entry point. `exec` and the shims are served before the command line's libraries are imported."""

import os
import sys

from pagelab.errors import PagelabError, from_os_error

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
    _unwind_on_termination()
    from pagelab.cli.app import run

    return run(arguments)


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
