"""Put the page together. Every value is escaped, and the page's own policy lets it load nothing."""

import base64
import functools
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources

import jinja2

from pagelab import __version__
from pagelab.lab.outcomes import Run
from pagelab.report import profiles, wording
from pagelab.report.html import details, flames, steps, sweeps, verdicts
from pagelab.report.table import Styled, Table, cell_text, printable
from pagelab.units import format_seconds

_TONES = {"red": "slower", "green": "faster", "yellow": "unsure", "bold": "strong"}


@dataclass(frozen=True)
class Preface:
    """What a command has to say before a run, or without one. All of it is plain text."""

    title: str
    headline: str = ""
    paragraphs: Sequence[str] = ()
    tables: Sequence[Table] = ()
    commands: Sequence[str] = ()


def to_html(run: Run | None, preface: Preface | None = None) -> str:
    """In ASCII, so that it survives any locale and any mail program."""
    script = _asset("script.js")
    page = (
        _environment()
        .get_template("page.html")
        .render(
            version=__version__,
            run=run,
            preface=preface,
            names=wording.short_names(run) if run else {},
            style=_asset("style.css"),
            script=script,
            script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        )
    )
    return page.encode("ascii", "xmlcharrefreplace").decode()


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath("templates", name).read_text(encoding="ascii")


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
    helpers = (details, flames, profiles, steps, sweeps, verdicts, wording)
    environment.globals |= {module.__name__.rpartition(".")[2]: module for module in helpers}
    environment.filters |= {"seconds": format_seconds, "text": cell_text, "tone": _tone}
    return environment


def _shown(value: object) -> object:
    if isinstance(value, float):  # A coordinate. Figures arrive as text.
        return f"{value:.5g}"
    return printable(value, keep="\n\t") if type(value) is str else value


def _tone(cell: str | Styled) -> str:
    return (
        " ".join(_TONES[word] for word in cell.style.split() if word in _TONES)
        if isinstance(cell, Styled)
        else ""
    )
