"""The ways to get the source of a release.

To add one, write a `Provider` in a module of this folder, and name it in `configured_providers`.
"""

import os
from pathlib import Path
from typing import Protocol

from pagelab.errors import Refused


class Provider(Protocol):
    """A place that offers releases. When it raises a PagelabError, the next provider is tried."""

    description: str

    def versions(self, major: str) -> list[str]:
        """Return the releases on offer for any major version, such as ["18.5", "18.6"] for "18"."""

    def fetch(self, version: str) -> Path:
        """Download and verify a release, and return its tarball in the scratch directory."""


def configured_providers(scratch: Path) -> list[Provider]:
    """Return the providers that PAGELAB_SOURCES names, or else all, in the order in which to try them."""
    # They are imported late, because a cached build needs none of them and urllib is slow to load.
    from pagelab.build.sources.providers.apt import DebianSources
    from pagelab.build.sources.providers.download import OfficialReleases

    known: dict[str, Provider] = {"download": OfficialReleases(scratch), "apt": DebianSources(scratch)}
    names = os.environ.get("PAGELAB_SOURCES", "").replace(",", " ").split() or list(known)
    if unknown := [name for name in names if name not in known]:
        hint = f"Name one or more of: {', '.join(known)}."
        raise Refused(f'PAGELAB_SOURCES names the unknown provider "{unknown[0]}"', hint=hint)
    return [known[name] for name in names]
