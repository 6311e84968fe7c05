"""Which settings a script changes."""

import pytest

from pagelab.text.sql_settings import settings_changed_by


@pytest.mark.parametrize(
    ("script", "names"),
    [
        ("BEGIN; set LOCAL Work_Mem = '1MB'; SET SESSION \"my\".pause TO 1", {"work_mem", "my.pause"}),
        ("\\set n 1\nSET jit = off \\; SET geqo = off", {"jit", "geqo"}),
        ("SELECT pg_catalog.set_config('jit', 'off', true)", {"jit"}),
        ("DO $x$ BEGIN SET LOCAL jit = off; END $x$", {"jit"}),
        ("UPDATE t\nSET jit = 1; ALTER ROLE r SET jit = off", set()),
        ("SELECT '; set jit = off' -- ; SET geqo = off", set()),
    ],
)
def test_the_names(script, names):
    assert settings_changed_by(script) == names
