"""Fill a template. Every value is escaped."""

import functools

import jinja2

from pagelab.base.units import format_seconds
from pagelab.report.runs import (
    beside_original,
    copy_rates,
    counted_functions,
    counters,
    pgbench_load,
    profiles,
    replays,
    standbys,
    wording,
)
from pagelab.report.runs.html import details, flames, steps, sweeps, timelines, verdicts
from pagelab.report.tables.table import Styled, cell_text, printable

_TONES = {"red": "slower", "green": "faster", "yellow": "unsure", "bold": "strong"}


def render(template: str, **values: object) -> str:
    """Render a template as ASCII, so that it survives any locale and any mail program."""
    return _environment().get_template(template).render(values).encode("ascii", "xmlcharrefreplace").decode()


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        finalize=_shown,
    )
    helpers = [copy_rates, counted_functions, counters, details, flames, pgbench_load, profiles]
    helpers += [beside_original, replays, standbys, steps, sweeps, timelines, verdicts, wording]
    environment.globals |= {module.__name__.rpartition(".")[2]: module for module in helpers}
    environment.filters |= {"seconds": format_seconds, "text": cell_text, "tone": _tone}
    return environment


def _shown(value: object) -> object:
    if isinstance(value, float):  # Only coordinates are floats; figures are already formatted.
        return f"{value:.5g}"
    return printable(value, keep="\n\t") if type(value) is str else value


def _tone(cell: str | Styled) -> str:
    return (
        " ".join(_TONES[word] for word in cell.style.split() if word in _TONES)
        if isinstance(cell, Styled)
        else ""
    )
