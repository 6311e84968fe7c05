"""Get an extension from PGXN, and check it against the SHA-1 in its release's metadata.

A server's index.json has a template for each of its addresses. Only those that mirrors serve too are used.
"""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

from pagelab.build.sources.providers import Offer
from pagelab.build.sources.providers.download import NotFound, download, without_secrets
from pagelab.errors import PagelabError

DEFAULT_MIRROR = "https://api.pgxn.org"


class Pgxn:
    description = "PGXN"

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._mirror = (os.environ.get("PAGELAB_PGXN_MIRROR") or DEFAULT_MIRROR).rstrip("/")

    def offers(self, name: str, major: int) -> list[Offer]:
        """Return the stable releases of the distribution with this name, or of the one that provides it."""
        with self._expecting_its_api():
            if not (distribution := self._find("dist", dist=name)):
                extension = self._find("extension", extension=name)
                if not extension or "stable" not in extension:
                    return []
                distribution = _json(self._address("dist", dist=extension["stable"]["dist"]))
            name = distribution["name"]
            versions = [release["version"] for release in distribution["releases"].get("stable", [])]
            return [
                Offer(
                    name,
                    version,
                    f"PGXN's distribution {name} {version}",
                    partial(self._fetch, name, version),
                )
                for version in versions
            ]

    def _fetch(self, name: str, version: str) -> Path:
        with self._expecting_its_api():
            published = _json(self._address("meta", dist=name, version=version))["sha1"].lower()
            url = self._address("download", dist=name, version=version)
        content = download(url, f"Downloading {name} {version}")
        if (actual := hashlib.sha1(content).hexdigest()) != published:
            raise PagelabError(f"{without_secrets(url)} has the checksum {actual}, not {published[:40]}")
        archive = self._scratch / f"{actual}.zip"
        archive.write_bytes(content)
        return archive

    def _find(self, kind: str, **values: str) -> Any:
        url = self._address(kind, **values)
        with suppress(NotFound):
            return _json(url)
        return None

    def _address(self, kind: str, **values: str) -> str:
        path: str = self._templates[kind]
        for variable, value in values.items():
            path = path.replace(f"{{{variable}}}", quote(value.lower(), safe=""))
        return f"{self._mirror}/{path.lstrip('/')}"

    @cached_property
    def _templates(self) -> Any:
        return _json(f"{self._mirror}/index.json")

    @contextmanager
    def _expecting_its_api(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, LookupError, TypeError, AttributeError):
            raise PagelabError(f"{without_secrets(self._mirror)} does not answer as PGXN does") from None


def _json(url: str) -> Any:
    return json.loads(download(url, "Asking PGXN"))
