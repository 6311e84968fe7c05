import pytest

from support.moving import Moving


@pytest.fixture
def moving(bindir, scratch):
    with Moving(bindir("8k"), scratch) as made:
        yield made
