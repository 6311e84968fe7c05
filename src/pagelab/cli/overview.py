"""The list of commands, and the overview that `pagelab --help` prints without loading any library."""

SUMMARY = "PostgreSQL at any block size, and a lab that proves what a change costs."

# For each command, its module and function under pagelab.cli.commands, and its line in --help.
COMMANDS = {
    "initdb": ("initdb:initdb", "Create a cluster with the block size you choose."),
    "exec": ("shims:exec_help", "Run pg_ctl, psql or another program from the build a cluster needs."),
    "shims": ("shims:shims", "Write drop-in initdb, postgres, pg_ctl... for PATH."),
    "builds": ("builds:app", "List, add, check, copy and remove builds of PostgreSQL."),
    "extension": ("extension:app", "Install, list and remove extensions, compiled for each build."),
    "convert": ("convert:convert", "Move a stopped cluster to another block size, or check whether it can."),
    "move": ("move:app", "Move a running cluster to another block size or major, with a short pause."),
    "compare": ("compare:compare", "Measure whether a patch, build or setting is slower, and by how much."),
    "series": ("compare:series", "Measure what each patch of a series costs or gains."),
    "bisect": ("compare:bisect", "Find the commits that made a workload slower."),
    "history": ("history:history", "Follow a branch's commits, and find the steps and the slow drift."),
    "run": ("compare:run", "Run a study file, repeat a bundle, or finish an interrupted run."),
    "report": ("compare:report", "Show a stored run again, or write it as a bundle for others to repeat."),
    "dask": ("dask:app", "Set up other machines to run the measurements of a comparison."),
    "workloads": ("workloads:workloads", "List the built-in workloads, or print one to copy."),
    "inspect": ("inspect:inspect", "Show a stopped cluster's rows, free space and checksums, or one page."),
    "advise": ("advise:advise", "Find out which block size suits a cluster's data and queries."),
    "probe": ("probe:probe", "Find out whether a page write can be torn on this storage."),
    "forecast": ("forecast:app", "Predict what a sort or a vacuum will do, or the WAL at another size."),
    "completion": ("manual:completion", "Print a script that completes commands in bash, zsh or fish."),
    "man": ("manual:man", "Print the man page."),
}


def overview() -> str:
    width = max(map(len, COMMANDS))
    lines = [f"  {name:{width}}  {summary}" for name, (_, summary) in COMMANDS.items()]
    closing = "`pagelab COMMAND --help` describes a command. `pagelab --version` prints the version."
    verbose = "--verbose, or PAGELAB_LOG=FILE, logs every command and SQL statement that pagelab runs."
    return "\n".join(["Usage: pagelab COMMAND", "", SUMMARY, "", *lines, "", closing, verbose, ""])
