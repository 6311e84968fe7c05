"""`pagelab completion` and `pagelab man`, both made from the commands' own definitions."""

import sys
from typing import Literal

from pagelab.cli.app import make_app
from pagelab.cli.man_page import man_page


def completion(shell: Literal["bash", "zsh", "fish"], /) -> None:
    """Print a script that completes pagelab's commands and options.

    Args:
        shell: The shell that will read it.
    """
    sys.stdout.write(make_app().generate_completion(shell=shell))


def man() -> None:
    """Print the man page. To read it: pagelab man | man -l -"""
    sys.stdout.write(man_page(make_app()))
