"""Keep the sources, patches and workload files that a run measures, since the user goes on editing them.

They go into the run's directory, each under its digest. An input that cannot be kept never stops a run. Its
`problem` is recorded, and is the reason when a bundle is refused.
"""

import hashlib
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from pagelab.base.files import file_sha256
from pagelab.base.units import MB, exact_size
from pagelab.build import (
    LocalHistory,
    SourceChange,
    Spec,
    directory_source,
    find_commit,
    git_path,
    is_git_tree,
    local_history,
    read_patches,
    source_names,
    split_revision,
    uncommitted_diff,
)
from pagelab.errors import Corrupt, PagelabError, Refused
from pagelab.lab.bundle.privacy import data_in, is_hidden, looks_like_source
from pagelab.lab.data.setup.file import open_setup_file
from pagelab.lab.runs.facts import Inputs, KeptBuild, KeptExtension, KeptFile, KeptSource, KeptWorkload
from pagelab.lab.runs.store import RunStore, open_run
from pagelab.lab.study.model import Study
from pagelab.lab.study.pgbench_options import weighted_script
from pagelab.lab.study.variants import Variant
from pagelab.lab.study.workload import Workload
from pagelab.lab.study.workload_files import BUILT_IN, DEFAULT_STEADY_WORKLOAD, DEFAULT_SUITE, SUITES
from pagelab.text.user_files import MAX_TEXT_BYTES, read_user_text

DIRECTORY = "inputs"
MOST_BYTES_OF_A_SOURCE = 32 * MB
UNCOMMITTED = "Uncommitted changes"


class Contents(dict[str, bytes]):
    """The contents of files, by their digests."""

    def keep(self, name: str, content: bytes, subject: str = "", *, is_executable: bool = False) -> KeptFile:
        digest = hashlib.sha256(content).hexdigest()
        self[digest] = content
        return KeptFile(name=name, digest=digest, subject=subject, is_executable=is_executable)

    def keep_changes(self, changes: list[SourceChange]) -> list[KeptFile]:
        _check_size("its changes take", (len(change.diff) for change in changes))
        return [self.keep(change.subject, change.diff, change.subject) for change in changes]


class _Marks(NamedTuple):
    """What changes when a SPEC's files do."""

    source: str
    patches: list[str]
    extensions: list[str]

    @classmethod
    def of(cls, spec: Spec) -> "_Marks":
        location, revision = split_revision(spec.source)
        path, source = Path(location), ""
        if path.is_absolute() and path.is_dir():
            source = find_commit(path, revision) if revision else directory_source(path).identity
        patches = [patch.digest for each in spec.patches for patch in read_patches(each)]
        return cls(source, patches, [directory_source(Path(each)).identity for each in spec.extensions])

    def are_in(self, variant: Variant) -> bool:
        """Tell whether the build's own record names this source and these patches."""
        build = variant.install.build
        recorded = " ".join([build.source, *build.patches] if build else [])
        return all(mark in recorded for mark in (self.source, *self.patches))


