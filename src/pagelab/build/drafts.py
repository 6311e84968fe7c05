"""Builds that a comparison made of a source, patch or extension that has been edited since.

Every edit makes another build, so only the latest few of a SPEC stay. A build that a user has asked for by
itself, as with `builds add` or `initdb`, is no draft.
"""

from contextlib import suppress
from pathlib import Path

from pagelab.base.files import make_public_directory
from pagelab.base.home import home_directory
from pagelab.build.inventory import remove_build
from pagelab.errors import PagelabError
from pagelab.registry.builds import Build, builds_directory, list_builds

_KEPT_DRAFTS = 3


def add_draft(new: Build) -> None:
    """Mark a new build as a draft, and remove the older drafts of its SPEC that nothing needs."""
    if new.is_plain or new.is_stock:
        return
    make_public_directory(_mark(new).parent)
    _mark(new).touch()
    drafts = [build for build in list_builds() if build.spec == new.spec and _mark(build).exists()]
    for build in sorted(drafts, key=lambda build: build.built_at, reverse=True)[_KEPT_DRAFTS:]:
        with suppress(PagelabError):
            remove_build(build.name)
    for mark in _mark(new).parent.iterdir():
        if not Path(builds_directory(), mark.name).exists():
            mark.unlink(missing_ok=True)


def keep_for_good(build: Build) -> None:
    with suppress(OSError):  # It is no draft, or the home is read-only.
        _mark(build).unlink()


def _mark(build: Build) -> Path:
    return Path(home_directory(), "drafts", build.name)
