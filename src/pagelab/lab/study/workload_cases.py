"""One case of a workload file, and the workload that it gives once its parameters are filled in."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from pagelab.build import parse_spec
from pagelab.errors import Refused, did_you_mean
from pagelab.lab.statement_log.shapes import shape_of
from pagelab.lab.statement_log.source import query_texts_error
from pagelab.lab.study.log_workload import with_log
from pagelab.lab.study.model import Settings, Study, Texts
from pagelab.lab.study.pgbench_options import pgbench_fields
from pagelab.lab.study.workload import Dataset, FileKind, Generator, Workload, label_of
from pagelab.text.sql_scripts import Origin, Statement, located, split_statements
from pagelab.text.toml_files import Model, Value, setting_text

_USUAL_TRANSACTIONS = 200
_REPLICATION_SETTINGS = ("synchronous_standby_names", "primary_conninfo", "primary_slot_name", "hot_standby")
_YES, _NO = ("on", "true", "yes", "1"), ("off", "false", "no", "0")


class WorkloadFile(Model):
    description: str = ""
    kind: FileKind = "sql"
    data: Generator = ""
    setup: str = ""
    settle: bool = True
    before: str = ""
    run: str = ""
    builtin: str = ""
    check: str = ""
    expect_plan: str = ""
    metric: Texts = ()
    sort_rows: str | int = 0
    sort_tuple_bytes: str | int = 0
    scaled: Texts = ()
    default_cases: Texts = ()
    parameters: dict[str, Value] = {}
    settings: Settings = {}
    cases: dict[str, dict[str, Value]] = {}


@dataclass(frozen=True)
class WorkloadCase:
    """One case of a workload file, whose parameters a sweep may still change."""

    file: WorkloadFile
    name: str
    case: str
    values: dict[str, Value]
    overridden: Collection[str]  # The parameters that the user gave with its name.
    study: Study
    origins: dict[str, Origin]  # The position in the file of each key that holds SQL.
    mix: tuple[tuple[Statement, int], ...] = ()  # The scripts of a mix, with their weights.
    logs: tuple[Path, ...] = ()

    @property
    def label(self) -> str:
        return label_of(self.name, self.case)

    def workload(self, swept: dict[str, str]) -> Workload:
        subject = f'workload "{self.name}"'
        typed = {key: typed_value(key, text, self.values, subject) for key, text in swept.items()}
        return _fill_in(self, self.values | typed)

    def is_like(self, other: "WorkloadCase", *, but_for: Collection[str]) -> bool:
        ignored = dict.fromkeys(but_for)
        has_same_values = self.values | ignored == other.values | ignored
        return self.name == other.name and self.file == other.file and has_same_values


def typed_value(key: str, text: str, defaults: dict[str, Value], subject: str) -> Value:
    if key not in defaults:
        hint = did_you_mean(key, list(defaults)) + f"It has {', '.join(defaults)}."
        raise Refused(f'{subject} has no parameter "{key}"', hint=hint)
    if isinstance(defaults[key], bool):
        if text.lower() not in _YES + _NO:
            raise Refused(f'{key} of {subject} must be on or off, not "{text}"', hint="Correct it.")
        return text.lower() in _YES
    if isinstance(defaults[key], str):
        return text
    if not re.fullmatch(r"\d[\d_]{0,17}(\.\d+)?", text):
        hint = f"The default is {defaults[key]}."
        raise Refused(f'{key} of {subject} must be a number, not "{text}"', hint=hint)
    return float(text) if "." in text else int(text.replace("_", ""))


def _fill_in(choice: WorkloadCase, values: dict[str, Value]) -> Workload:
    file, name, case, study = choice.file, choice.name, choice.case, choice.study
    subject = f'workload "{name}"'
    scale = _positive("scale", values, subject)
    values = values | {key: max(round(_positive(key, values, subject) * scale), 1) for key in file.scaled}

    def filled(text: str) -> str:
        return re.sub(r"\{\{(\w+)\}\}", lambda match: setting_text(values.get(match[1], match[0])), text)

    def statements(key: str) -> tuple[Statement, ...]:
        text, origin = filled(getattr(file, key)), choice.origins.get(key, Origin(choice.label))
        if key == "run" and file.kind == "pgbench" and text:
            return (located(text, origin),)
        return tuple(split_statements(text, subject, origin))

    def count(key: str) -> int:
        text = filled(str(getattr(file, key)))
        if not re.fullmatch(r"\d{1,18}", text):
            hint = 'Give a whole number, or a parameter like "{{rows}}".'
            raise Refused(f'{key} of {subject} is "{text}"', hint=hint)
        return int(text)

    run = tuple(script for script, _ in choice.mix) or statements("run")
    if file.kind == "sql" and any(shape_of(statement).has_parameters for statement in run):
        raise query_texts_error(subject)
    if not (run or choice.logs or (file.kind == "pgbench" and file.builtin)):
        raise Refused(f"{subject} has no statement to run", hint="Put the SQL to be timed in it.")
    dataset = Dataset(
        generator=file.data,
        scale=scale if file.data else 0,
        setup=statements("setup"),
        settle=file.settle,
        then_crash_after=run if file.kind == "replay" else (),
    )
    uses_users_data = not (file.data or file.setup)
    if uses_users_data:
        setup_file = study.setup and str(Path(study.setup).absolute())
        cluster = study.from_cluster and str(Path(study.from_cluster).absolute())
        dataset = replace(dataset, setup_file=setup_file, cluster=cluster, database=study.database)
    workload = Workload(
        name=name,
        case=case,
        kind=file.kind,
        dataset=dataset,
        run=run,
        before=statements("before"),
        check=statements("check"),
        builtin=file.builtin,
        clients=max(round(_positive("clients", values, subject, default=1)), 1),
        transactions=max(round(_positive("transactions", values, subject, default=_USUAL_TRANSACTIONS)), 1),
        direct_io=values.get("direct_io") is True or bool(study.memory),
        expect_plan=filled(file.expect_plan),
        metrics=tuple(filter(None, map(filled, file.metric)))
        or (study.metric if file.kind == "sql" and uses_users_data and run else ()),
        measures=tuple(dict.fromkeys(study.measure)),
        settings={setting: filled(value) for setting, value in file.settings.items()},
        sort_rows=count("sort_rows"),
        sort_tuple_bytes=count("sort_tuple_bytes"),
        steady=study.steady,
        memory=study.memory,
    )
    if file.kind == "pgbench":
        workload = replace(
            workload,
            is_sliced=not workload.before,  # Its `before` must run again after each `transactions`.
            weights=tuple(weight for _, weight in choice.mix),
            **pgbench_fields(values, run, subject),
        )
    if choice.logs:
        workload = with_log(workload, choice.logs, values, study)
    if workload.rate and not workload.is_continuous:
        raise not_continuous("rate", workload)
    if workload.standby or (values.get("standby") is True and not _is_used("standby", file)):
        _check_standby(workload, study)
    return replace(workload, steady=workload.steady and workload.is_continuous)


def _is_used(parameter: str, file: WorkloadFile) -> bool:
    return f"{{{{{parameter}}}}}" in file.model_dump_json()


def _check_standby(workload: Workload, study: Study) -> None:
    if not workload.is_continuous:
        raise not_continuous("a standby", workload)
    asked = [
        workload.settings | study.set,
        *(parse_spec(study.base, each).settings for each in study.variants),
    ]
    for settings in asked:
        if name := next((name for name in _REPLICATION_SETTINGS if name in settings), None):
            raise Refused(
                f'{name} is set, which the lab controls for the standby of workload "{workload.name}"',
                hint="Leave it out. With sync_standby, commits wait as synchronous_commit says.",
            )


def not_continuous(need: str, workload: Workload) -> Refused:
    subject = f'workload "{workload.name}"'
    if workload.kind == "pgbench":
        return Refused(
            f"{need} needs a load that can run without a break, and {subject} has `before` statements",
            hint="Move them to `setup`, or into the script.",
        )
    return Refused(
        f"{need} needs a concurrent load, and {subject} is a single operation",
        hint="Use pgbench-read, pgbench-write, a statement log, or your own script with the suffix .pgbench.",
    )


def _positive(key: str, values: dict[str, Value], subject: str, default: float = 0) -> float:
    value = values.get(key, default)
    if isinstance(value, str) or value <= 0:
        raise Refused(f"{key} of {subject} must be a number above zero", hint="Check its parameters.")
    return value
