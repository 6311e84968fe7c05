"""Remove an extension from builds, unless a cluster still needs it."""

import tarfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from pagelab.base.files import remove_tree
from pagelab.base.in_use import hold, holding, is_held
from pagelab.build.compile.make import work_directory
from pagelab.build.dependents import usage_of
from pagelab.build.extensions.kept import (
    REPLACED,
    InstalledExtension,
    Kept,
    changing_extensions,
    describe_kept,
    kept_in,
)
from pagelab.build.extensions.placing import overlay
from pagelab.build.extensions.staging import stage
from pagelab.build.extensions.uses import uses_of
from pagelab.errors import PagelabError, Refused, did_you_mean
from pagelab.pgdata.control import control_path
from pagelab.progress import Notice, Progress, Step, report_progress, reporting_to
from pagelab.registry.builds import Build, list_builds
from pagelab.registry.clusters import known_clusters, read_needs


@holding()
def remove_extension(
    name: str, builds: Iterable[Build] = (), *, force: bool = False, progress: Progress | None = None
) -> list[InstalledExtension]:
    """Remove from `builds`, or from all. With `force`, do so even if a cluster uses the extension."""
    with reporting_to(progress), changing_extensions():
        found = _find(name, list(builds))
        for build in (kept.build for kept in found):
            if not force and is_held(Path(build.directory)):
                raise Refused(
                    f"build {build.name} is in use",
                    detail="Another pagelab is working with it.",
                    hint="Wait for that to end. Nothing was removed.",
                )
        for kept in found:
            hold(Path(kept.build.directory))
        found = list(map(_with_files, found))
        if users := list(_users(found)):
            if not force:
                raise Refused(
                    f'extension "{name}" may still be needed',
                    detail="\n".join(users),
                    hint="Run DROP EXTENSION there and take it out of the settings, or pass --force. "
                    "Nothing was removed.",
                )
            for user in users:
                report_progress(Notice(user))
        removed = list(map(describe_kept, found))
        for kept in found:
            _delete(kept)
    return removed


def _find(name: str, builds: list[Build]) -> list[Kept]:
    """Look in all minor releases of each build, since a later one would inherit it from any of them."""
    families = {(build.format, build.lineage) for build in builds}
    searched = [build for build in list_builds() if not builds or (build.format, build.lineage) in families]
    everything = [kept for build in searched for kept in kept_in(build)]
    named = [kept for kept in everything if kept.is_called(name)]
    if not named:
        raise Refused(
            f'extension "{name}" is not installed' + (f" in {builds[0].name}" if len(builds) == 1 else ""),
            hint=f"{did_you_mean(name, [kept.name for kept in everything])}See `pagelab extension list`.",
        )
    # Other versions of it may be kept under other names, and share its files.
    found = [
        kept
        for kept in everything
        if kept in named
        or any(one.build.format == kept.build.format and one.overlaps(kept.record) for one in named)
    ]
    fixed = {kept.build.name for kept in found if kept.record.is_in_spec}
    if fixed and (builds or all(kept.build.name in fixed for kept in found)):
        raise Refused(
            f'extension "{name}" is part of build {min(fixed)}, whose SPEC names it',
            hint="Remove the whole build with `pagelab builds remove`. Nothing was removed.",
        )
    for build_name in sorted(fixed):
        report_progress(Notice(f"Build {build_name} keeps the copy that its SPEC names."))
    return [kept for kept in found if kept.build.name not in fixed]


def _with_files(kept: Kept) -> Kept:
    """If its files were not recorded, build the extension again to see which they are."""
    if kept.record.files:
        return kept
    report_progress(
        Step(f"Building {kept.name} again, to learn which files of {kept.build.name} are its own")
    )
    with work_directory() as work:
        return kept._replace(record=stage(kept.build, kept.as_extension(), work / "extension").record)


def _users(found: Sequence[Kept]) -> Iterator[str]:
    """Yield a sentence for each cluster that uses one of these, or of which that cannot be known."""
    running = {server.directory for kept in found for server in usage_of(kept.build).running}
    if None in running:
        yield "Another user's server runs on one of the builds."
    for directory in sorted({*known_clusters(), *filter(None, running)}):
        report_progress(Step(f"Looking at {directory}"))
        try:
            try:
                Path(control_path(directory)).stat()
            except (FileNotFoundError, NotADirectoryError):  # The directory holds no cluster any more.
                continue
            needs = read_needs(directory)
            has = [
                kept
                for kept in found
                if needs.are_met_by(kept.build)
                or (directory in running and needs.format == kept.build.format)
            ]
            lost = {Path(file).name for kept in has for file in set(kept.record.files) - _restored(kept)}
            uses = uses_of(Path(directory), has[0].build) if lost else set()
            if users := sorted({use.user for use in uses if use.file in lost}):
                yield f'Cluster "{directory}" uses it, in {", ".join(users)}.'
        except PagelabError as error:
            reason = error.detail.splitlines()[0] if error.message == "psql failed" else error.message
            yield f'It is not known whether cluster "{directory}" uses it: {reason.rstrip(".")}.'
        except OSError as error:
            yield f'It is not known whether cluster "{directory}" uses it: {error.strerror}.'


def _restored(kept: Kept) -> set[str]:
    if not (kept.directory / REPLACED).exists():
        return set()
    with tarfile.open(kept.directory / REPLACED) as archive:
        return set(archive.getnames())


def _delete(kept: Kept) -> None:
    """The record goes last, so that a removal that is killed can be repeated."""
    root = Path(kept.build.directory)
    shared = {file for other in kept_in(kept.build) if other.name != kept.name for file in other.record.files}
    if restored := _restored(kept):
        with work_directory() as work, tarfile.open(kept.directory / REPLACED) as archive:
            archive.extractall(work / "files", filter="tar")
            overlay(work / "files", root)
    for file in sorted(
        set(kept.record.files) - shared - restored, key=lambda file: not file.endswith(".control")
    ):
        (root / file).unlink(missing_ok=True)
        with suppress(OSError):  # Only empty directories are deleted.
            for parent in Path(file).parents[:-1]:
                (root / parent).rmdir()
    remove_tree(kept.directory)
