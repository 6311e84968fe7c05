"""Patches as they arrive: a diff, a mail or mbox, or a directory of them, saved on any system."""

import codecs
import gzip
import hashlib
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from pagelab.errors import Refused
from pagelab.files import make_public_directory, write_atomically
from pagelab.home import cache_directory
from pagelab.postgres.processes import last_lines
from pagelab.postgres.toolchain import build_environment, require_tools
from pagelab.progress import Notice, Progress

_SUFFIXES = (".patch", ".diff", ".mbox", ".eml", ".patch.gz", ".diff.gz")
_FILE_HEADER = rb"(?m)^(?:--- .*\n\+\+\+|\*\*\* .*\n---) (\S+)|^rename from "
_MAIL_START = rb"(?m)^(?=From \S+ +\w{3} \w{3} +\d)"


@dataclass(frozen=True)
class Patch:
    name: str
    text: bytes
    subject: str = ""  # Of its mail, if it came in one.

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.text).hexdigest()[:16]


def read_patches(location: str) -> list[Patch]:
    path = Path(location)
    if not path.exists():
        misspelt_key = re.search(r",([\w.-]+)=", location)
        detail = (
            f'"{misspelt_key[1]}" is not a key, so it was read as part of the path.' if misspelt_key else ""
        )
        raise Refused(f'there is no patch "{location}"', detail=detail, hint="Check the path.")
    files = (
        sorted(file for file in path.iterdir() if file.name.endswith(_SUFFIXES)) if path.is_dir() else [path]
    )
    patches = [patch for file in files for patch in _read_file(file)]
    if not patches:
        raise Refused(
            f'"{location}" holds no patch',
            hint=f"Give a diff, a mail, an mbox, or a directory of files that end in {', '.join(_SUFFIXES)}.",
        )
    return patches


def keep_patch(patch: Patch) -> Path:
    """As a file of its own in the cache, which a SPEC can name."""
    directory = make_public_directory(Path(cache_directory(), "sources", "patches", patch.digest))
    path = directory / patch.name.removesuffix(".gz")
    write_atomically(path, patch.text.decode(errors="surrogateescape"))
    return path


def apply_patch(patch: Patch, tree: Path, source: str, progress: Progress) -> None:
    require_tools("patch", purpose="apply a patch")
    header = re.search(_FILE_HEADER, patch.text)
    has_no_prefix = header and (header[1] or b"").startswith((b"src/", b"contrib/", b"doc/"))
    done = subprocess.run(
        ["patch", "-p0" if has_no_prefix else "-p1", "--force", "--no-backup-if-mismatch", "--reject-file=-"],
        input=patch.text,
        cwd=tree,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=build_environment(),
    )
    output = done.stdout.decode(errors="replace")
    if done.returncode != 0:
        raise Refused(
            f'patch "{patch.name}" does not apply to {source}',
            detail=last_lines(output),
            hint="Rebase it, or name the source it was written for with pg= or source=REPO@REV.",
        )
    if "with fuzz" in output:
        progress(Notice(f'Patch "{patch.name}" applied, but some of its context did not match. Check it.'))


def _read_file(file: Path) -> list[Patch]:
    raw = file.read_bytes()
    if file.suffix == ".gz":
        try:
            raw = gzip.decompress(raw)
        except (OSError, EOFError) as error:
            raise Refused(f'cannot unpack "{file}"', detail=f"{error}.", hint="Download it again.") from None
    diffs = [
        (text, _subject(text) or _subject(mail))
        for mail in re.split(_MAIL_START, _as_unix_text(raw))
        for text in _bodies(mail)
        if re.search(_FILE_HEADER, text)  # Cover letters and replies have none.
    ]
    if len(diffs) == 1:
        return [Patch(file.name, *diffs[0])]
    return [Patch(f"{file.name} ({number} of {len(diffs)})", *diff) for number, diff in enumerate(diffs, 1)]


def _subject(mail: bytes) -> str:
    import email.policy

    headers = email.message_from_string(
        mail.partition(b"\n\n")[0].decode(errors="replace"), policy=email.policy.default
    )
    return re.sub(r"^(\[[^]]*\]\s*)+", "", str(headers.get("Subject", "")))


def _bodies(text: bytes) -> list[bytes]:
    """A mail's body and attachments, decoded; anything else as it is."""
    headers = text.partition(b"\n\n")[0]
    if not re.search(rb"(?mi)^(MIME-Version|Content-Transfer-Encoding):", headers):
        return [text]
    import email

    parts = (part for part in email.message_from_bytes(text).walk() if part.get_content_subtype() != "html")
    payloads = (part.get_payload(decode=True) for part in parts)
    return [_as_unix_text(payload) for payload in payloads if isinstance(payload, bytes)]


def _as_unix_text(raw: bytes) -> bytes:
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raw = raw.decode("utf-16", errors="replace").encode()
    text = raw.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")
    return text if text.endswith(b"\n") else text + b"\n"
