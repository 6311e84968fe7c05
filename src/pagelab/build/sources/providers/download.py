"""Download official releases, and check them against their published SHA-256."""

import hashlib
import http.client
import os
import re
import urllib.request
from functools import cached_property
from pathlib import Path

from pagelab.errors import PagelabError
from pagelab.progress import Step, report_progress

DEFAULT_MIRROR = "https://ftp.postgresql.org/pub/source"

_TIMEOUT_SECONDS = 20
_CHUNK_BYTES = 1 << 18


class OfficialReleases:
    description = "the official release"

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._mirror = os.environ.get("PAGELAB_MIRROR", DEFAULT_MIRROR).rstrip("/")

    def versions(self, major: str) -> list[str]:
        return re.findall(rf'href="[^"]*?\bv({major}\.\d+)/?"', self._index)

    def fetch(self, version: str) -> Path:
        name = f"v{version}/postgresql-{version}.tar.bz2"
        published = self._get(name + ".sha256").decode(errors="replace").partition(" ")[0].strip().lower()
        content = self._get(name, label=f"Downloading PostgreSQL {version}")
        if (actual := hashlib.sha256(content).hexdigest()) != published:
            raise PagelabError(f"{self._mirror}/{name} has the checksum {actual}, not {published[:64]}")
        tarball = self._scratch / Path(name).name
        tarball.write_bytes(content)
        return tarball

    @cached_property
    def _index(self) -> str:
        return self._get("").decode(errors="replace")

    def _get(self, name: str, label: str = "Looking for PostgreSQL's releases") -> bytes:
        return download(f"{self._mirror}/{name}", label)


class NotFound(PagelabError):
    """The server answered that it has no such file."""


def download(url: str, label: str) -> bytes:
    content = bytearray()
    try:
        with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
            total = int(response.headers.get("Content-Length", 0)) or None
            while chunk := response.read(_CHUNK_BYTES):
                content += chunk
                report_progress(Step(label, len(content), total))
    except (OSError, ValueError, http.client.HTTPException) as error:
        kind = NotFound if getattr(error, "code", None) == http.HTTPStatus.NOT_FOUND else PagelabError
        raise kind(f"cannot fetch {without_secrets(url)}: {getattr(error, 'reason', error)}") from None
    return bytes(content)


def without_secrets(url: str) -> str:
    """Drop the user, the password and the query, which may hold a token, from a URL that is to be shown."""
    return re.sub(r"(?<=://)[^/]*@|\?.*", "", url)
