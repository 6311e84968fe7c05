"""A study: the whole description of an experiment, from the command line, a file or Python."""

import math
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainSerializer

from pagelab.base.units import parse_percent, parse_seconds
from pagelab.build import SETTING_NAME
from pagelab.errors import Refused
from pagelab.lab.study.cache_size import cache_bytes
from pagelab.lab.study.measures import parse_metric
from pagelab.lab.study.sweep_values import MAX_AXES, MAX_POINTS, expand
from pagelab.text.toml_files import Model, Value, read_toml, setting_text, validate

STUDY_VERSION = 1
MIN_ROUNDS, MAX_ROUNDS = 3, 100_000
MAX_VARIANTS = 26
_MARGIN_FOR_INSTRUCTIONS = 0.1  # Counts are for changes far below the noise of a clock.

MeasureName = Literal["time", "cpu", "instructions", "wal", "memory"]


def _as_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _as_texts(value: object) -> object:
    items = value if isinstance(value, list | tuple) else [value]
    return [str(item) if type(item) is int else _as_text(item) for item in items]


def _as_names(value: object) -> object:
    return () if value == "" else _as_texts(value)


def _single_as_text(names: tuple[str, ...]) -> str | tuple[str, ...]:
    return names if len(names) > 1 else "".join(names)


def _as_settings(value: object) -> object:
    if not isinstance(value, dict):
        return value
    return {name.lower(): _as_setting(item) for name, item in _flattened(value).items()}


def _as_setting(value: object) -> object:
    return setting_text(value) if isinstance(value, Value) else value


def _flattened(table: dict[str, object]) -> dict[str, object]:
    """Join nested keys with dots, because TOML reads `auto_explain.log_analyze = true` as a nested table."""
    flat: dict[str, object] = {}
    for name, item in table.items():
        nested = {f"{name}.{key}": each for key, each in item.items()} if isinstance(item, dict) else None
        flat |= {name: item} if nested is None else nested
    return flat


def _as_sweeps(value: object) -> object:
    """Accept a table that maps names to values, or NAME=VALUES texts as on the command line."""
    if isinstance(value, dict):
        pairs = list(_flattened(value).items())
    elif isinstance(value, str | list | tuple):
        pairs = [str(text).partition("=")[::2] for text in ([value] if isinstance(value, str) else value)]
    else:
        return value
    sweeps: dict[str, object] = {}
    for written, given in pairs:
        name = written.strip().lower().removeprefix("set.")
        if name in sweeps or not re.fullmatch(SETTING_NAME, name):
            problem = "twice" if name in sweeps else "as a setting or a parameter"
            raise Refused(f'cannot sweep "{written}" {problem}', hint="Write each like work_mem=4MB..1GB.")
        if isinstance(given, Value):
            given = setting_text(given).split(",")
        items = given if isinstance(given, list | tuple) else [given]
        sweeps[name] = [item.strip() if isinstance(item, str) else _as_setting(item) for item in items]
    return sweeps


Text = Annotated[str, BeforeValidator(_as_text)]
Texts = Annotated[tuple[str, ...], BeforeValidator(_as_texts)]
Names = Annotated[tuple[str, ...], BeforeValidator(_as_names), PlainSerializer(_single_as_text)]
Settings = Annotated[dict[str, str], BeforeValidator(_as_settings)]
Seconds = Annotated[float, BeforeValidator(parse_seconds), Field(gt=0)]


class BisectEnds(Model):
    repository: Text
    good: str
    bad: str


class Study(Model):
    """Each field is the option of `pagelab compare` with the same name."""

    variants: Texts = ()
    series: Texts = ()
    bisect: BisectEnds | None = None
    workloads: Texts = ()
    base: str = ""
    set: Settings = {}
    sweep: Annotated[dict[str, tuple[str, ...]], BeforeValidator(_as_sweeps)] = {}
    setup: Text = ""
    from_cluster: Text = ""
    database: str = ""
    log_line_prefix: str = ""
    measure: Annotated[tuple[MeasureName, ...], BeforeValidator(_as_texts)] = ()
    metric: Names = ()
    primary: Texts = ()
    steady: bool = False
    memory: str = ""
    scale: Annotated[float, Field(gt=0, le=100_000)] | None = None
    rounds: Annotated[int, Field(ge=MIN_ROUNDS, le=MAX_ROUNDS)] | None = None
    budget: Seconds | None = None
    margin: Annotated[float, BeforeValidator(parse_percent), Field(gt=0, lt=100)] = 2.0
    timeout: Seconds = 600.0
    ignore_rows: bool = False
    profile: bool = False
    seed: int | None = None
    directory: Text = Field(default_factory=os.getcwd)  # Relative paths in the study start here.


def make_study(fields: dict[str, Any], subject: str = "this comparison") -> Study:
    if isinstance(fields.get("bisect"), dict):  # Validated separately, so that an error lists its keys.
        validate(BisectEnds, fields["bisect"], f"[bisect] of {subject}")
    study = validate(Study, {key: value for key, value in fields.items() if value is not None}, subject)
    if set(study.measure) == {"instructions"} and not study.metric and "margin" not in study.model_fields_set:
        study = study.model_copy(update={"margin": _MARGIN_FOR_INSTRUCTIONS})
    if study.bisect:
        for key in ("variants", "series", "sweep"):
            if getattr(study, key):
                hint = "Use --base to say how each commit is built, and --set for the value of a setting."
                raise Refused(f"a bisection takes no {key}", hint=hint)
        if study.primary:
            hint = "Name only the workloads and measures that matter."
            raise Refused("a bisection has no primary comparisons", hint=hint)
    elif "variants" not in study.model_fields_set:
        hint = 'Add a line like variants = ["8k", "4k"].'
        raise Refused(f"{subject} cannot be used", detail='"variants" is missing.', hint=hint)
    elif not 2 - bool(study.series) <= len(study.variants) <= MAX_VARIANTS:
        raise Refused(
            f"a comparison takes 2 to {MAX_VARIANTS} variants, and {subject} has {len(study.variants)}",
            hint="The first is the baseline. For example: pagelab compare 8k 4k",
        )
    if study.rounds and study.budget:
        raise Refused("rounds and budget both say how long to measure", hint="Give one of them.")
    for metric in map(parse_metric, study.metric):
        if metric.name in study.measure:
            hint = "Give the column another name with AS."
            raise Refused(f'"{metric.name}" names both a measure and a metric', hint=hint)
    if study.memory:
        cache_bytes(study.memory, data_bytes=0)
    _check_size_of_sweep(study)
    return study


def _check_size_of_sweep(study: Study) -> None:
    if len(study.sweep) > MAX_AXES:
        raise Refused(
            f"a run takes at most {MAX_AXES} sweeps, and this has {len(study.sweep)}",
            hint="Turn the other sweeps into variants, or into separate runs.",
        )
    points = math.prod(len(expand(name, items)) for name, items in study.sweep.items())
    if points > MAX_POINTS:
        raise Refused(f"the grid has {points} points", hint=f"Give at most {MAX_POINTS} in one run.")


def read_study(path: str | Path, **overrides: object) -> Study:
    """Read a study file. Paths in it are relative to the file."""
    fields = read_toml(Path(path), "study file", STUDY_VERSION)
    directory = Path(path).absolute().parent / str(fields.get("directory", ""))
    return make_study(fields | overrides | {"directory": directory}, f'study file "{path}"')
