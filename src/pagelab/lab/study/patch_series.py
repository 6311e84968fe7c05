"""Turn a patch series into variants: the base, then the base with one more patch each time."""

import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from pagelab.build import Spec, find_commit, keep_patch, read_patches, revisions, split_revision
from pagelab.errors import Refused

_RANGE = re.compile(r"((?:.*[^./])?)\.\.((?:[^./].*)?)")  # This must not match the .. of a path.


class PatchedVariant(NamedTuple):
    label: str
    title: str
    spec: Spec


def pinned_series(items: tuple[str, ...], base: Spec) -> tuple[str, ...]:
    """Resolve a revision range to commit hashes, so that a run can resume after its branches have moved."""
    found = _as_range(items, base)
    return (f"{found[0]}@{found[1]}..{found[2]}",) if found else items


def unroll(items: tuple[str, ...], base: Spec) -> tuple[Spec, list[PatchedVariant]]:
    """Return the base and a variant for each patch. `items` are patch files, directories or one range."""
    if base.bindir or base.stock:
        raise Refused(
            "a series cannot be applied to a ready-made PostgreSQL",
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
            raise Refused(f'the range "{item}" must be given alone', hint="Give patch files, or one range.")
        repository = Path(location).expanduser().absolute()
        start, end = (find_commit(repository, name or "HEAD") for name in ends.groups())
        return repository, start, end
    return None


def _from_commits(repository: Path, start: str, end: str, base: Spec) -> tuple[Spec, list[PatchedVariant]]:
    commits = revisions(repository, f"{start}..{end}")
    if not commits:
        raise Refused("the range holds no commit", hint="Put the older end first: master..my-branch.")

    def at(commit: str) -> Spec:
        return replace(base, source=f"{repository}@{commit}")

    # The base is where the branch began, which differs from the range's start if that has new commits.
    parent = find_commit(repository, f"{commits[0].commit}^")
    steps = [PatchedVariant(each.short, each.subject, replace(at(each.commit), name="")) for each in commits]
    return at(parent), steps