class InputKeeper:
    """Reads the inputs before the builds, which may take long enough for the user to change them."""

    def __init__(self, study: Study, specs: Iterable[Spec], workloads: list[Workload]) -> None:
        self._contents, self._may_squash = Contents(), not study.series
        self._builds = [self._build(spec) for spec in specs]
        self.inputs = Inputs()
        with _noting_problem(self.inputs):
            self.inputs.workloads = list(self._workloads(study, workloads))
        if study.setup:
            try:
                self.inputs.setup = self._setup(Path(study.setup))
            except PagelabError as error:
                self.inputs.why_no_setup = error.message

    def confirm(self, variants: list[Variant]) -> None:
        """Complete `inputs`, after checking that what was read is what was built."""
        self.inputs.builds = [self._as_built(*each) for each in zip(variants, self._builds, strict=True)]

    def save(self, store: RunStore) -> None:
        """Write the files that the run names. A resumed run has them from its first start."""
        named = store.facts.inputs.model_dump_json() if store.facts.inputs else ""
        for digest in set(re.findall(r"[0-9a-f]{64}", named)).intersection(self._contents):
            path = store.directory / DIRECTORY / digest
            if not (path.exists() and file_sha256(path) == digest):
                path.parent.mkdir(exist_ok=True)
                path.write_bytes(self._contents[digest])

    def _as_built(self, variant: Variant, before: tuple[_Marks | None, KeptBuild]) -> KeptBuild:
        (marks, kept), build = before, variant.install.build
        if marks and (marks.extensions or not marks.are_in(variant)):
            with _noting_problem(kept):
                now = _Marks.of(variant.spec)
                if now != marks and not (now.extensions == marks.extensions and marks.are_in(variant)):
                    later, again = self._build(variant.spec)
                    if later and later.extensions == marks.extensions and later.are_in(variant):
                        return again
                    kept.source = None
                    raise Refused("its files changed while it was built")
        if variant.spec.source and not (kept.source or kept.problem) and build:
            # It was fetched from an address, so the commit is known only now.
            with _noting_problem(kept):
                if not (commit := re.search(r"commit ([0-9a-f]{40,64})", build.source)):
                    raise Refused("its commit is not known")
                kept.source = KeptSource(commit=commit[1], upstream=commit[1])
        return kept

    def _build(self, spec: Spec) -> tuple[_Marks | None, KeptBuild]:
        marks, kept = None, KeptBuild()
        with _noting_problem(kept):
            marks = _Marks.of(spec)
            patches = (patch for location in spec.patches for patch in read_patches(location))
            kept.patches = [self._contents.keep(each.name, each.text, each.subject) for each in patches]
            if spec.source:
                self._source(spec.source, kept)
            kept.extensions = [self._extension(Path(directory)) for directory in spec.extensions]
        return marks, kept

    def _source(self, text: str, kept: KeptBuild) -> None:
        location, revision = split_revision(text)
        path = Path(location)
        if not path.is_absolute():
            return
        if path.is_file():
            kept.source = KeptSource(tarball=path.name, tarball_sha256=file_sha256(path))
            return
        if not (revision or is_git_tree(path)):
            raise Refused(f'its source "{path.name}" is not a git clone, so it has no base commit')
        commit = find_commit(path, revision or "HEAD")
        # A linked worktree may be removed, so this names the repository behind it.
        source = kept.source = KeptSource(repository=str(git_path(path, "objects").parent), commit=commit)
        if not revision:
            untracked = source_names(path)[1]
            source.left_out = [name for name in untracked if not looks_like_source(path, name)]
            if diff := uncommitted_diff(path, commit, sorted(set(untracked).difference(source.left_out))):
                [source.uncommitted] = self._contents.keep_changes([SourceChange(UNCOMMITTED, diff)])
        with _noting_problem(source):
            add_history(source, local_history(path, commit, may_squash=self._may_squash), self._contents)

    def _extension(self, directory: Path) -> KeptExtension:
        tracked, untracked = source_names(directory)
        names = [name for name in tracked if not (is_hidden(name) or (directory / name).is_symlink())]
        names += [name for name in untracked if looks_like_source(directory, name)]
        _check_size(
            f'extension "{directory.name}" takes', ((directory / name).stat().st_size for name in names)
        )
        files = [
            self._contents.keep(name, path.read_bytes(), is_executable=bool(path.stat().st_mode & 0o100))
            for name in sorted(names)
            for path in [directory / name]
        ]
        left_out = sorted({*tracked, *untracked}.difference(names))
        return KeptExtension(name=directory.name, files=files, left_out=left_out)

    def _workloads(self, study: Study, workloads: list[Workload]) -> Iterator[KeptWorkload]:
        for workload in workloads:
            statements = (*workload.dataset.setup, *workload.before, *workload.run, *workload.check)
            if workload.log:
                raise Refused(f'workload "{workload.name}" is a statement log, which is private')
            if any(each.data and each.data.sha256 for each in statements):
                raise Refused(f'workload "{workload.name}" has the data of a COPY')
        asked = study.workloads or [DEFAULT_STEADY_WORKLOAD if study.steady else DEFAULT_SUITE]
        for reference in dict.fromkeys(each for named in asked for each in SUITES.get(named, [named])):
            weighted = weighted_script(reference)
            name = reference if os.path.isfile(reference) else reference.partition(":")[0]
            name = weighted.name if weighted else name
            built_in = BUILT_IN / f"{name}.toml"
            path = built_in if "/" not in name and built_in.exists() else Path(name)
            if not path.is_file():
                raise Refused(f'workload "{name}" is not a regular file')
            if re.search(r"[:,]\s*queries\s*=", choices := reference.removeprefix(name)):
                raise Refused(f'workload "{name}" reads its queries from a directory')
            text = read_user_text(path, "workload file")
            yield KeptWorkload(file=self._contents.keep(path.name, text.encode()), choices=choices)

    def _setup(self, path: Path) -> KeptFile:
        """Keep a script that makes its own data. The error's message says what else it is."""
        if not path.is_file() or path.stat().st_size > MAX_TEXT_BYTES:
            raise Refused("is a dump" if path.is_dir() else "is too large for a script without data")
        try:
            text = read_user_text(path, "setup file")
        except Refused:
            raise Refused("is a dump, or other data that is not plain text") from None
        if kind := data_in(text):
            raise Refused(kind)
        with tempfile.TemporaryDirectory() as scratch:
            opened = open_setup_file(path, Path(scratch))
        if opened.is_dump or not opened.is_self_contained:
            raise Refused("is a dump" if opened.is_dump else "reads other files or servers")
        return self._contents.keep(path.name, text.encode())


