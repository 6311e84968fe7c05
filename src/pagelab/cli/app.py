"""The list of commands. Each is imported only when it runs, so that --help is quick."""

import io
import sys

from cyclopts import App, CycloptsError, Parameter

from pagelab import __version__
from pagelab.errors import Refused, did_you_mean

# Name: where it lives under pagelab.cli, and its line in --help.
COMMANDS = {
    "initdb": ("initdb:initdb", "Make a cluster with the block size you choose."),
    "exec": ("shims:exec_help", "Run pg_ctl, psql or another program from the build a cluster needs."),
    "shims": ("shims:shims", "Write drop-in initdb, postgres, pg_ctl... for PATH."),
    "builds": ("builds:app", "List, add, check, copy and remove builds of PostgreSQL."),
    "extension": ("extension:app", "Build an extension for each build."),
    "convert": ("convert:convert", "Move a stopped cluster to another block size, or check whether it can."),
    "compare": ("compare:compare", "Measure whether a patch, build or setting is slower, and by how much."),
    "series": ("compare:series", "Measure what each patch of a series costs or gains."),
    "bisect": ("compare:bisect", "Find the commits that made a workload slower."),
    "run": ("compare:run", "Run a study file, or finish an interrupted run."),
    "report": ("compare:report", "Show a stored run again."),
    "workloads": ("workloads:workloads", "List the built-in workloads, or print one to copy."),
    "inspect": ("inspect:inspect", "Read a stopped cluster: rows, free space, checksums, one page."),
    "advise": ("advise:advise", "Find out which block size suits a cluster's data and queries."),
    "probe": ("probe:probe", "Find out whether a page write can be torn on this storage."),
    "forecast": ("forecast:app", "Predict what a sort or a vacuum will do with its memory."),
}


def run(arguments: list[str]) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name may not fit the terminal's encoding.
    app = App(
        name="pagelab",
        help="PostgreSQL at any block size, and a lab that proves what a change costs.",
        version=__version__,
        default_parameter=Parameter(negative=(), show_default=False),
        help_format="plaintext",
        result_action="return_value",
        suppress_keyboard_interrupt=False,
    )
    for position, (name, (target, summary)) in enumerate(COMMANDS.items()):
        app.command(f"pagelab.cli.{target}", name=name, help=summary, sort_key=position)
    if arguments and not arguments[0].startswith("-") and arguments[0] not in COMMANDS:
        hint = did_you_mean(arguments[0], list(COMMANDS)) + "See `pagelab --help`."
        raise Refused(f'there is no command "{arguments[0]}"', hint=hint)
    try:
        status = app(arguments, exit_on_error=False, print_error=False)
    except CycloptsError as error:
        command = " ".join(("pagelab", *(error.command_chain or ())))
        raise Refused(str(error).strip(), hint=f"See `{command} --help`.") from None
    return status or 0
