import pytest

from support.manual import examples, section


@pytest.mark.parametrize("heading", ["TidStore", "External sort"])
def test_the_examples_hold(heading):
    found = examples(section("storage", heading), "python")
    assert found
    for example in found:
        assert "assert " in example
        exec(example, {"__name__": "example"})
