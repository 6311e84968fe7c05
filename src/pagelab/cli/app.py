"""Parse the command line. A command is imported only when it runs, so that its --help is quick."""

import io
import sys

from cyclopts import App, CycloptsError, Parameter

from pagelab import __version__
from pagelab.cli.commands import COMMANDS, SUMMARY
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
        app.command(f"pagelab.cli.{target}", name=name, help=summary, sort_key=position)
    return app


def run(arguments: list[str]) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name may not fit the terminal's encoding.
    if arguments and not arguments[0].startswith("-") and arguments[0] not in COMMANDS:
        hint = did_you_mean(arguments[0], list(COMMANDS)) + "See `pagelab --help`."
        raise Refused(f'there is no command "{arguments[0]}"', hint=hint)
    try:
        status = make_app()(arguments, exit_on_error=False, print_error=False)
    except CycloptsError as error:
        command = " ".join(("pagelab", *(error.command_chain or ())))
        raise Refused(str(error).strip(), hint=f"See `{command} --help`.") from None
    return status or 0
