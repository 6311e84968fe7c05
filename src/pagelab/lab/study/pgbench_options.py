"""The parameters of a pgbench workload: pgbench's own options, the weights of a mix, and script variables."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pagelab.errors import Refused
from pagelab.text.toml_files import Value, setting_text

PROTOCOLS = ("simple", "extended", "prepared")
# Every pgbench workload has these. With an empty protocol, the scripts decide.
OPTIONS: dict[str, Value] = {
    "clients": 1,
    "transactions": 200,
    "protocol": "",
    "connect": False,
    "rate": 0,
    "max_tries": 1,
    "standby": False,
    "sync_standby": False,
}

_WEIGHT = re.compile(r"(?P<name>.+?)@(?P<weight>\d+)(?P<choices>:.*)?")
_VARIABLE = re.compile(r"(?<!:):([^\W\d]\w*)")
_ASSIGNED = re.compile(r"(?m)^\s*\\set(?:shell)?\s+(\w+)")
_SET_BY_PGBENCH = ("scale", "client_id", "random_seed", "default_seed")
_PIPELINE = re.compile(r"(?m)^\s*\\startpipeline\b")
_LARGEST_WEIGHT = 1_000_000


class WeightedScript(NamedTuple):
    name: str
    weight: int
    choices: str  # What follows the colon.


def weighted_script(reference: str) -> WeightedScript | None:
    """Read FILE@WEIGHT. Its parameters may come before the weight or after it."""
    match = _WEIGHT.fullmatch(reference)
    before_colon = reference.partition(":")[0]
    if not match or Path(reference).is_file() or ("@" in before_colon and Path(before_colon).is_file()):
        return None
    name, _, choices = (
        (match["name"], "", "") if Path(match["name"]).is_file() else match["name"].partition(":")
    )
    if not 1 <= int(match["weight"]) <= _LARGEST_WEIGHT:
        raise Refused(
            f'the weight of "{name}" must be from 1 to {_LARGEST_WEIGHT:,}',
            hint="To run a script not at all, leave it out.",
        )
    later = (match["choices"] or "").removeprefix(":")
    return WeightedScript(name, int(match["weight"]), ",".join(filter(None, [choices, later])))


def variables_in(scripts: Iterable[str]) -> list[str]:
    """Return the variables that the scripts use without setting them. A parameter can give each a value."""
    names = (
        name
        for script in scripts
        for name in _VARIABLE.findall(script)
        if name not in _SET_BY_PGBENCH and name not in _ASSIGNED.findall(script)
    )
    return list(dict.fromkeys(names))


def pgbench_fields(values: Mapping[str, Value], scripts: Sequence[str], subject: str) -> dict[str, Any]:
    """Return the fields of a `Workload` that only pgbench has. Without scripts, a built-in one runs."""
    has_pipeline = any(map(_PIPELINE.search, scripts))
    protocol = values["protocol"] or ("extended" if has_pipeline else "simple" if scripts else "prepared")
    if protocol not in PROTOCOLS:
        raise Refused(f'{subject} has the protocol "{protocol}"', hint=f"Choose {', '.join(PROTOCOLS)}.")
    if has_pipeline and protocol == "simple":
        raise Refused(
            f"{subject} has a pipeline, which the simple protocol cannot run",
            hint="Choose protocol=extended or protocol=prepared.",
        )
    rate, max_tries = values["rate"], values["max_tries"]
    if isinstance(rate, str | bool) or not 0 <= rate < math.inf:
        raise Refused(
            f"rate of {subject} must be a number", hint="Give transactions a second, or 0 for no limit."
        )
    if type(max_tries) is not int or not 1 <= max_tries < 2**31:
        raise Refused(f"max_tries of {subject} must be a whole number above zero", hint="1 means no retries.")
    for name in ("standby", "sync_standby"):
        if not isinstance(values[name], bool):
            raise Refused(f"{name} of {subject} must be true or false", hint="Write it without quotes.")
    return {
        "standby": "sync" if values["sync_standby"] else "async" if values["standby"] else "",
        "protocol": protocol,
        "connect": values["connect"] is True,
        "rate": rate,
        "max_tries": max_tries,
        "variables": {
            name: setting_text(values[name]) for name in variables_in(scripts) if values.get(name, "") != ""
        },
    }
