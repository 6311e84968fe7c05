"""Read a file that a user wrote into a model, with errors in their terms."""

import tomllib
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from pagelab.errors import Refused, did_you_mean
from pagelab.user_files import read_user_text

Value = bool | int | float | str


class Model(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


M = TypeVar("M", bound=Model)


def read_toml(path: Path, what: str, known_version: int) -> dict[str, Any]:
    """Keys may be written with - or _. A file without `format_version` is of version 1."""
    try:
        fields = tomllib.loads(read_user_text(path, what))
    except tomllib.TOMLDecodeError as error:
        hint = "Text goes in straight quotes; text with backslashes, in single ones."
        raise Refused(f'{what} "{path}" is not valid TOML', detail=f"{error}.", hint=hint) from None
    fields = {key.replace("-", "_"): value for key, value in fields.items()}
    version = fields.pop("format_version", 1)
    if not isinstance(version, int) or version > known_version:
        detail = f"This pagelab reads up to version {known_version}."
        raise Refused(
            f'{what} "{path}" has format_version {version!r}', detail=detail, hint="Upgrade pagelab."
        )
    return fields


def validate(model: type[M], fields: dict[str, Any], subject: str) -> M:
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        problems = {}
        for problem in error.errors():
            key = ".".join(
                part for part in problem["loc"][:2] if isinstance(part, str) and part not in ("str", "int")
            )
            guess = did_you_mean(key, list(model.model_fields))
            wording = {
                "extra_forbidden": f'"{key}" is not a key. {guess}'.strip(),
                "missing": f'"{key}" is missing.',
            }
            complaint = problem["msg"].replace("Input should", "should").replace("tuple", "list")
            problems[key] = wording.get(problem["type"], f'"{key}" is {problem["input"]!r}: {complaint}.')
        has_strange_key = any(problem["type"] == "extra_forbidden" for problem in error.errors())
        hint = (
            f"The keys are {', '.join(model.model_fields)}."
            if has_strange_key
            else "Correct that and try again."
        )
        raise Refused(f"{subject} cannot be used", detail=" ".join(problems.values()), hint=hint) from None


def setting_text(value: Value) -> str:
    return ("on" if value else "off") if isinstance(value, bool) else str(value)
