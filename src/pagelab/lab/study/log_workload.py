"""Make one workload of all the statement logs that --workload names."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from pagelab.errors import Refused
from pagelab.lab.data.cluster_settings import configured_settings
from pagelab.lab.runs.samples import INSTRUCTIONS
from pagelab.lab.statement_log.source import USABLE_LOG, is_log, preview
from pagelab.lab.study.model import Study
from pagelab.lab.study.workload import Workload
from pagelab.server import can_confine
from pagelab.text.toml_files import Value

LOG_PARAMETERS: dict[str, Value] = {"skip": True, "partial": False, "outside": False, "zone": ""}


def logged_in(reference: str) -> tuple[Path, str] | None:
    """Return the log that a value of --workload names, and what follows its colon."""
    name, _, choices = (reference, "", "") if Path(reference).exists() else reference.partition(":")
    return (Path(name), choices) if name and is_log(Path(name)) else None


def name_of_logs(paths: Sequence[Path]) -> str:
    name = re.sub(r"(?i)\.(log|csv|json)\b.*", "", paths[0].resolve().name)
    return name if len(paths) == 1 else f"{name} and {len(paths) - 1} more"


def with_log(
    workload: Workload, paths: Sequence[Path], values: Mapping[str, Value], study: Study
) -> Workload:
    _check_options(study, may_reach_outside=bool(values["outside"]))
    settings = configured_settings(Path(study.from_cluster)) if study.from_cluster else {}
    log, busiest = preview(paths, study.log_line_prefix, settings, str(values["zone"]))
    if log.has_only_slow_statements and not values["partial"]:
        raise Refused(
            f'"{paths[0]}" seems to have only the slow statements',
            detail="None of its first ones is quick, so log_min_duration_statement was probably above 0.",
            hint=f"{USABLE_LOG} To measure just these statements: --workload FILE:partial",
        )
    log = replace(log, skips_what_is_held=bool(values["skip"]), may_reach_outside=bool(values["outside"]))
    dataset = replace(workload.dataset, database=study.database or (busiest if study.from_cluster else ""))
    # Without the log's pauses deadlocks are more common, and the usual second for each would drown the rest.
    return replace(workload, kind="log", log=log, dataset=dataset, settings={"deadlock_timeout": "20ms"})


def _check_options(study: Study, *, may_reach_outside: bool) -> None:
    if not (study.from_cluster or study.setup):
        raise Refused(
            "a statement log needs the data that it ran on",
            hint="Add --from-cluster with a base backup from before the log's end, or --setup with a dump.",
        )
    if study.profile or INSTRUCTIONS in study.measure:
        raise Refused(
            "a statement log cannot be profiled, and its instructions cannot be counted",
            hint="Measure it first, then put the query shape that changed into a .sql workload.",
        )
    if not (may_reach_outside or can_confine()):
        raise Refused(
            "this kernel cannot keep replayed statements from reaching outside the copy",
            detail="That needs Landlock, which Linux has from 5.13 if it is enabled.",
            hint=(
                "Use another machine. If the statements may use foreign servers and files: --workload "
                "FILE:outside"
            ),
        )
