"""Small extensions, and a server on loopback that offers them as PGXN does."""

import functools
import hashlib
import http.server
import json
import shutil
import threading
from contextlib import contextmanager
from pathlib import Path

from pagelab.base.home import cache_directory
from support import EXTENSION

_KERNELS = Path(cache_directory(), "kernels")


def write_extension(directory, name="page_size", version="1.0", answer="BLCKSZ"):
    """Its one function has the extension's name, and returns `answer`."""
    directory.mkdir(parents=True)
    for file in EXTENSION.iterdir():
        text = file.read_text().replace("(BLCKSZ)", f"({answer})")
        path, text = (part.replace("page_size", name).replace("1.0", version) for part in (file.name, text))
        (directory / path).write_text(text)
    return directory


def share_kernels(home):
    """Spare a test's own home from compiling the kernels that read a cluster."""
    _KERNELS.mkdir(parents=True, exist_ok=True)
    (home / "cache").mkdir(parents=True, exist_ok=True)
    (home / "cache/kernels").symlink_to(_KERNELS)


def files_of(build):
    root = Path(build.directory)
    paths = (path for path in root.rglob("*") if path.is_file())
    return {str(path.relative_to(root)): path.stat().st_size for path in paths}


class Pgxn:
    def __init__(self, directory):
        self.directory, self.url = directory, ""
        templates = {
            "dist": "/dist/{dist}.json",
            "download": "/dist/{dist}/{version}/{dist}-{version}.zip",
            "extension": "/extension/{extension}.json",
            "meta": "/dist/{dist}/{version}/META.json",
        }
        self._write("index.json", templates)
        self._releases = {}

    def release(self, dist, version, extension, status="stable", **options):
        """Publish a version that is newer than all before it, and return its archive."""
        stem, place = f"{dist}-{version}", f"dist/{dist.lower()}/{version}"
        tree = write_extension(self.directory / "src" / stem, extension, version, **options)
        archive = Path(shutil.make_archive(self.directory / place / stem.lower(), "zip", tree.parent, stem))
        self._write(f"{place}/META.json", {"sha1": hashlib.sha1(archive.read_bytes()).hexdigest()})
        releases = self._releases.setdefault(dist, {})
        releases.setdefault(status, []).insert(0, {"version": version})
        self._write(f"dist/{dist.lower()}.json", {"name": dist, "releases": releases})
        self._write(f"extension/{extension}.json", {"stable": {"dist": dist, "version": version}})
        return archive

    def _write(self, name, value):
        (self.directory / name).parent.mkdir(parents=True, exist_ok=True)
        (self.directory / name).write_text(json.dumps(value))


@contextmanager
def serving_pgxn(directory, monkeypatch):
    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    pgxn = Pgxn(directory)
    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=directory)) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        pgxn.url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("PAGELAB_PGXN_MIRROR", pgxn.url)
        monkeypatch.setenv("PAGELAB_SOURCES", "pgxn")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield pgxn
        server.shutdown()
