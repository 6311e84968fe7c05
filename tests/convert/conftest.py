import tempfile
from pathlib import Path

import pytest
from judging import serve

from pagelab.base.scratch import scratch_directory
from pagelab.server.private_server import create_private_cluster
from support.histories import copy_cluster


@pytest.fixture(scope="session")
def pristine(bindir):
    with scratch_directory(Path(tempfile.gettempdir())) as parent:
        create_private_cluster(bindir("8k"), parent / "data", ["--data-checksums", "--wal-segsize=1"])
        yield parent / "data"


@pytest.fixture
def old_with(pristine, bindir, scratch):
    """A stopped 8k cluster, after these statements."""

    def make(*statements, **settings):
        path = copy_cluster(pristine, scratch / "old")
        if statements:
            with serve(bindir("8k"), path, **settings) as server, server.connect() as connection:
                for statement in statements:
                    connection.execute(statement)
        return path

    return make
