"""The command line that repeats a study."""

import shlex

from pagelab.lab.study.model import Study

_NOT_OPTIONS = ("variants", "bisect", "directory")
_UNITS = {"budget": "s", "timeout": "s", "margin": "%"}


def command_for(study: Study) -> str:
    """Return a command line that repeats the study when it is run in the study's directory."""
    options = study.model_dump(exclude_defaults=True, exclude=set(_NOT_OPTIONS))
    if "instructions" in study.measure:  # The default margin is then another.
        options["margin"] = study.margin
    if study.bisect:
        words = ["bisect", study.bisect.repository, study.bisect.good, study.bisect.bad]
    elif study.series and len(study.variants) == 1:
        words = ["series", *study.variants, *options.pop("series")]
    else:
        words = ["compare", *study.variants]
    for key, value in options.items():
        flag = "--workload" if key == "workloads" else f"--{key.replace('_', '-')}"
        if value is True:
            words.append(flag)
            continue
        for text in _texts(value):
            text += _UNITS.get(key, "")
            words += [f"{flag}={text}"] if text.startswith("-") else [flag, text]
    return shlex.join(["pagelab", *words])


def _texts(value: object) -> list[str]:
    if isinstance(value, dict):
        return [f"{name}={','.join(_texts(item))}" for name, item in value.items()]
    if isinstance(value, tuple):
        return list(value)
    return [f"{value:f}".rstrip("0").rstrip(".") if isinstance(value, float) else str(value)]
