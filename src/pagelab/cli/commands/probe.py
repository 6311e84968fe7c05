"""`pagelab probe`."""

from pathlib import Path

from pagelab.cli.show import JsonFlag, show_json, show_tables
from pagelab.probe import probe_storage
from pagelab.report import probe_tables


def probe(path: Path, /, *, json: JsonFlag = False) -> None:
    """Find out whether a page write can be torn on this storage. Nothing is written.

    Args:
        path: A directory, a file or a block device. For a data directory, its tablespaces count too. For a
            configuration directory, the data directory that it names is probed.
    """
    found = probe_storage(path)
    if json:
        show_json(found)
    else:
        show_tables(probe_tables(found))
