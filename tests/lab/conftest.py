import tempfile
from pathlib import Path

import pytest

import pagelab as library
from pagelab.base.home import cache_directory
from pagelab.base.scratch import scratch_directory
from support.stand_in import COST, Repository


@pytest.fixture(scope="package")
def lab_cache(build):
    """Loaded data stays out of the user's cache; the objects for relinking are borrowed from it."""
    for spec in ("4k", "8k"):
        build(spec)
    with scratch_directory(Path(tempfile.gettempdir())) as cache:
        for borrowed in ("objects", "ccache", "sources"):
            if Path(cache_directory(), borrowed).exists():
                (cache / borrowed).symlink_to(Path(cache_directory(), borrowed))
        yield cache


@pytest.fixture
def lab(lab_cache, scratch, monkeypatch):
    """A directory to work in, which holds the run as `run`."""
    monkeypatch.setenv("PAGELAB_CACHE", str(lab_cache))
    monkeypatch.chdir(scratch)
    return scratch


@pytest.fixture
def installed(bindir):
    """A variant that needs no relinking, which makes its rounds quick."""
    return f"bindir={bindir('8k')}"


@pytest.fixture
def compare(lab, installed):
    """Three rounds of few turns. `files` are written first, and those named *.sql are the workloads."""

    def run(*variants, files=None, **options):
        for name, content in (files or {}).items():
            (lab / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        options.setdefault("workloads", [name for name in files or {} if name.endswith(".sql")])
        if "rounds" not in options:
            options.setdefault("budget", "1ms")
        finished = library.compare(*(variants or [installed, installed]), **options)
        text = library.format_run(finished)
        assert max(map(len, text.splitlines())) <= 72, text  # Every kind of run must fit a mail.
        return finished

    return run


@pytest.fixture
def repository(build, scratch, empty_home, monkeypatch):
    """With cost.sql beside it. Its builds go to a home of their own."""
    monkeypatch.chdir(scratch)
    (scratch / "cost.sql").write_text(COST)
    return Repository(scratch / "my repo", build("8k"))
