"""Read and apply patches: a diff, a mail or mbox, or a directory of them, saved on any system."""

import hashlib
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from pagelab.base.files import make_public_directory, write_atomically
from pagelab.base.home import cache_directory
from pagelab.base.in_use import hold
from pagelab.base.processes import last_lines, run_process
from pagelab.base.units import MB
from pagelab.build.compile.toolchain import build_environment, require_tools
from pagelab.build.sources.patch_mail import bodies_of, split_mails, subject_of
from pagelab.errors import Refused
from pagelab.text.user_files import read_user_bytes

_SUFFIXES = (".patch", ".diff", ".mbox", ".eml")
_COMPRESSION_SUFFIX = re.compile(r"(?i)\.(gz|bz2|xz|zst|lz4)$")
_FILE_HEADER = rb"(?m)^(?:--- .*\n\+\+\+|\*\*\* .*\n---) (\S+)|^rename from "
MAX_PATCH_BYTES = 64 * MB
_NO_BREAK_SPACE = "\N{NO-BREAK SPACE}".encode()
_ORIGINAL_HINT = "Save it from the mail's attachment or the list's raw mbox, not from the displayed text."


@dataclass(frozen=True)
class Patch:
    name: str
    text: bytes
    subject: str = ""  # The subject of its mail, if it came in one.

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.text).hexdigest()[:16]


def read_patches(location: str) -> list[Patch]:
    path = Path(location)
    if not path.exists():
        typo = re.search(r",([\w.-]+)=", location)
        detail = f'"{typo[1]}" is not a key, so it was read as part of the path.' if typo else ""
        raise Refused(f'there is no patch "{location}"', detail=detail, hint="Check the path.")
    files = (
        sorted(file for file in path.iterdir() if _plain_name(file.name).lower().endswith(_SUFFIXES))
        if path.is_dir()
        else [path]
    )
    patches = [patch for file in files for patch in _read_file(file)]
    if not patches:
        raise Refused(
            f'"{location}" holds no patch',
            hint=f"Give a diff, a mail, an mbox, or a directory of files that end in {', '.join(_SUFFIXES)}.",
        )
    return patches


def keep_patch(patch: Patch) -> Path:
    """Save a patch as a file of its own in the cache, so that a SPEC can name it."""
    hold(Path(cache_directory(), "sources", "patches"))
    directory = make_public_directory(Path(cache_directory(), "sources", "patches", patch.digest))
    path = directory / _plain_name(patch.name)
    write_atomically(path, patch.text.decode(errors="surrogateescape"))
    return path


def apply_patch(patch: Patch, tree: Path, source: str) -> None:
    """Apply a patch. A hunk may have moved, but its context must match, since fuzz can misplace it."""
    require_tools("patch", purpose="apply a patch")
    # These are checked first, since a failure leaves the tree half patched.
    fits_loosely, _ = _run_patch(patch.text.replace(_NO_BREAK_SPACE, b" "), tree, "--dry-run", "-l")
    matches_exactly = _all_context_matches(patch.text, tree)
    has_applied, output = _run_patch(patch.text, tree)
    if has_applied and ("with fuzz" not in output or matches_exactly):
        return
    if has_applied:
        raise Refused(
            f'patch "{patch.name}" fits {source} only if some of its context is ignored',
            detail=last_lines(output),
            hint="A hunk could land in the wrong place. Apply it by hand, check it, and diff again.",
        )
    detail, hint = last_lines(output), _ORIGINAL_HINT
    if fits_loosely:
        detail = "Only its white space differs, as when a mail client or a browser turns tabs into spaces."
    elif re.search("malformed patch|unexpectedly ends|garbage", output):
        detail += "\nThe diff is broken, as when a mail client wraps its lines or it is cut short."
    else:
        hint = "Rebase it, or name the source it was written for with pg= or source=REPO@REV."
    raise Refused(f'patch "{patch.name}" does not apply to {source}', detail=detail, hint=hint)


def _all_context_matches(text: bytes, tree: Path) -> bool:
    """Ask git, because patch also reports fuzz for a matching hunk that has less context on one side."""
    environment = build_environment() | {"GIT_CEILING_DIRECTORIES": str(tree.resolve().parent)}
    command = ["git", "apply", "--check", "--unidiff-zero", "--whitespace=nowarn", _strip_option(text)]
    return bool(shutil.which("git")) and (
        run_process(command, input=text, cwd=tree, capture_output=True, env=environment).returncode == 0
    )


def _strip_option(text: bytes) -> str:
    header = re.search(_FILE_HEADER, text)
    has_no_prefix = header and (header[1] or b"").startswith((b"src/", b"contrib/", b"doc/"))
    return "-p0" if has_no_prefix else "-p1"


def _run_patch(text: bytes, tree: Path, *options: str) -> tuple[bool, str]:
    tidy = ("--force", "--no-backup-if-mismatch", "--reject-file=-")
    done = run_process(
        ["patch", _strip_option(text), *tidy, *options],
        input=text,
        cwd=tree,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=build_environment(),
    )
    return done.returncode == 0, done.stdout.decode(errors="replace")


def _plain_name(name: str) -> str:
    return _COMPRESSION_SUFFIX.sub("", name)


def _read_file(file: Path) -> list[Patch]:
    diffs = [
        (text, subject_of(text) or subject_of(mail))
        for mail in split_mails(read_user_bytes(file, "patch", MAX_PATCH_BYTES), f'patch "{file}"')
        for text in bodies_of(mail)
        if re.search(_FILE_HEADER, text)  # Cover letters and replies contain no diff.
    ]
    if len(diffs) == 1:
        return [Patch(file.name, *diffs[0])]
    return [Patch(f"{file.name} ({number} of {len(diffs)})", *diff) for number, diff in enumerate(diffs, 1)]
