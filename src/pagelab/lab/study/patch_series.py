"""A patch series as variants: the base, then the base with one more patch each time."""

import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from pagelab.build import Spec, find_commit, keep_patch, read_patches, revisions, split_revision
from pagelab.errors import Refused

_RANGE = re.compile(r"((?:.*[^./])?)\.\.((?:[^./].*)?)")  # Not the .. of a path.


class PatchedVariant(NamedTuple):
    label: str
    title: str
    spec: Spec


def pinned_series(items: tuple[str, ...], base: Spec) -> tuple[str, ...]:
    """A range by its commits, so that a run means the same after its branches have moved."""
    found = _as_range(items, base)
    return (f"{found[0]}@{found[1]}..{found[2]}",) if found else items


def unroll(items: tuple[str, ...], base: Spec) -> tuple[Spec, list[PatchedVariant]]:
    """`items` are patch files and directories, or one revision range. Returns the base and the steps."""
    if base.bindir or base.stock:
        raise Refused(
            "a series cannot be applied to a ready-made binary",
            hint="Start from a SPEC that pagelab builds, such as 8k or source=REPO@REV.",
        )
    if found := _as_range(items, base):
        return _from_commits(*found, base)
    steps, spec = [], base
    for patch in (patch for item in items for patch in read_patches(item)):
        spec = replace(spec, patches=(*spec.patches, str(keep_patch(patch))), name="")
        steps.append(PatchedVariant(patch.name, patch.subject, spec))
    return base, steps


def _as_range(items: tuple[str, ...], base: Spec) -> tuple[Path, str, str] | None:
    for item in items:
        location, names = split_revision(item)
        if not (names and Path(location).expanduser().is_dir()):
            location, names = split_revision(base.source)[0] or ".", item
        if Path(item).exists() or "../" in names or not (ends := _RANGE.fullmatch(names)):
            continue
        if len(items) > 1:
            raise Refused(f'the range "{item}" is not alone', hint="Give patch files, or one revision range.")
        repository = Path(location).expanduser().absolute()
        start, end = (find_commit(repository, name or "HEAD") for name in ends.groups())
        return repository, start, end
    return None


def _from_commits(repository: Path, start: str, end: str, base: Spec) -> tuple[Spec, list[PatchedVariant]]:
    commits = revisions(repository, f"{start}..{end}")
    if not commits:
        raise Refused(
            "the revision range holds no commit", hint="Put the older end first: master..my-branch."
        )

    def at(commit: str) -> Spec:
        return replace(base, source=f"{repository}@{commit}")

    # Where the branch began, which is not the range's start if that has moved on.
    parent = find_commit(repository, f"{commits[0].commit}^")
    return at(parent), [
        PatchedVariant(each.short, each.subject, replace(at(each.commit), name="")) for each in commits
    ]
