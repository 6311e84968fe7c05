"""Decide which files of a user's directory are source.

A file that is left out is neither hashed nor copied. So it cannot make a build stale: if the build needs it
after all, make says that it is missing.
"""

import os
import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

from pagelab.base.home import cache_directory, home_directory

# What an earlier make left behind may have been compiled for another block size.
_BUILD_PRODUCTS = (".o", ".a", ".so", ".bc", ".Po")
# One of these in a directory makes it a stored run or a cluster.
_SIGNS_OF_OUTPUT = ("run.sqlite", "global/pg_control")
_MAKEFILES = ("Makefile", "GNUmakefile", "makefile", "GNUmakefile.in", "CMakeLists.txt")
_NOTE = re.compile(
    r"(?i)(notes?|todo|readme|tags|logfile|(cscope|nohup)\.out|perf\.data(\.old)?|\.ds_store|#.*#|.*~"
    r"|.*\.(md|txt|org|rst|pdf|html|svg|png|json|csv|toml|log|pgbench|patch|diffs?|mbox|orig|rej|bak|sw[op]))"
)
_POSTGRES_BUILDS_IN = ("config", "contrib", "src")
_TOP_OF_A_RELEASE = re.compile(
    r"\..*|doc|COPYRIGHT|HISTORY|INSTALL|README.*|(GNUm|M)akefile.*|aclocal\.m4|config.*|meson.*"
)


def source_files(directory: Path, tracked: list[str], others: list[str], *, trusts_index: bool) -> list[str]:
    """Return the names of all `tracked` files, and of those `others` that the build may read.

    With `trusts_index`, the source is known to be in git, so any other file that looks like a note is one.
    """
    is_postgres = (directory / "src/include/pg_config_manual.h").exists()
    makefile_words = cache(_makefile_words)
    is_output = cache(_is_output)

    def is_source(name: Path) -> bool:
        """Tell whether a file that git does not track is source."""
        if any(is_output(directory / parent) for parent in name.parents[:-1]):
            return False
        is_beside_the_source = is_postgres and name.parts[0] not in _POSTGRES_BUILDS_IN
        if trusts_index:
            is_note = bool(_NOTE.fullmatch(name.name)) and name.name not in _MAKEFILES
            is_doubtful = is_beside_the_source or is_note
        else:
            is_doubtful = is_beside_the_source and not _TOP_OF_A_RELEASE.fullmatch(name.parts[0])
        if not is_doubtful:
            return True
        return any(
            _is_named(name.relative_to(parent), *makefile_words(directory / parent))
            for parent in name.parents
        )

    names = set(_files(directory, tracked))
    names.update(name for name in _files(directory, others) if is_source(Path(name)))
    return sorted(name for name in names if os.path.splitext(name)[1] not in _BUILD_PRODUCTS)


def _files(directory: Path, names: Iterable[str]) -> Iterator[str]:
    """Yield the files among `names` and under them, since git lists a submodule as one name."""
    for name in names:
        if os.path.isfile(f"{directory}/{name}"):
            yield name
            continue
        for found in (directory / name).rglob("*"):
            relative = found.relative_to(directory)
            if ".git" not in relative.parts and os.path.isfile(found):
                yield str(relative)


def _is_output(directory: Path) -> bool:
    is_pagelabs = os.path.abspath(directory) in (home_directory(), cache_directory())
    if is_pagelabs or directory.name == "pagelab-runs":
        return True
    return any(os.path.exists(directory / sign) for sign in _SIGNS_OF_OUTPUT)


def _makefile_words(directory: Path) -> tuple[set[str], list[str]]:
    """Return the paths that a directory's makefiles mention, and the patterns of their wildcards."""
    files = [*(directory / name for name in _MAKEFILES), *directory.glob("*.mk")]
    text = "\n".join(os.fsdecode(path.read_bytes()) for path in files if path.is_file())
    text = re.sub(r"(?m)#.*|^\t[@-]*(echo|rm) [^$\n]*", "", text)  # Drop comments, echo and rm.
    text = re.sub(r"\$[({]\w+[)}]/", "", text)  # Drop prefixes such as $(srcdir)/.
    patterns = " ".join(re.findall(r"\$[({]wildcard\s([^)}]*)", text)).split()
    words = re.findall(r"[\w./+-]+", text)
    return set(map(os.path.normpath, words)), list(map(os.path.normpath, patterns))


def _is_named(name: Path, words: set[str], patterns: list[str]) -> bool:
    return str(name) in words or any(fnmatchcase(str(name), pattern) for pattern in patterns)
