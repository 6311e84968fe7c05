import pytest

from pagelab.server.private_server import create_private_cluster
from support import output_of


@pytest.fixture(scope="module")
def templates(bindir, module_scratch):
    for spec in ("4k", "8k"):
        create_private_cluster(bindir(spec), module_scratch / spec)
    return module_scratch


@pytest.fixture
def cluster(templates, scratch):
    """A stopped cluster that pagelab has never seen."""

    def copy(spec, name=None):
        output_of("cp", "-a", templates / spec, scratch / (name or spec))
        return scratch / (name or spec)

    return copy
