"""Find what a build was made from. Its manifest has only names and digests, so the sources are read again."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pagelab.base.files import file_sha256
from pagelab.build.sources.patches import Patch, read_patches
from pagelab.build.sources.releases import release_tarball
from pagelab.build.sources.trees import directory_source, release_source, user_source
from pagelab.build.spec import Spec, parse_spec
from pagelab.errors import PagelabError, Refused
from pagelab.registry.builds import KEPT_EXTENSIONS, Build

_LICENCE, _OTHER_LICENCES = "COPYRIGHT", ("src/backend/regex/COPYRIGHT",)
_LICENCE_NAME = re.compile(r"(?i)(?:un)?licen[cs]e|copying|copyright|notice")


class KeptExtension(NamedTuple):
    name: str
    content: str  # A digest of its source.
    record: dict[str, object]  # How it was built, as the build recorded it.
    licences: dict[str, bytes]


class Origin(NamedTuple):
    source_sha256: str | None  # Of a release's tarball. The build's `source` identifies any other source.
    abi_tag: str | None  # pagelab's own change to the source, at every block size but 8 kB.
    licences: dict[str, bytes]
    patches: list[Patch]
    extensions: list[KeptExtension]


def origin_of(build: Build, asked: Spec | None = None) -> Origin:
    """`asked` is the SPEC that led to the build. Its paths may have replaced those that the build records."""
    specs = [*([asked] if asked else []), parse_spec(build.spec)]
    patches = _patches(build, specs)
    release = None if specs[0].source else build.source.removeprefix("release ")
    source = release_source(release) if release else user_source(specs[0].source)
    licences = {}
    for name in (_LICENCE, *_OTHER_LICENCES):
        with suppress(FileNotFoundError, Refused):
            licences[name] = source.read(name)
    if _LICENCE not in licences:
        raise Refused(
            f"cannot read PostgreSQL's licence in {source.description}",
            hint=f"Restore its file {_LICENCE}, which must go with every copy.",
        )
    checksum = file_sha256(release_tarball(release)) if release else None
    kept = [_kept_extension(Path(build.directory, KEPT_EXTENSIONS, name)) for name in build.extensions]
    return Origin(checksum, _abi_tag(build), licences, patches, kept)


def _patches(build: Build, specs: list[Spec]) -> list[Patch]:
    found: dict[str, Patch] = {}
    for location in (location for spec in specs for location in spec.patches):
        with suppress(PagelabError):
            found = {patch.digest: patch for patch in read_patches(location)} | found
    digests = {described: described.rpartition("(")[2].rstrip(")") for described in build.patches}
    if lost := [described for described, digest in digests.items() if digest not in found]:
        raise Refused(
            f"the patches of build {build.name} have changed or are gone",
            detail=f"Not found: {', '.join(lost)}.",
            hint="Give a SPEC whose patch= says where they are now.",
        )
    return [found[digests[described]] for described in build.patches]


def _abi_tag(build: Build) -> str | None:
    header = next(Path(build.directory).glob("include/**/server/pg_config_manual.h"))
    tag = re.search(r'(?m)^#define\s+FMGR_ABI_EXTRA\s+"(.*)"', header.read_text(errors="replace"))
    return tag[1] if tag else None


def _kept_extension(directory: Path) -> KeptExtension:
    record_file = directory / "pagelab-extension.json"
    record = json.loads(record_file.read_bytes()) if record_file.exists() else {}
    record.pop("format_version", None)
    named = [path for path in sorted(directory.iterdir()) if _LICENCE_NAME.match(path.name)]
    files = [file for path in named for file in (path, *sorted(path.rglob("*"))) if file.is_file()]
    licences = {str(file.relative_to(directory)): file.read_bytes() for file in files}
    return KeptExtension(directory.name, directory_source(directory).identity, record, licences)
