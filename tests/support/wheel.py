"""A pagelab that was installed from a wheel."""

import os
import sys
import sysconfig
from pathlib import Path

from support import REPOSITORY, output_of


def without_pythonpath():
    return {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def install_wheel(place):
    """Return a directory for PATH. Only the libraries are borrowed from the tests' own environment."""
    venv = place / "venv"
    output_of(sys.executable, "-m", "venv", "--without-pip", venv)
    output_of(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", place, REPOSITORY)
    pip = [sys.executable, "-m", "pip", "--python", venv / "bin/python"]
    output_of(*pip, "install", "--no-deps", *place.glob("*.whl"), env=without_pythonpath())
    [packages] = venv.glob("lib/*/site-packages")
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    where = output_of(
        venv / "bin/python", "-c", "import pagelab; print(pagelab.__file__)", env=without_pythonpath()
    )
    assert Path(where).is_relative_to(venv)
    return venv / "bin"
