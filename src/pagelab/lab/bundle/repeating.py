"""Repeat a bundle: find its commits on this machine, unpack it into a new run, and measure."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pagelab.base.files import file_sha256, remove_tree
from pagelab.build import SourceChange, find_commit, rebuild_commits
from pagelab.errors import Refused
from pagelab.lab.analysis.result_types import Run
from pagelab.lab.bundle.archive import Bundle, read_bundle
from pagelab.lab.bundle.manifest import MANIFEST, UNPACKED, BundledSource, Manifest
from pagelab.lab.runner import RUNS_DIRECTORY, compare
from pagelab.lab.runs.store import holds_run, new_run_name, open_run
from pagelab.lab.study.model import make_study
from pagelab.progress import Progress

_REPOSITORY = "source.git"


class Repetition:
    """A bundle that can be repeated here. Making one checks that, and neither writes nor runs anything."""

    def __init__(
        self,
        bundle: Bundle,
        *,
        sources: Sequence[str | Path] = (),
        setup: str | Path | None = None,
        from_cluster: str | Path | None = None,
        database: str | None = None,
        budget: str | float | None = None,
        rounds: int | None = None,
        profile: bool = False,
    ) -> None:
        self.bundle, manifest = bundle, bundle.manifest
        places = [Path(each).expanduser().absolute() for each in sources]
        if missing := [place for place in places if not place.exists()]:
            raise Refused(f'there is no source at "{missing[0]}"', hint="Give a git clone or a tarball.")
        self.places = {source: _find(source, places or [Path.cwd()]) for source in manifest.sources()}
        length = {} if budget is None and rounds is None else {"budget": budget, "rounds": rounds}
        self.options: dict[str, Any] = manifest.options | length | ({"profile": True} if profile else {})
        self.options |= _data_options(manifest, setup, from_cluster) | {"database": database}
        self.options["workloads"] = [each.file + each.choices for each in manifest.workloads]
        self.study = make_study(self.options | {"variants": ["8k", "8k"]}, f'bundle "{bundle.path}"')

    def run(
        self, *, out: str | Path | None = None, scheduler: str | None = None, progress: Progress | None = None
    ) -> Run:
        directory = Path(out or Path(RUNS_DIRECTORY, new_run_name())).absolute()
        if (
            directory.exists()
            and not holds_run(directory)
            and (directory.is_file() or any(directory.iterdir()))
        ):
            raise Refused(f'"{directory}" is neither a run nor empty', hint="Choose another --out.")
        is_new, unpacked = not directory.exists(), directory / UNPACKED
        try:
            with open_run(directory, writing=True) as store:
                if not store.has_begun():
                    remove_tree(unpacked)
                    self.bundle.unpack(unpacked)
                elif not self._is_unpacked_in(unpacked):
                    raise store.differs("bundle")
                variants, options = self._compared(unpacked)
            options |= {"out": directory, "scheduler": scheduler, "directory": unpacked}
            return compare(*variants, progress=progress, **self.options, **options)
        except Refused:
            if is_new and holds_run(directory):
                with open_run(directory) as store:
                    has_begun = store.has_begun()
                if not has_begun:
                    shutil.rmtree(directory)
            raise

    def _is_unpacked_in(self, directory: Path) -> bool:
        path = directory / MANIFEST
        return path.is_file() and path.read_bytes() == self.bundle.files[MANIFEST].content

    def _compared(self, unpacked: Path) -> tuple[list[str], dict[str, Any]]:
        """Return the SPECs, and the keys that a series or a bisection adds to the study."""
        manifest = self.bundle.manifest
        commits = {
            source: rebuild_commits(unpacked / _REPOSITORY, place, source.commit, self._changes(source))
            for source, place in self.places.items()
            if source.commit
        }

        def location(source: BundledSource | None) -> str:
            if source is None:
                return ""
            return f"{_REPOSITORY}@{commits[source]}" if source.commit else str(self.places[source])

        variants = [str(each.with_paths(location(each.source))) for each in manifest.variants]
        if not (ends := manifest.range):
            return variants, {"series": [patch.file for patch in manifest.series]}
        if ends.kind == "series":
            variants[0] = str(manifest.variants[0].with_paths(location(ends.old)))
            return variants, {"series": [f"{location(ends.old)}..{commits[ends.new]}"]}
        bisect = {"repository": _REPOSITORY, "good": commits[ends.old], "bad": commits[ends.new]}
        return [], {"bisect": bisect, "base": variants[0]}

    def _changes(self, source: BundledSource) -> list[SourceChange]:
        return [SourceChange(each.subject, self.bundle.files[each.file].content) for each in source.changes]


def run_bundle(
    path: str | Path,
    *,
    out: str | Path | None = None,
    scheduler: str | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Run:
    """Repeat a bundle without asking. That compiles its patches and runs its SQL."""
    return Repetition(read_bundle(path), **options).run(out=out, scheduler=scheduler, progress=progress)


def _find(source: BundledSource, places: list[Path]) -> Path:
    for place in places:
        if source.commit and place.is_dir():
            try:
                if find_commit(place, source.commit) == source.commit:
                    return place
            except Refused:
                continue
        elif place.is_file() and file_sha256(place) == source.tarball_sha256:
            return place
    looked = " or ".join(f'"{place}"' for place in places)
    if source.commit:
        raise Refused(
            f"the bundle builds on commit {source.commit}, which is not in {looked}",
            hint="Name your clone of PostgreSQL with --source REPO, after `git fetch` if it is behind.",
        )
    raise Refused(
        f"the bundle builds on the tarball {source.tarball!r}, which is not {looked}",
        detail=f"Its SHA-256 is {source.tarball_sha256}.",
        hint="Name your copy of it with --source FILE.",
    )


def _data_options(
    manifest: Manifest, setup: str | Path | None, from_cluster: str | Path | None
) -> dict[str, str]:
    given = {"setup": setup, "from_cluster": from_cluster}
    own = {key: os.path.abspath(os.path.expanduser(path)) for key, path in given.items() if path}
    if manifest.needs_data and not own:
        raise Refused(
            "the bundle's workloads need data that it does not hold",
            detail="They ran on the author's own dump or cluster.",
            hint="Give your own with --setup FILE or --from-cluster DIR.",
        )
    return ({"setup": manifest.setup} if manifest.setup else {}) | own