def describe_source(kept: KeptBuild) -> dict[str, object]:
    """Return the keys that a git source adds to the description of its variant."""
    if not (kept.source and kept.source.commit):
        return {}
    source, text = kept.source, f"commit {kept.source.commit}"
    if source.local_commits:
        text += f" ({source.local_commits} commit{'s' * (source.local_commits > 1)} after {source.upstream})"
    return {
        "source": text + (" with uncommitted changes" if source.uncommitted else ""),
        "commit": source.commit,
        "upstream_commit": source.upstream,
        "has_uncommitted_changes": source.uncommitted is not None,
    }


def add_history(source: KeptSource, history: LocalHistory, contents: Contents) -> None:
    source.upstream, source.local_commits, source.problem = history.upstream, history.commits, ""
    source.commits = contents.keep_changes(history.changes)


def read_kept(run_directory: Path, file: KeptFile) -> bytes:
    path = run_directory / DIRECTORY / file.digest
    if not path.is_file() or file_sha256(path) != file.digest:
        raise Corrupt(
            f'the run in "{run_directory}" has lost its copy of "{file.name}"',
            hint=f"Copy the run's whole directory, with {DIRECTORY}/ in it.",
        )
    return path.read_bytes()


@contextmanager
def store_with_inputs(store: RunStore) -> Iterator[RunStore]:
    """Yield the run itself, or for a bisection its first step, which measured every workload."""
    if not store.facts.steps:
        yield store
        return
    with open_run(store.directory / "steps" / next(iter(store.facts.steps))) as step:
        yield step


@contextmanager
def _noting_problem(kept: Inputs | KeptBuild | KeptSource) -> Iterator[None]:
    try:
        yield
    except (PagelabError, OSError) as error:
        kept.problem = error.message if isinstance(error, PagelabError) else str(error)


def _check_size(subject: str, sizes: Iterable[int]) -> None:
    if sum(sizes) > MOST_BYTES_OF_A_SOURCE:
        raise Refused(f"{subject} more than {exact_size(MOST_BYTES_OF_A_SOURCE)}")
