import functools
import hashlib
import http.server
import shutil
import threading

import pytest

from support import MINIATURE, output_of


@pytest.fixture
def source(scratch, empty_home):
    return shutil.copytree(MINIATURE, scratch / "source")


class Mirror:
    """A server on loopback, laid out like the official one."""

    def __init__(self, directory):
        self.directory = directory
        self.requests = []

    def release(self, version):
        tree = shutil.copytree(MINIATURE, self.directory.parent / f"postgresql-{version}")
        (tree / "configure").write_text((tree / "configure").read_text().replace("18.1", version))
        major = version.partition(".")[0]
        if major != "18":  # Each major has its own catalog version.
            (tree / "Makefile").write_text((tree / "Makefile").read_text().replace("202506291", major))
        tarball = self.directory / f"v{version}" / f"postgresql-{version}.tar.bz2"
        tarball.parent.mkdir(parents=True)
        output_of("tar", "-cjf", tarball, tree.name, cwd=tree.parent)
        checksum = hashlib.sha256(tarball.read_bytes()).hexdigest()
        tarball.with_suffix(".bz2.sha256").write_text(f"{checksum}  {tarball.name}\n")
        return tarball


@pytest.fixture
def mirror(scratch, empty_home, monkeypatch):
    served = Mirror(scratch / "mirror")

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            served.requests.append(self.path)

    handler = functools.partial(Handler, directory=served.directory)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        monkeypatch.setenv("PAGELAB_MIRROR", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("PAGELAB_SOURCES", "download")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield served
        server.shutdown()
