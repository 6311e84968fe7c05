"""Read a user's TOML file into a pydantic model, with errors that name the key at fault."""

import re
import tomllib
import unicodedata
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from pagelab.errors import Refused, did_you_mean
from pagelab.text.user_files import read_user_text

Value = bool | int | float | str


class Model(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


M = TypeVar("M", bound=Model)


def read_toml(path: Path, what: str, known_version: int) -> dict[str, Any]:
    """Return the file's keys, which may be written with - or _. `format_version` defaults to 1."""
    return parse_toml(read_user_text(path, what), path, what, known_version)


def parse_toml(text: str, path: Path, what: str, known_version: int) -> dict[str, Any]:
    try:
        fields = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        detail = f"{error}.{_describe_character(text, str(error))}"
        hint = "Put text in straight double quotes, or in single quotes if it has backslashes."
        raise Refused(f'{what} "{path}" is not valid TOML', detail=detail, hint=hint) from None
    fields = {key.replace("-", "_"): value for key, value in fields.items()}
    version = fields.pop("format_version", 1)
    if not isinstance(version, int):
        raise Refused(f'{what} "{path}" has format_version {version!r}', hint="Write a bare number, like 1.")
    if version > known_version:
        hint = f"Upgrade pagelab. This release reads up to version {known_version}."
        raise Refused(f'{what} "{path}" has format_version {version!r}', hint=hint)
    return fields


def _describe_character(text: str, complaint: str) -> str:
    """Name the character at which parsing failed, because a no-break space looks like any other."""
    if not (place := re.search(r"line (\d+), column (\d+)", complaint)):
        return ""
    character = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1]
    name = character and not character.isalnum() and unicodedata.name(character, "")
    return f" The character there: {name.lower()}." if name else ""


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
                "extra_forbidden": f'"{key}" is not a known key. {guess}'.strip(),
                "missing": f'"{key}" is missing.',
            }
            complaint = problem["msg"].replace("Input should", "should").replace("tuple", "list")
            problems[key] = wording.get(problem["type"], f'"{key}" is {problem["input"]!r}: {complaint}.')
        hint = "Correct that and try again."
        if any(problem["type"] == "extra_forbidden" for problem in error.errors()):
            hint = f"The keys are {', '.join(model.model_fields)}."
        raise Refused(f"{subject} cannot be used", detail=" ".join(problems.values()), hint=hint) from None


def setting_text(value: Value) -> str:
    return ("on" if value else "off") if isinstance(value, bool) else str(value)
