"""Keep the sources, patches and workload files that a run measures, since the user goes on editing them.

An input that cannot be kept never stops a run. Its `problem` is recorded, and is the reason when a bundle is
refused.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from pagelab.base.files import file_sha256
from pagelab.build import (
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
from pagelab.errors import PagelabError, Refused
from pagelab.lab.bundle.kept_files import DIRECTORY, Contents, add_history, check_size
from pagelab.lab.bundle.kept_workloads import keep_setup, keep_workloads
from pagelab.lab.bundle.privacy import is_hidden, looks_like_source
from pagelab.lab.runs.facts import Inputs, KeptBuild, KeptExtension, KeptSource
from pagelab.lab.runs.store import RunStore
from pagelab.lab.study.model import Study
from pagelab.lab.study.variants import Variant
from pagelab.lab.study.workload import Workload

UNCOMMITTED = "Uncommitted changes"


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
            self.inputs.workloads = list(keep_workloads(self._contents, study, workloads))
        if study.setup:
            try:
                self.inputs.setup = keep_setup(self._contents, Path(study.setup))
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
        check_size(
            f'extension "{directory.name}" takes', ((directory / name).stat().st_size for name in names)
        )
        files = [
            self._contents.keep(name, path.read_bytes(), is_executable=bool(path.stat().st_mode & 0o100))
            for name in sorted(names)
            for path in [directory / name]
        ]
        left_out = sorted({*tracked, *untracked}.difference(names))
        return KeptExtension(name=directory.name, files=files, left_out=left_out)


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


@contextmanager
def _noting_problem(kept: Inputs | KeptBuild | KeptSource) -> Iterator[None]:
    try:
        yield
    except (PagelabError, OSError) as error:
        kept.problem = error.message if isinstance(error, PagelabError) else str(error)
