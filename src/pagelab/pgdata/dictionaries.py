"""Which files in tsearch_data a text search dictionary reads."""

import re
from collections.abc import Iterator

_SUFFIXES = {
    "afffile": ["affix"],
    "dictfile": ["dict", "ths"],
    "rules": ["rules"],
    "stopwords": ["stop"],
    "synonyms": ["syn"],
}


def files_named_in(options: str) -> Iterator[list[str]]:
    """For each file in a pg_ts_dict.dictinitoption, yield the names that it may have."""
    for option, file in re.findall(r"(\w+) = '(\w+)'", options):
        if suffixes := _SUFFIXES.get(option.lower()):
            yield [f"{file}.{suffix}" for suffix in suffixes]
