"""A source tree, identified by its content before it is copied. The user's own files are only read."""

import functools
import hashlib
import os
import re
import shutil
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from pagelab.base.files import digest_of, file_sha256
from pagelab.base.home import cache_directory
from pagelab.base.processes import last_lines, run_process
from pagelab.base.scratch import locked, scratch_directory
from pagelab.build.compile.toolchain import require_tools
from pagelab.build.sources.releases import release_tarball
from pagelab.build.sources.working_tree import source_files
from pagelab.build.spec import split_revision
from pagelab.errors import PagelabError, Refused
from pagelab.progress import Step, report_progress

_SOURCE_HINT = "Set source= to a tarball, a directory or REPO@REV of PostgreSQL."
_CLOCK_TICK_SECONDS = 2  # The coarsest of any filesystem.


@dataclass(frozen=True)
class Source:
    identity: str
    description: str
    copy_to: Callable[[Path], object]
    read: Callable[[str], bytes]  # It reads one file without copying the tree.
    # Only a directory has these: its path, and the digest of each file in it that is source.
    directory: Path | None = None
    digests: Mapping[str, str] = field(default_factory=dict, compare=False)


def release_source(version: str) -> Source:
    name = f"release {version}"
    return _tarball_source(name, name, lambda: release_tarball(version))


def user_source(text: str) -> Source:
    location, revision = split_revision(text)
    if revision:
        return _git_source(location, revision)
    path = Path(location)
    if path.is_dir():
        return directory_source(path)
    if not path.is_file():
        raise Refused(f'there is no source at "{text}"', hint=_SOURCE_HINT)
    checksum = file_sha256(path)
    return _tarball_source(checksum, f"{path.name}, SHA-256 {checksum}", lambda: path)


def directory_source(directory: Path) -> Source:
    """Return a working tree as it stands, uncommitted changes included."""
    digests = file_digests(directory, _source_files(directory))
    listing = b"".join(os.fsencode(name) + b"\0" + digest.encode() for name, digest in digests.items())
    identity = hashlib.sha256(listing).hexdigest()[:16]
    return Source(
        identity,
        f"{directory}, content {identity}",
        lambda tree: copy_files(directory, tree, digests),
        lambda name: (directory / name).read_bytes(),
        directory,
        digests,
    )


def file_digests(directory: Path, names: Iterable[str]) -> dict[str, str]:
    return {name: _digest(f"{directory}/{name}") for name in names}


def _digest(path: str) -> str:
    """Hash a file only once, since one command asks for the same source several times."""
    status = os.stat(path)
    if time.time() - status.st_ctime < _CLOCK_TICK_SECONDS:  # Another write could leave the same time.
        return file_sha256(Path(path))
    return _digest_of_version(path, (status.st_ino, status.st_size, status.st_ctime_ns))


@functools.lru_cache(maxsize=2**15)
def _digest_of_version(path: str, _version: object) -> str:
    return file_sha256(Path(path))


def copy_files(directory: Path, tree: Path, digests: Mapping[str, str]) -> None:
    """Copy files, which must still have these digests."""
    tree.mkdir(parents=True, exist_ok=True)
    for name, digest in digests.items():
        (tree / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(directory / name, tree / name)
        if file_sha256(tree / name) != digest:
            raise PagelabError(f'"{directory}" changed while it was read', hint="Run the command again.")


def source_version(source: Source) -> str:
    with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
        source.read("src/include/pg_config_manual.h")
        if match := re.search(rb"(?m)^PACKAGE_VERSION='(\d+[\w.]*)'", source.read("configure")):
            return match[1].decode()
    raise Refused(f"{source.description} is not PostgreSQL's source", hint=_SOURCE_HINT)


def _source_files(directory: Path) -> list[str]:
    def listed(*options: str) -> list[str]:
        return git_output(directory, "ls-files", "-z", *options).split("\0")[:-1]

    if (directory / ".git").exists() and shutil.which("git"):
        untracked = listed("--others", "--exclude-standard")
        # Until the Makefile or configure is added, git's index says nothing about what is source.
        is_added = not {"configure", "Makefile"}.intersection(untracked) or "configure" in listed("configure")
        return source_files(directory, listed("--cached"), untracked, trusts_index=is_added)
    return source_files(directory, [], ["."], trusts_index=False)


def _tarball_source(identity: str, description: str, fetch: Callable[[], Path]) -> Source:
    unpacked = functools.cache(lambda: _unpacked(fetch()))
    return Source(
        identity,
        description,
        lambda tree: shutil.copytree(unpacked(), tree, symlinks=True),
        lambda name: (unpacked() / name).read_bytes(),
    )


def _unpacked(tarball: Path) -> Path:
    sources = Path(cache_directory()) / "sources"
    unpacked = sources / file_sha256(tarball)[:16]
    report_progress(Step("Unpacking the source"))
    with locked(unpacked.with_suffix(".lock")):
        if not unpacked.exists():
            with tarball.open("rb") as file:
                tools = ["tar", "bzip2"] if file.read(3) == b"BZh" else ["tar"]
                require_tools(*tools, purpose="unpack the source")
            with scratch_directory(sources) as scratch:
                _extract(tarball, scratch / "all")
                inside = list((scratch / "all").iterdir())
                (inside[0] if len(inside) == 1 and inside[0].is_dir() else scratch / "all").rename(unpacked)
    return unpacked


def _extract(tarball: Path, directory: Path) -> None:
    directory.mkdir()
    _output(["tar", "--no-same-owner", "-xf", tarball], directory, f'cannot unpack "{tarball}"')


def _git_source(location: str, revision: str) -> Source:
    require_tools("git", "tar", purpose="read a git revision")
    repository = Path(location)
    if repository.is_dir():
        commit = resolve_commit(repository, revision)
    elif repository.is_absolute():
        raise Refused(f'there is no repository at "{location}"', hint=_SOURCE_HINT)
    else:
        repository = Path(cache_directory()) / "sources" / f"{digest_of(location)}.git"
        report_progress(Step(f"Fetching {revision}"))
        with locked(repository.with_suffix(".lock")):
            repository.mkdir(exist_ok=True)
            git_output(repository, "init", "--bare", "--quiet")
            git_output(repository, "fetch", "--quiet", "--depth=1", "--", location, revision)
            commit = resolve_commit(repository, "FETCH_HEAD")

    def copy_to(tree: Path) -> None:
        archive = tree.with_name("source.tar")
        git_output(repository, "archive", f"--output={archive}", commit)
        _extract(archive, tree)
        archive.unlink()

    def read(name: str) -> bytes:
        if not git_output(repository, "ls-tree", "--full-tree", commit, "--", name):
            raise FileNotFoundError(name)
        return os.fsencode(git_output(repository, "cat-file", "blob", f"{commit}:{name}"))

    identity = git_output(repository, "rev-parse", f"{commit}^{{tree}}").strip()
    return Source(identity, f"commit {commit}", copy_to, read)


def resolve_commit(repository: Path, name: str) -> str:
    return git_output(repository, "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}").strip()


def git_output(repository: Path, *arguments: str) -> str:
    return _output(["git", *arguments], repository, f'`git {" ".join(arguments)}` failed in "{repository}"')


def _output(command: list[str | Path], directory: Path, failure: str) -> str:
    done = run_process(command, cwd=directory, capture_output=True)
    if done.returncode != 0:
        raise Refused(failure, detail=last_lines(done.stderr.decode(errors="replace"), 4), hint=_SOURCE_HINT)
    return os.fsdecode(done.stdout)
