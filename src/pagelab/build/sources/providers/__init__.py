"""The ways to get the source of a release of PostgreSQL, or of an extension by its name.

To add one, write a `Provider` or an `ExtensionProvider` in a module of this folder. Name it in `_NAMES`, and
in `configured_providers` or `extension_providers`.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Protocol

from pagelab.errors import Refused

_NAMES = ("download", "apt", "pgxn")


class Provider(Protocol):
    """A place that offers releases. When it raises a PagelabError, the next provider is tried."""

    description: str

    def versions(self, major: str) -> list[str]:
        """Return the releases on offer for any major version, such as ["18.5", "18.6"] for "18"."""

    def fetch(self, version: str) -> Path:
        """Download and verify a release, and return its tarball in the scratch directory."""


class Offer(NamedTuple):
    """One release of an extension."""

    name: str  # The package's name, which may differ from the one that was asked for.
    version: str
    description: str
    fetch: Callable[[], Path]  # It downloads and verifies the archive.
    caution: str = ""  # A sentence that says why it may not suit the major version of PostgreSQL.


class ExtensionProvider(Protocol):
    """A place that offers extensions. When it raises a PagelabError, the next provider is tried."""

    description: str

    def offers(self, name: str, major: int) -> list[Offer]:
        """Return the releases of the package or the SQL extension with this name, the best first."""


def configured_providers(scratch: Path) -> list[Provider]:
    """Return the providers that PAGELAB_SOURCES names, or else all, in the order in which to try them."""
    # They are imported late, because a cached build needs none of them and urllib is slow to load.
    from pagelab.build.sources.providers.apt import DebianSources
    from pagelab.build.sources.providers.download import OfficialReleases

    known: dict[str, Provider] = {"download": OfficialReleases(scratch), "apt": DebianSources(scratch)}
    if not (providers := [known[name] for name in configured_names() if name in known]):
        hint = f"Add one of: {', '.join(known)}."
        raise Refused("PAGELAB_SOURCES names no provider of PostgreSQL itself", hint=hint)
    return providers


def extension_providers(scratch: Path) -> dict[str, ExtensionProvider]:
    from pagelab.build.sources.providers.apt_extensions import DebianExtensions
    from pagelab.build.sources.providers.pgxn import Pgxn

    return {"apt": DebianExtensions(scratch), "pgxn": Pgxn(scratch)}


def configured_names() -> list[str]:
    names = os.environ.get("PAGELAB_SOURCES", "").replace(",", " ").split() or list(_NAMES)
    if unknown := [name for name in names if name not in _NAMES]:
        hint = f"Name one or more of: {', '.join(_NAMES)}."
        raise Refused(f'PAGELAB_SOURCES names the unknown provider "{unknown[0]}"', hint=hint)
    return names
