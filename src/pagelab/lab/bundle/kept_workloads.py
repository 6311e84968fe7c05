"""Keep a study's workload files and setup script, but none of its data."""

import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from pagelab.errors import Refused
from pagelab.lab.bundle.kept_files import Contents
from pagelab.lab.bundle.privacy import data_in
from pagelab.lab.data.setup.file import open_setup_file
from pagelab.lab.runs.facts import KeptFile, KeptWorkload
from pagelab.lab.study.model import Study
from pagelab.lab.study.pgbench_options import weighted_script
from pagelab.lab.study.workload import Workload
from pagelab.lab.study.workload_files import BUILT_IN, DEFAULT_STEADY_WORKLOAD, DEFAULT_SUITE, SUITES
from pagelab.text.user_files import MAX_TEXT_BYTES, read_user_text


def keep_workloads(contents: Contents, study: Study, workloads: list[Workload]) -> Iterator[KeptWorkload]:
    for workload in workloads:
        statements = (*workload.dataset.setup, *workload.before, *workload.run, *workload.check)
        if workload.log:
            raise Refused(f'workload "{workload.name}" is a statement log, which is private')
        if any(each.data and each.data.sha256 for each in statements):
            raise Refused(f'workload "{workload.name}" has the data of a COPY')
    asked = study.workloads or [DEFAULT_STEADY_WORKLOAD if study.steady else DEFAULT_SUITE]
    for reference in dict.fromkeys(each for named in asked for each in SUITES.get(named, [named])):
        weighted = weighted_script(reference)
        name = reference if os.path.isfile(reference) else reference.partition(":")[0]
        name = weighted.name if weighted else name
        built_in = BUILT_IN / f"{name}.toml"
        path = built_in if "/" not in name and built_in.exists() else Path(name)
        if not path.is_file():
            raise Refused(f'workload "{name}" is not a regular file')
        if re.search(r"[:,]\s*queries\s*=", choices := reference.removeprefix(name)):
            raise Refused(f'workload "{name}" reads its queries from a directory')
        text = read_user_text(path, "workload file")
        yield KeptWorkload(file=contents.keep(path.name, text.encode()), choices=choices)


def keep_setup(contents: Contents, path: Path) -> KeptFile:
    """Keep a script that makes its own data. The error's message says what else it is."""
    if not path.is_file() or path.stat().st_size > MAX_TEXT_BYTES:
        raise Refused("is a dump" if path.is_dir() else "is too large for a script without data")
    try:
        text = read_user_text(path, "setup file")
    except Refused:
        raise Refused("is a dump, or other data that is not plain text") from None
    if kind := data_in(text):
        raise Refused(kind)
    with tempfile.TemporaryDirectory() as scratch:
        opened = open_setup_file(path, Path(scratch))
    if opened.is_dump or not opened.is_self_contained:
        raise Refused("is a dump" if opened.is_dump else "reads other files or servers")
    return contents.keep(path.name, text.encode())
