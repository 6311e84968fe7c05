"""Resolve the values of --workload (built-in workloads, suites and the user's files) into workloads."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from pagelab.errors import Refused, did_you_mean
from pagelab.lab.statement_log.entries import format_of
from pagelab.lab.statement_log.shapes import shape_of
from pagelab.lab.statement_log.source import query_texts_error
from pagelab.lab.study.log_workload import LOG_PARAMETERS, logged_in, name_of_logs, with_log
from pagelab.lab.study.model import Settings, Study, Texts
from pagelab.lab.study.pgbench_options import (
    OPTIONS,
    WeightedScript,
    pgbench_fields,
    variables_in,
    weighted_script,
)
from pagelab.lab.study.tpch import query_texts
from pagelab.lab.study.workload import Dataset, FileKind, Generator, Workload, label_of
from pagelab.text.sql_scripts import Origin, Statement, is_pgbench_script, line_at, located, split_statements
from pagelab.text.toml_files import Model, Value, parse_toml, setting_text, validate
from pagelab.text.user_files import read_user_text

BUILT_IN = Path(__file__).with_name("workloads")
WORKLOAD_VERSION = 1
DEFAULT_SUITE, DEFAULT_STEADY_WORKLOAD = "quick", "pgbench-write"
SUITES = {
    "quick": (
        "index-only-scan",
        "seq-scan",
        "index-lookup",
        "hash-join",
        "sort:spilling",
        "hot-update",
        "pgbench-write",
    ),
    "all": tuple(sorted(path.stem for path in BUILT_IN.glob("*.toml") if path.stem != "tpch")),
}

# tomllib gives no positions, so this finds where the text of a key begins.
_SQL_KEY = re.compile(
    r"""(?m)^[ \t]*(?P<name>setup|before|run|check)[ \t]*=[ \t]*(?P<long_string>['"]{3}\n?)?"""
)
_USUAL_TRANSACTIONS = 200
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
        typed = {key: _typed(key, text, self.values, subject) for key, text in swept.items()}
        return _fill_in(self, self.values | typed)

    def is_like(self, other: "WorkloadCase", *, but_for: Collection[str]) -> bool:
        ignored = dict.fromkeys(but_for)
        has_same_values = self.values | ignored == other.values | ignored
        return self.name == other.name and self.file == other.file and has_same_values


def built_in_path(name: str) -> Path:
    path = BUILT_IN / f"{name}.toml"
    if not re.fullmatch(r"[\w-]+", name) or not path.exists():
        names = [*(path.stem for path in BUILT_IN.glob("*.toml")), *SUITES]
        raise Refused(
            f'"{name}" is neither a workload, a suite nor a file',
            hint=did_you_mean(name, names) + "`pagelab workloads` lists the built-in ones.",
        )
    return path


def built_in_workloads() -> dict[str, WorkloadFile]:
    return {path.stem: _read(path)[0] for path in sorted(BUILT_IN.glob("*.toml"))}


def resolve_workloads(study: Study) -> list[Workload]:
    """Return the study's workloads without applying its sweeps."""
    return [choice.workload({}) for choice in choose_workloads(study)]


def choose_workloads(study: Study) -> list[WorkloadCase]:
    asked = study.workloads or [DEFAULT_STEADY_WORKLOAD if study.steady else DEFAULT_SUITE]
    references = dict.fromkeys(each for named in asked for each in SUITES.get(named, [named]))
    weighted = {reference: script for reference in references if (script := weighted_script(reference))}
    own = (each for each in references if not (BUILT_IN / f"{each.partition(':')[0]}.toml").exists())
    logs = {reference: log for reference in own if (log := logged_in(reference))}
    choices: list[WorkloadCase] = []
    for reference in references:
        if reference in logs:
            choices += _resolve_logs(list(logs.values()), study) if reference == next(iter(logs)) else []
        elif reference not in weighted:
            choices += _resolve(reference, study)
        elif reference == next(iter(weighted)):
            choices.append(_resolve_mix(list(weighted.values()), study))
    _check_options_are_used([choice.workload({}) for choice in choices], study)
    seen: Counter[str] = Counter()
    for position, choice in enumerate(choices):
        seen[choice.label] += 1
        if seen[choice.label] > 1:
            choices[position] = replace(choice, name=f"{choice.name} #{seen[choice.label]}")
    return choices


def _resolve(reference: str, study: Study) -> list[WorkloadCase]:
    """Resolve a NAME or FILE, which may be followed by cases and parameters: sort:spilling,width=72."""
    name, _, choices = (reference, "", "") if Path(reference).is_file() else reference.partition(":")
    is_built_in = (BUILT_IN / f"{name}.toml").exists() and "/" not in name
    path = Path(name) if not is_built_in and (Path(name).is_file() or "." in name) else built_in_path(name)
    if path.suffix.lower() == ".toml":
        file, origins = _read(path)
    else:
        file, origins = _as_workload_file(path, study), {"run": Origin(name)}
    return _cases(file, path.stem, f'workload "{name}"', choices, study, origins)


def _resolve_mix(scripts: list[WeightedScript], study: Study) -> WorkloadCase:
    """Make one workload of all the scripts that have a weight. The parameters of each apply to all."""
    mix = []
    for name, weight, _ in scripts:
        path = Path(name)
        if path.suffix.lower() == ".toml" or (not path.exists() and "." not in name):
            raise Refused(
                f'"{name}" has a weight, but is not a pgbench script',
                hint="A mix is made of script files: --workload read.pgbench@9 --workload write.pgbench@1",
            )
        if not (text := read_user_text(path, "workload file")).strip():
            raise Refused(f'workload "{name}" has no statement to run', hint="Put the SQL to be timed in it.")
        mix.append((located(text, Origin(name)), weight))
    name = "+".join(f"{Path(script.name).stem}@{script.weight}" for script in scripts)
    file = _pgbench_file([text for text, _ in mix], study)
    choices = ",".join(script.choices for script in scripts)
    [case] = _cases(file, name, f'the mix "{name}"', choices, study, {})
    return replace(case, mix=tuple(mix))


def _resolve_logs(logs: list[tuple[Path, str]], study: Study) -> list[WorkloadCase]:
    paths, choices = zip(*logs, strict=True)
    file, name = WorkloadFile(parameters=LOG_PARAMETERS), name_of_logs(paths)
    return [
        replace(each, logs=paths)
        for each in _cases(file, name, f'the log "{name}"', ",".join(choices), study, {})
    ]


def _cases(
    file: WorkloadFile, name: str, subject: str, choices: str, study: Study, origins: dict[str, Origin]
) -> list[WorkloadCase]:
    """Apply `choices`, which name cases and give values to parameters."""
    defaults: dict[str, Value] = {
        "scale": 1,
        **(OPTIONS if file.kind == "pgbench" else {}),
        **file.parameters,
    }
    named, overrides = _parse_choices(choices, defaults, file.cases, subject)
    given: dict[str, Value] = {"scale": study.scale} if study.scale else {}
    given |= {key: _typed(key, text, defaults, subject) for key, text in overrides.items()}

    cases = file.cases or {"": {}}
    if file.data == "tpch" and not file.run:
        queries = query_texts(str((defaults | given).get("queries", "")))
        cases = {case: {"query": text} for case, text in queries.items()}
        file = file.model_copy(update={"run": "{{query}}"})
    chosen = []
    for case in named or file.default_cases or list(cases):
        if case not in cases:
            known = f"It has {', '.join(cases)}." if "" not in cases else "It has none."
            raise Refused(f'{subject} has no case "{case}"', hint=known)
        parameters = [f"{key}={text}" for key, text in overrides.items() if key != "queries"]
        label = ",".join(filter(None, [case, *parameters]))
        values = defaults | cases[case] | given
        chosen.append(WorkloadCase(file, name, label, values, list(overrides), study, origins))
    return chosen


def _parse_choices(
    choices: str, defaults: dict[str, Value], cases: Collection[str], subject: str
) -> tuple[list[str], dict[str, str]]:
    """Return the cases that are named, and the values of parameters. A switch needs no value."""
    named: list[str] = []
    overrides: dict[str, str] = {}
    for part in filter(str.strip, choices.split(",")):
        key, has_value, text = (each.strip() for each in part.partition("="))
        if not has_value and (key in cases or not isinstance(defaults.get(key), bool)):
            named.append(key)
            continue
        key, text = key if key in defaults else key.replace("-", "_"), text if has_value else "on"
        if overrides.setdefault(key, text) != text:
            raise Refused(f"{subject} has both {key}={overrides[key]} and {key}={text}", hint="Give one.")
    return named, overrides


def _read(path: Path) -> tuple[WorkloadFile, dict[str, Origin]]:
    text = read_user_text(path, "workload file")
    fields = parse_toml(text, path, "workload file", WORKLOAD_VERSION)
    name = path.name if path.parent == BUILT_IN else str(path)
    origins: dict[str, Origin] = {}
    for key in _SQL_KEY.finditer(text):
        origins.setdefault(key["name"], Origin(name, line_at(text, key.end()), bool(key["long_string"])))
    return validate(WorkloadFile, fields, f'workload file "{path}"'), origins


def _as_workload_file(path: Path, study: Study) -> WorkloadFile:
    text = read_user_text(path, "workload file")
    if format_of(text.partition("\n")[0]):
        hint = "A log is read several times. Save it as a file that is not named .sql or .pgbench."
        raise Refused(f'"{path}" holds a server\'s log', hint=hint)
    if path.suffix.lower() != ".pgbench" and not is_pgbench_script(text, f'"{path}"'):
        return WorkloadFile(run=text)
    return _pgbench_file([text], study)


def _pgbench_file(scripts: list[str], study: Study) -> WorkloadFile:
    text = "\n".join(scripts)
    needs_tables = "pgbench_" in text and not (study.setup or study.from_cluster)
    data: Generator = "pgbench" if needs_tables else ""
    variables: dict[str, Value] = {name: "" for name in variables_in(scripts) if name not in OPTIONS}
    return WorkloadFile(kind="pgbench", data=data, run=text, parameters=variables)


def _typed(key: str, text: str, defaults: dict[str, Value], subject: str) -> Value:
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
        raise _not_continuous("rate", workload)
    return replace(workload, steady=workload.steady and workload.is_continuous)


def _not_continuous(need: str, workload: Workload) -> Refused:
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


def _check_options_are_used(workloads: list[Workload], study: Study) -> None:
    if study.steady and not any(workload.steady for workload in workloads):
        raise _not_continuous("--steady", workloads[0])
    if study.log_line_prefix and not any(workload.log for workload in workloads):
        raise Refused(
            "--log-line-prefix applies to none of the workloads", hint="Add a statement log: --workload FILE"
        )
    used = {
        "setup": any(workload.dataset.setup_file for workload in workloads),
        "from_cluster": any(workload.dataset.cluster for workload in workloads),
        "metric": any(workload.metrics for workload in workloads),
    }
    for option, is_used in used.items():
        if getattr(study, option) and not is_used:
            raise Refused(
                f"--{option.replace('_', '-')} applies to none of the workloads",
                detail="A built-in workload has its own data and is measured by its time.",
                hint="Add your own: --workload FILE.sql",
            )
    if study.setup and not (Path(study.setup).is_file() or Path(study.setup, "toc.dat").is_file()):
        raise Refused(f'there is no setup file "{study.setup}"', hint="Check the path.")
