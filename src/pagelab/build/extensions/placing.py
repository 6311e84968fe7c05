"""Copy a compiled extension into its build, in a way that running servers survive."""

import os
import shutil
import tarfile
from collections.abc import Collection
from pathlib import Path

from pagelab.base.files import make_public_directory, remove_tree
from pagelab.build.extensions.kept import REPLACED, Kept, Record, kept_in
from pagelab.build.extensions.staging import Staged
from pagelab.progress import Notice, report_progress
from pagelab.registry.builds import KEPT_EXTENSIONS


def overlay(files: Path, target: Path) -> None:
    """Copy files over `target` by renaming, so that a running server keeps the library it has mapped."""
    # The control files come last, so that a server never offers an extension whose files are missing.
    for path in sorted(files.rglob("*"), key=lambda path: path.suffix == ".control"):
        if path.is_symlink() or not path.is_dir():
            destination = target / path.relative_to(files)
            partial = make_public_directory(destination.parent) / f".{destination.name}.{os.getpid()}"
            shutil.copy2(path, partial, follow_symlinks=False)
            partial.replace(destination)


def place(staged: Staged) -> None:
    """Keep the source first, so that an install that is killed can be listed, removed or repeated."""
    build, extension, files, record = staged
    others = kept_in(build)
    name = extension.name
    # A name such as "src" must not replace the source of another extension.
    namesakes = [kept for kept in others if kept.name == name and kept.record.libraries and record.libraries]
    if namesakes and not namesakes[0].overlaps(record):
        name = f"{name}-{Path(record.libraries[0]).stem}"
    earlier = [kept for kept in others if kept.name == name or _is_superseded(kept, record)]
    # The files of an earlier version stay, since databases that are not updated yet may need them.
    owned = {*record.files, *(file for kept in earlier for file in kept.record.files)}
    source = files.parent / f"{files.name}-kept"
    extension.source.copy_to(source)
    record._replace(files=sorted(owned)).write(source)
    _save_replaced(staged, others, earlier, source / REPLACED)
    for other in others:
        if other not in earlier:
            _announce(staged, f"{other.name}'s", set(other.record.files) & set(record.files))
    incoming = Path(build.directory, ".incoming-extension")
    remove_tree(incoming)
    overlay(source, incoming)
    destination = make_public_directory(Path(build.directory, KEPT_EXTENSIONS)) / name
    remove_tree(destination)
    incoming.rename(destination)
    overlay(files, Path(build.directory))
    for kept in earlier:
        if kept.name != name:
            remove_tree(kept.directory)


def _is_superseded(kept: Kept, record: Record) -> bool:
    """Tell whether a new extension has all the control files, or else all the libraries, of a kept one."""
    controls = [name for name in kept.record.libraries if name.endswith(".control")]
    return kept.overlaps(record) and set(controls or kept.record.libraries) <= set(record.libraries)


def _save_replaced(staged: Staged, others: list[Kept], earlier: list[Kept], archive: Path) -> None:
    """Save the files that are about to be overwritten and belong to no extension, such as contrib's."""
    root = Path(staged.build.directory)
    owned = {file for kept in others for file in kept.record.files}
    replaced = [file for file in staged.record.files if file not in owned and os.path.lexists(root / file)]
    if any(not kept.record.files for kept in earlier):  # They are probably that version's, which has no list.
        replaced = []
    _announce(staged, "PostgreSQL's own", replaced)
    saved = [kept.directory / REPLACED for kept in earlier if (kept.directory / REPLACED).exists()]
    if replaced or saved:
        with tarfile.open(archive, "w") as new:
            for file in replaced:
                new.add(root / file, file)
            for path in saved:
                with tarfile.open(path) as old:
                    for member in old:
                        new.addfile(member, old.extractfile(member) if member.isfile() else None)


def _announce(staged: Staged, whose: str, replaced: Collection[str]) -> None:
    if replaced:
        first, *rest = sorted(replaced)
        more = f" and {len(rest)} more" if rest else ""
        where = f"In build {staged.build.name}, {staged.extension.name}"
        report_progress(Notice(f"{where} replaces {whose} {first}{more}."))
