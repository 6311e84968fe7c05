import functools
import os
import tempfile
from pathlib import Path

import pytest

from pagelab.base.scratch import scratch_directory
from support.histories import make_sample

# SPEC: whether it has checksums, and whether its counters wrap around.
SAMPLES = {
    "4k": (True, False),
    "8k": (False, True),
    "1k": (True, True),
    "32k": (True, True),
    "4k,pg=15": (True, True),
    "stock=16": (True, False),
    "stock=17": (True, True),
    "4k,pg=17": (True, True),
}


@pytest.fixture(scope="session")
def sample_of(bindir):
    """The sample cluster of a SPEC. Tests must not change it: `copy` gives one that they may."""
    with scratch_directory(Path(tempfile.gettempdir())) as parent:

        @functools.cache
        def make(spec):
            seed, (checksums, wraparound) = list(SAMPLES).index(spec), SAMPLES[spec]
            directory = parent / str(seed)
            directory.mkdir()
            directory.chmod(0o755)
            return make_sample(bindir(spec), directory, seed=seed, checksums=checksums, wraparound=wraparound)

        yield make


@pytest.fixture(
    params=[spec if spec in ("4k", "8k") else pytest.param(spec, marks=pytest.mark.wide) for spec in SAMPLES]
)
def sample(request, sample_of):
    return sample_of(request.param)


class Harm:
    """Changes files, and remembers what they held."""

    def __init__(self):
        self._originals = {}

    def keep(self, file):
        return self._originals.setdefault(Path(file), Path(file).read_bytes())

    def write(self, file, at, content):
        self.keep(file)
        with open(file, "r+b") as opened:
            opened.seek(at)
            opened.write(content)

    def flip(self, file, at):
        self.write(file, at, bytes([self.keep(file)[at] ^ 1]))

    def resize(self, file, size):
        """None removes the file."""
        self.keep(file)
        if size is None:
            os.unlink(file)
        else:
            os.truncate(file, size)

    def undo(self):
        while self._originals:
            file, content = self._originals.popitem()
            file.unlink(missing_ok=True)
            file.write_bytes(content)


@pytest.fixture
def harm(scratch):  # Asks for `scratch` so as to end before it does.
    harm = Harm()
    yield harm
    harm.undo()
