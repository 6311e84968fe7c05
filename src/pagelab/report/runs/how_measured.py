"""The end of a run's text: the builds, settings, SQL and command, with which a reader can repeat it."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pagelab.base.units import format_size
from pagelab.build import parse_spec
from pagelab.lab import Run, WorkloadText, without_secrets
from pagelab.report.pasteable import wrapped_command, wrapped_sql
from pagelab.report.tables.mail import paragraph

_MOST_LINES_OF_SQL = 80
_OWN_RPATH = "-Wl,-rpath,'/../lib'"  # pg_config loses the $ORIGIN that it begins with.


def how_measured(run: Run, names: dict[str, str]) -> str:
    workloads = run.workloads
    sides = [names[variant["label"]] for variant in run.variants]
    everywhere = _shared([settings for each in workloads for settings in each.settings])
    by_side = [
        _without(_shared(of_side), everywhere)
        for of_side in zip(*(each.settings for each in workloads), strict=False)
    ]
    if run.commits:  # The settings are those of one step, and every commit had them.
        sides, by_side = [], []
    settings = [("all", everywhere), *zip(sides, by_side, strict=False)]
    sections = [
        "How it was measured\n-------------------",
        "\n".join(_builds(run, names)),
        _facts("Machine", _machine(run)),
        _facts("Settings, besides initdb's", {side: _listed(values) for side, values in settings}),
        *(_workload(each, sides, everywhere, by_side) for each in workloads),
        run.command and "Command\n" + wrapped_command([*map(without_secrets, shlex.split(run.command))]),
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def _builds(run: Run, names: dict[str, str]) -> Iterator[str]:
    described = {names[variant["label"]]: _build(variant) for variant in run.variants}
    shared = _shared(list(described.values()))
    yield _facts("All builds", shared)
    yield from filter(
        None, (_facts(f"Build of {name}", _without(own, shared)) for name, own in described.items())
    )


def _build(variant: dict[str, Any]) -> dict[str, str]:
    # Warnings do not change the code, and PostgreSQL turns on twenty.
    cflags = [flag for flag in variant["cflags"].split() if not flag.startswith("-W") or "," in flag]
    return {
        # The patches have their own line, without the paths that mean nothing to a reader.
        "SPEC": str(replace(parse_spec(variant["spec"]), patches=())),
        "source": variant["source"] or f"an installation of {variant['version']}",
        "patches": ", ".join(variant["patches"]),
        "compiler": variant["compiler"],
        "configure": _unquoted(variant["configure"]),
        "CFLAGS": " ".join(cflags),
        "LDFLAGS": " ".join(flag for flag in variant["ldflags"].split() if not flag.startswith(_OWN_RPATH)),
    }


def _unquoted(options: str) -> str:
    """Drop the quotes that pg_config puts around every option."""
    try:
        return shlex.join(shlex.split(options))
    except ValueError:
        return options


def _machine(run: Run) -> dict[str, str]:
    def described(machine: dict[str, Any]) -> str:
        memory = machine.get("memory_bytes") and format_size(machine["memory_bytes"])
        rest = [machine.get(key) for key in ("kernel", "libc", "filesystem")]
        return ", ".join(filter(None, [machine["cpu"], f"{machine['cores']} cores", memory, *rest]))

    hosts = {host.name: host.environment for host in run.hosts} or {"system": run.environment}
    tool = {"pagelab": run.environment.get("pagelab", ""), "started": run.environment.get("started", "")}
    return {name: described(machine) for name, machine in hosts.items()} | tool


def _workload(
    workload: WorkloadText, sides: list[str], everywhere: dict[str, str], by_side: list[dict[str, str]]
) -> str:
    shared = _without(_shared(workload.settings), everywhere)
    facts = {"settings": _listed(shared)} | {
        f"on {side}": _listed(_without(settings, everywhere | shared | of_side))
        for side, settings, of_side in zip(sides, workload.settings, by_side, strict=False)
    }
    heading = f"Workload {workload.label}"
    lines = [_facts(heading, facts) or paragraph(heading, "    ")]
    lines += [paragraph(note, "    ", "  ") for note in workload.notes]
    for purpose, sql in {
        "setup": workload.setup,
        "before each run": workload.before,
        "run": workload.run,
    }.items():
        if sql:
            shown = wrapped_sql(sql).split("\n")
            more = len(shown) - _MOST_LINES_OF_SQL
            lines += [f"-- {purpose}", *shown[:_MOST_LINES_OF_SQL]]
            lines += [f"-- {more:,} more lines are not shown; --format json has them."] * (more > 0)
    return "\n".join(lines)


def _facts(heading: str, facts: Mapping[str, str]) -> str:
    lines = [
        paragraph(f"{name}: {without_secrets(text)}", "    ", "  ") for name, text in facts.items() if text
    ]
    return "\n".join([paragraph(heading, "    "), *lines]) if lines else ""


def _listed(settings: Mapping[str, str]) -> str:
    words = (f"{name}={shlex.quote(value)}" for name, value in sorted(settings.items()))
    return " ".join(word for word in words if not word.startswith("log_line_prefix="))


def _shared(mappings: Sequence[Mapping[str, str]]) -> dict[str, str]:
    first = mappings[0] if mappings else {}
    return {key: value for key, value in first.items() if all(each.get(key) == value for each in mappings)}


def _without(mapping: Mapping[str, str], known: Mapping[str, str]) -> dict[str, str]:
    return {key: value for key, value in mapping.items() if known.get(key) != value}
