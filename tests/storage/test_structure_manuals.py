import re
from pathlib import Path

import pytest


@pytest.mark.parametrize("page", ["tidstore.md", "sort.md"])
def test_the_examples_hold(page):
    examples = re.findall(
        r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs" / page).read_text(), re.S
    )
    assert examples
    for example in examples:
        assert "assert " in example
        exec(example, {"__name__": "example"})
