"""Resolve the values of --workload (built-in workloads, suites and the user's files) into workloads."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from pagelab.errors import Refused, did_you_mean
from pagelab.lab.statement_log.entries import format_of
from pagelab.lab.study.log_workload import LOG_PARAMETERS, logged_in, name_of_logs
from pagelab.lab.study.model import Study
from pagelab.lab.study.pgbench_options import OPTIONS, WeightedScript, variables_in, weighted_script
from pagelab.lab.study.tpch import query_texts
from pagelab.lab.study.workload import Generator, Workload
from pagelab.lab.study.workload_cases import WorkloadCase, WorkloadFile, not_continuous, typed_value
from pagelab.text.sql_scripts import Origin, is_pgbench_script, line_at, located
from pagelab.text.toml_files import Value, parse_toml, validate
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
    given |= {key: typed_value(key, text, defaults, subject) for key, text in overrides.items()}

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
        is_misnamed = case == "cached" and study.memory and not named  # --memory sets the cache instead.
        label = ",".join(filter(None, ["" if is_misnamed else case, *parameters]))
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
        parameter = key if key in defaults else key.replace("-", "_")
        if not has_value and (key in cases or not isinstance(defaults.get(parameter), bool)):
            named.append(key)
            continue
        key, text = parameter, text if has_value else "on"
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


def _check_options_are_used(workloads: list[Workload], study: Study) -> None:
    if study.steady and not any(workload.steady for workload in workloads):
        raise not_continuous("--steady", workloads[0])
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
