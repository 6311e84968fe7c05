import re
import shlex

import pytest

from support.manual import page

MANUAL = page("forecast")


@pytest.mark.parametrize("name", ["sort", "vacuum"])
def test_the_commands_print_what_the_manual_shows(pagelab, name):
    command, shown = re.search(rf"\$ pagelab (forecast {name} .*?)\n(.*?)```", MANUAL, re.DOTALL).groups()
    assert pagelab(*shlex.split(command)).stdout == shown


def test_the_python_example_holds():
    exec(re.search(r"```python\n(.*?)```", MANUAL, re.DOTALL)[1], {})
