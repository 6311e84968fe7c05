import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from pagelab.files import scratch_directory


def pytest_addoption(parser):
    parser.addoption("--wide", action="store_true", help="add 1k, 32k, other majors and the slow cases")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--wide"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("wide")])
        items[:] = [item for item in items if not item.get_closest_marker("wide")]


@pytest.fixture(scope="session")
def bindir():
    """The bin directory of a SPEC, built on first use: bindir("4k"), bindir("4k,pg=15"), bindir("stock=17")."""
    return lambda spec: (
        Path("/opt/pg")
        / {
            "4k": "18-4k",
            "8k": "18-8k",
            "32k": "18-32k",
            "1k": "18-1k",
            "4k,pg=15": "15-4k",
            "stock=16": "stock-16",
            "stock=17": "stock-17",
            "stock=18": "stock-18",
        }[spec]
        / "bin"
    )


@pytest.fixture
def scratch():
    """Like tmp_path, but within reach of the unprivileged user that runs root's servers."""
    with scratch_directory(Path(tempfile.gettempdir())) as path:
        yield path


@pytest.fixture(scope="module")
def module_scratch():
    with scratch_directory(Path(tempfile.gettempdir())) as path:
        yield path


@pytest.fixture(scope="session")
def pagelab():
    """Run the real command and check its exit status. No outcome may show a traceback."""

    def run(*arguments, status=0, env=None, **options):
        command = [Path(sys.executable).with_name("pagelab"), *map(str, arguments)]
        done = subprocess.run(
            command, capture_output=True, text=True, env=os.environ | (env or {}), **options
        )
        assert "Traceback" not in done.stderr, done.stderr
        assert done.returncode == status, done.stdout + done.stderr
        return done

    return run
