"""Say what a bundle holds: to its author before posting it, and to its reader before anything runs."""

import re
import shlex
from collections.abc import Iterator

from pagelab.base.units import format_seconds, format_size
from pagelab.build import short_hash
from pagelab.lab import Bundle, BundledPatch, BundledSource, Repetition
from pagelab.report.tables.table import printable

_CHANGED_FILE = re.compile(
    r"(?m)^(?:diff --git \S+|\+\+\+|rename to|\*\*\*(?= \S*/)) (?:b/)?(\"[^\n]*\"|\S+)"
)
_ADDED_FILE = re.compile(r"(?m)^--- /dev/null\n\+\+\+ (?:b/)?([^\t\n]+)")
_WARNING = (
    "Its patches, flags, settings and SQL can run any program, with your rights.\n"
    "Nothing confines them. Go on only if you would build this by hand."
)


def bundle_contents(bundle: Bundle) -> str:
    size = format_size(bundle.path.stat().st_size)
    lines = [f"Wrote {bundle.path} ({size}). Read it before you post it. It holds:"]
    for name, file in bundle.files.items():
        lines += [f"  {name}", *(f"    which adds {added}" for added in _ADDED_FILE.findall(file.text))]
    for commit in dict.fromkeys(source.commit for source in bundle.manifest.sources() if source.commit):
        lines.append(
            f"Its readers need commit {short_hash(commit)}. If they lack it, name another with --upstream."
        )
    lines += [f"Note: {note}" for note in bundle.manifest.notes]
    if bundle.manifest.needs_data:
        lines.append("Its readers must give data of their own, with --setup or --from-cluster.")
    return "\n".join(map(printable, lines))


def repetition_plan(repetition: Repetition) -> str:
    """Show everything that the bundle decides. Its author wrote all of it, so no line may pass for ours."""
    bundle = repetition.bundle
    lines = [f"{bundle.path} was made by pagelab {bundle.manifest.pagelab}. Repeating it will:", ""]
    lines += [*_builds(repetition), "", *_measuring(repetition)]
    for name in filter(bundle.files.__contains__, [repetition.options.get("setup", "")]):
        lines += ["", f"Load the data with {name}, which psql runs:", *_quoted(bundle, name)]
    for each in bundle.manifest.workloads:
        lines += ["", f"Run {each.file}{each.choices}:", *_quoted(bundle, each.file)]
    lines += ["", *(f"The author's note: {note}" for note in bundle.manifest.notes)]
    lines += [f"To read every file: tar -xf {shlex.quote(str(bundle.path))}", *_WARNING.split("\n")]
    return "\n".join(_visible(line) for line in lines)


def _builds(repetition: Repetition) -> Iterator[str]:
    bundle, manifest = repetition.bundle, repetition.bundle.manifest
    for variant in manifest.variants:
        yield f"Build {variant.spec}"
        if variant.source:
            yield from _source(repetition, "from", variant.source)
        for patch in variant.patches:
            yield from _patch(bundle, patch)
        for directory in variant.extensions:
            yield f"  with the extension in {directory}, whose Makefile is run"
            names = [name for name in bundle.files if name.startswith(f"{directory}/")]
            yield from (f"      {name.removeprefix(f'{directory}/')}" for name in names)
    if manifest.series:
        yield "Build the first again after each patch of a series"
        for patch in manifest.series:
            yield from _patch(bundle, patch)
    if ends := manifest.range:
        yield "Build the first at each commit" if ends.kind == "series" else "Bisect, building it at commits"
        yield from _source(repetition, "from", ends.old)
        yield from _source(repetition, "up to", ends.new)


def _source(repetition: Repetition, word: str, source: BundledSource) -> Iterator[str]:
    place = repetition.places[source]
    yield f"  {word} commit {source.commit} of {place}" if source.commit else f"  {word} {place}"
    for change in source.changes:
        yield from _patch(repetition.bundle, change)


def _patch(bundle: Bundle, patch: BundledPatch) -> Iterator[str]:
    text = bundle.files[patch.file].text
    added, removed = (len(re.findall(rf"(?m)^\{sign}(?!\{sign}\{sign} )", text)) for sign in "+-")
    subject = f": {patch.subject}" if patch.subject else ""
    yield f"  with {patch.file} (+{added} -{removed}){subject}"
    yield from (f"      {name}" for name in dict.fromkeys(_CHANGED_FILE.findall(text)) if name != "/dev/null")


def _measuring(repetition: Repetition) -> Iterator[str]:
    study = repetition.study
    if study.rounds:
        yield f"Measure {study.rounds} rounds"
    else:
        yield (
            f"Measure for about {format_seconds(study.budget)}"
            if study.budget
            else "Measure for the usual time"
        )
    for key, value in repetition.options.items():
        if value and key not in ("workloads", "rounds", "budget"):
            yield f"  {key} = {value}"


def _quoted(bundle: Bundle, name: str) -> list[str]:
    return [f"  | {line}".rstrip() for line in bundle.files[name].text.expandtabs(4).strip("\n").split("\n")]


def _visible(line: str) -> str:
    """Also spell out the marks that reverse the direction of text, which could hide what a line says."""
    return re.sub(r"[\u2028-\u202e\u2066-\u2069]", lambda match: ascii(match[0])[1:-1], printable(line))
