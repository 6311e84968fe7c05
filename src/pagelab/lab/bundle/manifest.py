"""The format of bundle.json, which says what the other files of a bundle are for.

It comes from a stranger. Every path that the study will use is a field here, and must name a file of the
bundle, so that what the reader is shown is all that will be run. A new field takes a new BUNDLE_VERSION.
"""

import json
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError

from pagelab.build import Spec, parse_spec
from pagelab.errors import Refused
from pagelab.lab.analysis.result_types import Original
from pagelab.lab.study.model import Study
from pagelab.text.toml_files import Model

BUNDLE_VERSION = 1
MANIFEST = "bundle.json"
UNPACKED = "bundle"  # The directory in a run that repeats a bundle.
# A study's other keys hold no path, and are stored as they are.
KEYS_WITH_PATHS = {"variants", "series", "bisect", "workloads", "base", "setup", "from_cluster", "directory"}
KEYS_OF_THE_DATA = {"database", "log_line_prefix"}

# These names go into a SPEC, where a comma would start another key.
PlainName = Annotated[str, Field(pattern=r"^[\w+-][\w./+-]*$")]


class BundledPatch(Model):
    file: PlainName
    subject: str = ""


class BundledSource(Model):
    """A commit that the reader has, with changes on top. Or else a tarball that the reader has."""

    commit: Annotated[str, Field(pattern=r"^([0-9a-f]{40}|[0-9a-f]{64})?$")] = ""
    changes: tuple[BundledPatch, ...] = ()
    tarball: str = ""
    tarball_sha256: Annotated[str, Field(pattern=r"^([0-9a-f]{64})?$")] = ""


class BundledVariant(Model):
    spec: str  # It has every key but those below.
    source: BundledSource | None = None
    patches: tuple[BundledPatch, ...] = ()
    extensions: tuple[PlainName, ...] = ()

    def with_paths(self, source: str) -> Spec:
        patches = tuple(patch.file for patch in self.patches)
        return replace(parse_spec(self.spec), source=source, patches=patches, extensions=self.extensions)


class BundledWorkload(Model):
    file: str
    choices: Annotated[str, Field(pattern=r"^(@\d+)?(:.*)?$")] = ""


class BundledRange(Model):
    kind: Literal["series", "bisect"]
    old: BundledSource
    new: BundledSource


class Manifest(Model):
    format_version: int
    pagelab: str
    variants: Annotated[tuple[BundledVariant, ...], Field(min_length=1)]  # A bisection has its --base here.
    series: tuple[BundledPatch, ...] = ()
    range: BundledRange | None = None
    workloads: Annotated[tuple[BundledWorkload, ...], Field(min_length=1)]
    setup: str = ""
    needs_data: bool = False  # The workloads ran on data that is left out.
    options: dict[str, Any] = {}
    notes: tuple[str, ...] = ()  # What was left out or replaced.
    original: Original
    files: dict[str, str]  # The SHA-256 of every other file.

    def sources(self) -> list[BundledSource]:
        ends = [self.range.old, self.range.new] if self.range else []
        return [*(variant.source for variant in self.variants if variant.source), *ends]

    def patches(self) -> list[BundledPatch]:
        changes = (change for source in self.sources() for change in source.changes)
        own = (patch for variant in self.variants for patch in variant.patches)
        return list(dict.fromkeys([*changes, *own, *self.series]))


def parse_manifest(content: bytes, subject: str) -> Manifest:
    try:
        version = json.loads(content)["format_version"]
    except (ValueError, TypeError, KeyError, RecursionError):
        raise damaged(subject, f"Its {MANIFEST} is not JSON with a format_version.") from None
    if type(version) is int and version > BUNDLE_VERSION:
        hint = f"Upgrade pagelab. This release reads up to version {BUNDLE_VERSION}."
        raise Refused(f"{subject} has format_version {version}", hint=hint)
    try:
        manifest = Manifest.model_validate_json(content)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise damaged(subject, f"In its {MANIFEST}, {place!r} is not valid: {first['msg']}.") from None
    if problem := next(_problems(manifest, manifest.files), None):
        raise damaged(subject, problem)
    return manifest


def damaged(subject: str, detail: str) -> Refused:
    hint = "Nothing was run. Save the attachment again, or ask its author for a new one."
    return Refused(f"{subject} cannot be used", detail=detail, hint=hint)


def _problems(manifest: Manifest, files: Collection[str]) -> Iterator[str]:
    # An error or a progress line may print any of these as it is.
    printed = json.dumps(manifest.model_dump(include={"variants", "series", "range", "workloads", "options"}))
    if re.search(r"(?<!\\)(\\\\)*\\u00(1b|[89].)", printed):
        yield "Its study has a character that would send a command to the terminal."
    named = [each.file for each in manifest.patches()] + [each.file for each in manifest.workloads]
    for name in filter(None, [*named, manifest.setup]):
        if name not in files:
            yield f"It names {name!r}, which is not one of its files."
    for variant in manifest.variants:
        spec = parse_spec(variant.spec)
        if spec.source or spec.patches or spec.extensions or "/" in spec.cc or not is_packaged(spec.bindir):
            yield f"The SPEC {variant.spec!r} names a path outside it."
        for directory in variant.extensions:
            if not any(name.startswith(f"{directory}/") for name in files):
                yield f"It names the extension {directory!r}, and has no file of it."
    for source in manifest.sources():
        if bool(source.commit) == bool(source.tarball_sha256):
            yield "A source must be either a commit or a tarball."
    for workload in manifest.workloads:
        if not workload.file.startswith("workloads/") or re.search(
            r"\.\./|[:,]\s*queries\s*=", workload.choices
        ):
            yield f"The workload {workload.file + workload.choices!r} names a path outside it."
        elif workload.choices and workload.file + workload.choices in files:
            yield f"The workload {workload.file + workload.choices!r} could mean two files."
    for key in manifest.options.keys() - (Study.model_fields.keys() - KEYS_WITH_PATHS - KEYS_OF_THE_DATA):
        yield f"It has the option {key!r}, which a bundle cannot set."


def is_packaged(bindir: str) -> bool:
    """Tell whether a bindir, if there is one, is where a distribution installs PostgreSQL on any machine."""
    return bool(re.fullmatch(r"(/usr/lib/postgresql/\d+(/bin)?|/usr/pgsql-\d+(/bin)?)?", bindir))
