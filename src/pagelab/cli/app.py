"""Parse the command line. A command is imported only when it runs, so that its --help is quick."""

import io
import os
import sys

from cyclopts import App, CycloptsError, Parameter, UnusedCliTokensError

from pagelab import __version__
from pagelab.cli.overview import COMMANDS, SUMMARY
from pagelab.errors import Refused, did_you_mean


def make_app() -> App:
    app = App(
        name="pagelab",
        help=SUMMARY,
        version=__version__,
        default_parameter=Parameter(negative=(), show_default=False),
        help_format="plaintext",
        result_action="return_value",
        suppress_keyboard_interrupt=False,
    )
    for position, (name, (target, summary)) in enumerate(COMMANDS.items()):
        app.command(f"pagelab.cli.commands.{target}", name=name, help=summary, sort_key=position)
    return app


def run(arguments: list[str]) -> int:
    if sys.getfilesystemencoding() == "ascii":
        # Python could not pass non-ASCII text to files or programs, and only a restart changes its encoding.
        os.execv(sys.executable, [sys.executable, "-P", "-X", "utf8", "-m", "pagelab", *sys.argv[1:]])
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name may not fit the terminal's encoding.
    if arguments and not arguments[0].startswith("-") and arguments[0] not in COMMANDS:
        hint = did_you_mean(arguments[0], list(COMMANDS)) + "See `pagelab --help`."
        raise Refused(f'there is no command "{arguments[0]}"', hint=hint)
    try:
        status = make_app()(arguments, exit_on_error=False, print_error=False)
    except CycloptsError as error:
        command = " ".join(("pagelab", *(error.command_chain or ())))
        if isinstance(error, UnusedCliTokensError):
            raise _too_many_arguments(command, error.unused_tokens or []) from None
        raise Refused(str(error).strip(), hint=f"See `{command} --help`.") from None
    return status or 0


def _too_many_arguments(command: str, extra: list[str]) -> Refused:
    listed = ", ".join(f'"{word}"' for word in extra)
    is_report = command == "pagelab report"
    detail = "It shows one run at a time; two variants are compared within one run." if is_report else ""
    message = f"too many arguments for `{command}`: {listed}"
    return Refused(message, detail=detail, hint=f"See `{command} --help`.")
