"""The cache of machine code, as separate processes meet it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import pagelab
from pagelab.storage.kernels import jit

SCRIPT = """
import numba
from pagelab.storage.example import answer
from pagelab.storage.kernels.jit import announce_compilation
with announce_compilation(lambda event: print(event[0])):
    print(answer(1), answer(1.0), repr(numba.config.CACHE_DIR))
"""
HELPER = "from pagelab.storage.kernels.jit import inline\n@inline\ndef step(): return {}\n"
KERNEL = """
from pagelab.storage.example_helper import step
from pagelab.storage.kernels.jit import kernel
@kernel
def answer(value): return value + step()
"""


@pytest.fixture
def storage(tmp_path):
    """A copy of the package with one more kernel, whose helper is in another file."""
    shutil.copytree(Path(pagelab.__file__).parent, tmp_path / "pagelab")
    (tmp_path / "pagelab/storage/__init__.py").write_text("")
    (tmp_path / "pagelab/storage/example.py").write_text(KERNEL)
    (tmp_path / "pagelab/storage/example_helper.py").write_text(HELPER.format(1))
    return tmp_path / "pagelab/storage"


def run(storage, cache):
    variables = {"PYTHONPATH": str(storage.parents[1]), "PAGELAB_CACHE": str(cache), "NUMBA_CACHE_DIR": ""}
    command = [sys.executable, "-c", SCRIPT]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    *notices, result = done.stdout.splitlines()
    return notices, result


def test_code_is_compiled_once_until_it_is_damaged_or_a_helper_changes(storage, tmp_path):
    cache = tmp_path / "cache"
    (notice, *steps), result = run(storage, cache)
    assert steps == ["Compiling example.answer"] * 2
    assert ("Later runs start at once" in notice, result) == (True, "2 2.0 ''")
    assert run(storage, cache) == ([], result)

    damaged = next(cache.glob("kernels/*/*"))
    damaged.write_bytes(damaged.read_bytes()[:-100])
    assert run(storage, cache) == ([notice, steps[0]], result)

    (storage / "example_helper.py").write_text(HELPER.format(10))
    assert run(storage, cache) == ([notice, *steps], "11 11.0 ''")


def test_every_file_with_a_kernel_is_part_of_the_cache_key():
    package = Path(pagelab.__file__).parent
    hashed = {path for pattern in (*jit._KERNEL_SOURCES, *jit._WAL_SOURCES) for path in package.glob(pattern)}
    with_kernels = {path for path in package.rglob("*.py") if "\n@kernel\n" in path.read_text()}
    assert package / "forecast/vacuum/shared_tree.py" in with_kernels
    assert with_kernels <= hashed


def test_kernels_work_without_a_cache_and_say_so(storage, tmp_path):
    (tmp_path / "file").touch()
    (notice, *_), result = run(storage, tmp_path / "file/cache")
    assert ("PAGELAB_CACHE" in notice, result) == (True, "2 2.0 ''")
