"""Assemble the page. Its Content-Security-Policy forbids loading anything else."""

import base64
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from typing import NamedTuple, Self

from pagelab import __version__
from pagelab.lab import Run
from pagelab.report.runs import wording
from pagelab.report.runs.html.templating import render
from pagelab.report.tables.table import Table


class Bar(NamedTuple):
    label: str
    value: float
    text: str
    tone: str = "same"


class BarChart(NamedTuple):
    title: str
    bars: Sequence[Bar]
    full_value: float  # A bar with this value has the whole width.

    @classmethod
    def of(cls, title: str, bars: Sequence[Bar]) -> Self:
        return cls(title, bars, max(bar.value for bar in bars) or 1)


@dataclass(frozen=True)
class Preface:
    """Plain text that a command shows above a run, or in place of one."""

    title: str
    headline: str = ""
    paragraphs: Sequence[str] = ()
    tables: Sequence[Table] = ()
    commands: Sequence[str] = ()
    charts: Sequence[BarChart] = ()


def to_html(run: Run | None, preface: Preface | None = None) -> str:
    script = _asset("script.js")
    return render(
        "page.html",
        version=__version__,
        run=run,
        preface=preface,
        names=wording.short_names(run) if run else {},
        style=_asset("style.css"),
        script=script,
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath("templates", name).read_text(encoding="ascii")
