"""Checks that the new build has the text search files of the old one, with the same content."""

import shlex
from collections.abc import Iterator
from pathlib import Path

from pagelab.base.accounts import server_account
from pagelab.base.processes import run_program
from pagelab.convert.config.search import recorded_bindir
from pagelab.convert.old_cluster.opening import existing_bindir_for
from pagelab.convert.old_cluster.relations import OldCluster
from pagelab.convert.preflight import requirements
from pagelab.convert.results import Finding

_DIRECTORY = "tsearch_data"


def dictionary_blockers(old: OldCluster, new_share: Path) -> Iterator[Finding]:
    new_files, old_files = new_share / _DIRECTORY, _old_files(old.original)
    compared: set[str] = set()
    for schema in old.schemas:
        for name, choices in requirements.dictionary_files(schema):
            database = schema.database.name
            user = f'dictionary "{name}" in database "{database}"'
            present = [file for file in choices if (new_files / file).exists()]
            if not present:
                reason, hint = f"{user} needs {' or '.join(choices)}", f"Copy it to {new_files}."
                yield Finding("file", reason, "The new build lacks that file.", hint, database)
            for file in set(present) - compared if old_files else ():
                compared.add(file)
                before, after = Path(str(old_files), file), new_files / file
                if before.exists() and before.read_bytes() != after.read_bytes():
                    command = shlex.join(["cp", str(before), str(after)])
                    yield Finding(
                        "file",
                        f"{user} reads {file}, which is different in the new build",
                        "Searches would give other answers, and would not agree with the indexes.",
                        f"Copy it, for all clusters of that build: {command}",
                        database,
                    )


def _old_files(original: Path) -> Path | None:
    bindir = recorded_bindir(original) or existing_bindir_for(original)
    if bindir is None or not (bindir / "pg_config").exists():
        return None
    # The cluster's owner can edit the record of the program, so it runs as that user.
    return Path(
        run_program([bindir / "pg_config", "--sharedir"], server_account(original)).strip(), _DIRECTORY
    )
