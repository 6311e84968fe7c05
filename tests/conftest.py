import functools
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from pagelab.base.home import home_directory
from pagelab.base.scratch import scratch_directory
from pagelab.build.builder import ensure_build
from support import PAGELAB, copy_build, is_running, wait_until


def pytest_addoption(parser):
    parser.addoption("--wide", action="store_true", help="add 1k, 32k, other majors and the slow cases")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--wide"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("wide")])
        items[:] = [item for item in items if not item.get_closest_marker("wide")]


@pytest.fixture(scope="session")
def build():
    """The build of a SPEC in the user's own home, made on first use and kept for the next run."""
    own = {name: os.environ.get(name) for name in ("PAGELAB_HOME", "PAGELAB_CACHE")}

    @functools.cache
    def get(spec):
        with pytest.MonkeyPatch.context() as patch:
            for name, value in own.items():
                patch.setenv(name, value or "")
            return ensure_build(spec)

    return get


@pytest.fixture
def empty_home(scratch, monkeypatch):
    """A PAGELAB_HOME of this test's own."""
    monkeypatch.setenv("PAGELAB_HOME", str(scratch / "home"))
    monkeypatch.setenv("PAGELAB_CACHE", "")
    monkeypatch.delenv("PGDATA", raising=False)
    yield scratch / "home"
    # Servers that pg_ctl started would outlive a failed test.
    for pid_file in scratch.glob("*/postmaster.pid"):
        pid = int(pid_file.read_text().split()[0])
        if is_running(pid) and Path(f"/proc/{pid}/cwd").resolve() == pid_file.parent:
            os.kill(pid, signal.SIGQUIT)
            wait_until(lambda pid=pid: not is_running(pid))


@pytest.fixture(scope="session")
def release_choices(build):
    build("4k")
    return Path(home_directory(), "releases.json")


@pytest.fixture
def home(build, release_choices, empty_home):
    """A PAGELAB_HOME of this test's own, with the real 4k and 8k builds in it."""
    for spec in ("4k", "8k"):
        copy_build(build(spec), empty_home)
    shutil.copy(release_choices, empty_home)
    return empty_home


@pytest.fixture(scope="session")
def bindir(build):
    """The bin directory of a SPEC: bindir("4k"), bindir("4k,pg=15"), bindir("stock=17")."""
    return lambda spec: Path(build(spec).bindir)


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
        command = [PAGELAB, *map(str, arguments)]
        done = subprocess.run(
            command, capture_output=True, text=True, env=os.environ | (env or {}), **options
        )
        assert "Traceback" not in done.stderr, done.stderr
        assert done.returncode == status, done.stdout + done.stderr
        return done

    return run
