import sys

import pytest

from pagelab.cli.overview import COMMANDS
from support import output_of


def test_help_lists_every_command(pagelab):
    shown = pagelab("--help").stdout
    assert all(name in shown for name in COMMANDS)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["initbd"], 'Did you mean "initdb"'),
        (["builds", "add"], "builds add --help"),
        (["exec"], "exec --help"),
    ],
)
def test_bad_usage_is_refused(pagelab, arguments, said):
    assert said in pagelab(*arguments, status=2).stderr


def test_dispatch_imports_nothing_slow():
    code = "import sys; before = set(sys.modules); import pagelab.__main__; print(*set(sys.modules) - before)"
    loaded = set(output_of(sys.executable, "-c", code).split())
    assert "pagelab.dispatch.launch" in loaded
    assert not loaded & {"dataclasses", "pathlib", "subprocess", "inspect", "cyclopts", "rich", "hashlib"}


def test_no_help_loads_a_heavy_library():
    code = (
        "import sys; from pagelab.cli.app import run; from pagelab.cli.overview import COMMANDS\n"
        "for name in COMMANDS: run([name, '--help'])\n"
        "print(*sys.modules)"
    )
    loaded = set(output_of(sys.executable, "-c", code).split())
    assert "pagelab.cli.commands.convert" in loaded
    assert not loaded & {"jinja2", "numba", "numpy", "psycopg", "pydantic", "scipy"}
