"""Give each variant an isolated copy of the user's cluster. The original is only read."""

import os
from pathlib import Path

from pagelab.base.files import remove_tree
from pagelab.convert import ACCEPTABLE, bindir_for, convert_cluster
from pagelab.errors import Refused
from pagelab.lab.data.cluster_settings import session_settings_of
from pagelab.lab.study.settings import SUPERUSER
from pagelab.lab.study.variants import Variant
from pagelab.pgdata.config_files import settings_text
from pagelab.pgdata.control import read_control, read_format
from pagelab.server import recover_copy, settings_for_copies

CONFIGURATION_NOTE = (
    "The copies have the cluster's settings for planning, query memory and WAL, but not its {}. "
    "Give those with --set."
)

_CREATE_SUPERUSER = (
    "SET search_path = pg_catalog, pg_temp; "
    f"DO $$ BEGIN IF to_regrole('{SUPERUSER}') IS NULL THEN CREATE ROLE {SUPERUSER}; END IF; "
    f"ALTER ROLE {SUPERUSER} SUPERUSER LOGIN; END $$"
).encode()


def check_fits(directory: Path, variant: Variant, empty_cluster: Path) -> None:
    if read_format(directory).catalog_version != read_format(empty_cluster).catalog_version:
        raise Refused(
            f'variant "{variant.label}" cannot open the cluster in "{directory}"',
            detail=f"The cluster is from PostgreSQL {read_control(directory).major}, "
            f"and the variant is {variant.install.version}.",
            hint="To compare across versions, dump the database and give the dump to --setup.",
        )


def copy_cluster(directory: Path, copy: Path, variant: Variant, empty_cluster: Path) -> None:
    """Make a recovered copy that has its tablespaces inside it and lets the lab's superuser log in."""
    recover_copy(directory, copy, variant.install.bindir, _configuration(empty_cluster), _CREATE_SUPERUSER)
    _add_session_settings(directory, copy)


def convert_copy(directory: Path, copy: Path, variant: Variant, empty_cluster: Path) -> None:
    """Make a copy as `copy_cluster` does, converted to the variant's block sizes."""
    recovered = copy.with_name("recovered")
    recover_copy(directory, recovered, bindir_for(directory), statement=_CREATE_SUPERUSER)
    _add_session_settings(directory, recovered)  # The indexes that are rebuilt may depend on them.
    convert_cluster(recovered, copy, bindir=variant.install.bindir, accept=ACCEPTABLE)
    remove_tree(recovered)
    configuration = _configuration(empty_cluster) + settings_for_copies(read_control(copy))
    (copy / "postgresql.conf").write_text(configuration)
    _add_session_settings(directory, copy)


def _add_session_settings(directory: Path, copy: Path) -> None:
    """Put the inherited settings in a file, not on a command line, since a custom one may be a secret."""
    with (copy / "postgresql.conf").open("ab") as file:
        file.write(os.fsencode("\n" + settings_text(session_settings_of(directory))))


def _configuration(empty_cluster: Path) -> str:
    return (empty_cluster / "postgresql.conf").read_text()
