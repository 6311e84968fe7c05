from typing import NamedTuple

import pytest


class Release(NamedTuple):
    spec: str
    major: int
    block_size: int


RELEASES = {"4k": (18, 4096)}
WIDE_RELEASES = {
    "1k": (18, 1024),
    "8k": (18, 8192),
    "32k": (18, 32768),
    "4k,pg=15": (15, 4096),
    "stock=16": (16, 8192),
    "stock=17": (17, 8192),
    "4k,pg=17": (17, 4096),
}


@pytest.fixture(
    scope="module",
    params=[*RELEASES, *(pytest.param(spec, marks=pytest.mark.wide) for spec in WIDE_RELEASES)],
)
def release(request):
    return Release(request.param, *(RELEASES | WIDE_RELEASES)[request.param])
