"""A study: the whole description of an experiment, from the command line, a file or Python."""

import os
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from pagelab.errors import Refused
from pagelab.lab.toml_files import Model, Value, read_toml, setting_text, validate
from pagelab.units import parse_percent, parse_seconds

STUDY_VERSION = 1
MIN_ROUNDS, MAX_ROUNDS = 3, 100_000
MAX_VARIANTS = 26


def _as_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _as_texts(value: object) -> object:
    items = value if isinstance(value, list | tuple) else [value]
    return [str(item) if type(item) is int else _as_text(item) for item in items]


def _as_settings(value: object) -> object:
    """TOML reads `auto_explain.log_analyze = true` as a table within a table."""
    if not isinstance(value, dict):
        return value
    flat: dict[str, object] = {}
    for name, item in value.items():
        inner = (
            {f"{name}.{key}": each for key, each in item.items()} if isinstance(item, dict) else {name: item}
        )
        flat |= {
            key.lower(): setting_text(each) if isinstance(each, Value) else each
            for key, each in inner.items()
        }
    return flat


Text = Annotated[str, BeforeValidator(_as_text)]
Texts = Annotated[tuple[str, ...], BeforeValidator(_as_texts)]
Settings = Annotated[dict[str, str], BeforeValidator(_as_settings)]
Seconds = Annotated[float, BeforeValidator(parse_seconds), Field(gt=0)]


class Study(Model):
    """Each field is the option of `pagelab compare` with the same name."""

    variants: Texts
    workloads: Texts = ()
    base: str = ""
    set: Settings = {}
    setup: Text = ""
    from_cluster: Text = ""
    database: str = ""
    metric: str = ""
    scale: Annotated[float, Field(gt=0, le=100_000)] | None = None
    rounds: Annotated[int, Field(ge=MIN_ROUNDS, le=MAX_ROUNDS)] | None = None
    budget: Seconds | None = None
    margin: Annotated[float, BeforeValidator(parse_percent), Field(gt=0, lt=100)] = 2.0
    timeout: Seconds = 600.0
    ignore_rows: bool = False
    seed: int | None = None
    directory: Text = Field(default_factory=os.getcwd)  # What its relative paths start from.


def make_study(fields: dict[str, Any], subject: str = "this comparison") -> Study:
    study = validate(Study, {key: value for key, value in fields.items() if value is not None}, subject)
    if not 2 <= len(study.variants) <= MAX_VARIANTS:
        raise Refused(
            f"a comparison takes 2 to {MAX_VARIANTS} variants, and {subject} has {len(study.variants)}",
            hint="The first is the baseline. For example: pagelab compare 8k 4k",
        )
    if study.rounds and study.budget:
        raise Refused("rounds and budget both say how long to measure", hint="Give one of them.")
    return study


def read_study(path: str | Path) -> Study:
    """Paths in the file are relative to the file."""
    fields = read_toml(Path(path), "study file", STUDY_VERSION)
    directory = Path(path).absolute().parent / str(fields.get("directory", ""))
    return make_study(fields | {"directory": directory}, f'study file "{path}"')
