"""A bundle's container: a gzipped tar of regular files, which `tar` can show to a reader without pagelab."""

import gzip
import hashlib
import io
import os
import re
import tarfile
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from pagelab.base.units import MB, exact_size
from pagelab.errors import Refused
from pagelab.lab.bundle.manifest import MANIFEST, Manifest, damaged, parse_manifest
from pagelab.text.user_files import read_chunks

MAX_BYTES = 64 * MB  # Unpacked.
MAX_FILES = 10_000

_TOP = "pagelab-bundle"  # Every name starts with this directory.
_FOLDERS = ("changes", "patches", "extensions", "workloads", "setup")
_TAR_MAGIC, _TAR_MAGIC_OFFSET = b"ustar", 257
# These start gzip, bzip2, xz, zstd, LZ4 and UTF-16.
_PACKED = (
    b"\x1f\x8b",
    b"BZh",
    b"\xfd7zXZ",
    b"\x28\xb5\x2f\xfd",
    b"\x04\x22\x4d\x18",
    b"\xff\xfe",
    b"\xfe\xff",
)
_ENCODED_MAIL = re.compile(rb"(?mi)^Content-Transfer-Encoding:\s*(?!\s|[78]bit|binary)")
_LONGEST_NAME_BYTES, _LONGEST_PATH_BYTES = 255, 1024


class File(NamedTuple):
    content: bytes
    is_executable: bool = False

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.content).hexdigest()

    @property
    def text(self) -> str:
        return self.content.decode(errors="replace")


@dataclass(frozen=True)
class Bundle:
    path: Path
    manifest: Manifest
    files: Mapping[str, File]  # The manifest is among them.

    def unpack(self, directory: Path) -> None:
        """Write the files into a new directory. Their names are safe, and none is a link."""
        directory.mkdir()
        for name, file in self.files.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            with (directory / name).open("xb") as output:
                output.write(file.content)
            (directory / name).chmod(0o755 if file.is_executable else 0o644)


def is_bundle(path: str | Path) -> bool:
    """Tell a bundle from a study file by its content, as a mail client may rename or decompress it."""
    if not os.path.isfile(path):
        return False
    if str(path).endswith((".tar", ".tar.gz", ".tgz")):  # One that is empty or damaged is still meant as one.
        return True
    with closing(read_chunks(Path(path), "file")) as chunks:  # type: ignore[type-var]
        return next(chunks, b"").startswith(_TAR_MAGIC, _TAR_MAGIC_OFFSET)


def write_archive(path: Path, manifest: Manifest, files: Mapping[str, File]) -> Bundle:
    """Write the bundle whole or not at all. It has no owners or times, so a run always gives one file."""
    listed = File(manifest.model_dump_json(indent=2).encode() + b"\n")
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w", format=tarfile.PAX_FORMAT) as archive:
        for name, file in {MANIFEST: listed, **files}.items():
            member = tarfile.TarInfo(f"{_TOP}/{name}")
            member.size, member.mode = len(file.content), 0o755 if file.is_executable else 0o644
            archive.addfile(member, io.BytesIO(file.content))
    try:
        bundle = _parsed(path, packed.getvalue())
    except Refused as error:
        raise Refused("this run does not fit a bundle", detail=error.detail, hint="Post its text.") from None
    unfinished = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        unfinished.write_bytes(gzip.compress(packed.getvalue(), mtime=0))
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
    return bundle


def read_bundle(path: str | Path) -> Bundle:
    """Read and check a bundle, without writing or running anything."""
    content = bytearray()
    for chunk in read_chunks(Path(path), "bundle"):
        content += chunk
        if len(content) > MAX_BYTES:
            break
    return _parsed(Path(path), bytes(content))


def _parsed(path: Path, content: bytes) -> Bundle:
    subject = f'bundle "{path}"'
    if len(content) > MAX_BYTES:
        raise damaged(subject, f"It takes more than {exact_size(MAX_BYTES)} unpacked.")
    try:
        files = _files_in(content, subject)
    except (tarfile.TarError, ValueError, OverflowError, RecursionError) as error:
        raise damaged(subject, f"It is not a whole tar archive: {error}.") from None
    if MANIFEST not in files:
        raise damaged(subject, f"It has no {_TOP}/{MANIFEST}.")
    manifest = parse_manifest(files[MANIFEST].content, subject)
    for name in sorted({*files, *manifest.files} - {MANIFEST}):
        if not name.startswith(tuple(f"{folder}/" for folder in _FOLDERS)) or name not in manifest.files:
            raise damaged(subject, f"The file {name!r} does not belong in it.")
        if name not in files or files[name].sha256 != manifest.files[name]:
            raise damaged(subject, f"The file {name!r} is missing or has been changed.")
        if any(str(parent) in files for parent in Path(name).parents):
            raise damaged(subject, f"The directory of {name!r} is also a file.")
        if not _is_read_as_shown(name, files[name].content):
            raise damaged(subject, f"The file {name!r} is compressed or encoded, so it cannot be shown.")
    return Bundle(path, manifest, files)


def _files_in(content: bytes, subject: str) -> dict[str, File]:
    files: dict[str, File] = {}
    with tarfile.open(fileobj=io.BytesIO(content), mode="r:") as archive:
        for count, member in enumerate(archive, 1):
            if count > MAX_FILES:
                raise damaged(subject, f"It has more than {MAX_FILES:,} files.")
            if member.size < 0:
                raise damaged(subject, f"{member.name!r} has a negative size.")
            if member.isdir():
                continue
            top, _, name = member.name.partition("/")
            if top != _TOP or not _is_safe(name):
                raise damaged(subject, f"The name {member.name!r} is not a plain path under {_TOP}/.")
            # A sparse file can claim any size.
            if not member.isreg() or member.issparse():
                raise damaged(subject, f"{name!r} is not a regular file.")
            if name in files:
                raise damaged(subject, f"It has {name!r} twice.")
            data = content[member.offset_data : member.offset_data + member.size]
            files[name] = File(data, bool(member.mode & 0o100))
    return files


def _is_read_as_shown(name: str, content: bytes) -> bool:
    """pagelab decodes a user's patches and SQL. A bundle's are plain, so that its reader sees what runs."""
    if name.startswith("extensions/"):
        return True
    is_mail = name.startswith("patches/") and _ENCODED_MAIL.search(content)
    return not (is_mail or content.startswith(_PACKED))


def _is_safe(name: str) -> bool:
    """Refuse hidden names, which include `..` and a .git whose configuration git would obey."""
    if re.search(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", name) or len(name.encode()) > _LONGEST_PATH_BYTES:
        return False
    return all(0 < len(part.encode()) <= _LONGEST_NAME_BYTES and part[0] != "." for part in name.split("/"))
