"""`pagelab workloads`."""

from pagelab.cli.show import JsonFlag, show_json, show_table, show_text
from pagelab.report import Table


def workloads(name: str | None = None, /, *, json: JsonFlag = False) -> None:
    """List the built-in workloads, or print the file of one to copy and change.

    Args:
        name: The workload to print.
    """
    from pagelab.lab import SUITES, built_in_path, built_in_workloads

    if name:
        show_text(built_in_path(name).read_text().rstrip())
        return
    files = built_in_workloads()
    if json:
        fields = {"description", "parameters", "cases"}
        listed = [{"name": name, **file.model_dump(include=fields)} for name, file in files.items()]
        show_json({"workloads": listed, "suites": SUITES})
        return
    rows = [[name, ", ".join(file.cases), file.description] for name, file in files.items()]
    suites = [f"Suite {suite}: {', '.join(members)}." for suite, members in SUITES.items()]
    usage = "Choose cases and parameters after a colon, as in --workload sort:spilling,width=72."
    show_table(Table(["workload", "cases", "what it does"], rows, footnotes=[*suites, usage]))
