"""Ready-made releases from conda-forge, for comparisons that need no compiler."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

from pagelab.base.files import digest_of, make_public_directory, remove_tree
from pagelab.base.home import cache_directory
from pagelab.base.in_use import hold
from pagelab.base.processes import last_lines, run_process
from pagelab.build.compile.publish import describe, publish
from pagelab.build.spec import Spec
from pagelab.errors import PagelabError, Refused
from pagelab.progress import Notice, report_progress
from pagelab.registry.builds import STOCK_LINEAGE, Build, builds_directory


def stock_key(release: str) -> str:
    return digest_of([STOCK_LINEAGE, release])


def install_stock(spec: Spec, key: str) -> Build:
    """Install a release directly into the home, since conda packages record their prefix and cannot move."""
    if find_spec("rattler") is None:
        raise Refused("stock= needs the py-rattler package", hint='Install pagelab with its "stock" extra.')
    directory = make_public_directory(Path(builds_directory())) / f"stock-{spec.stock}-{key}"
    remove_tree(directory)
    hold(Path(cache_directory(), "conda"))
    report_progress(Notice(f"Fetching PostgreSQL {spec.stock} from conda-forge. This happens once."))
    # The installer gets its own process, because its threads outlive the call and it cannot be interrupted.
    done = run_process(
        [sys.executable, "-m", __name__, spec.stock, directory], capture_output=True, text=True, umask=0o022
    )
    if done.returncode != 0:
        remove_tree(directory)
        raise PagelabError(
            f"cannot get PostgreSQL {spec.stock} from conda-forge",
            detail=last_lines(done.stderr, 3),
            hint="Check the network and the release number.",
        )
    unknown: dict[str, object] = {"cpu": "", "cpu_flags": [], "patches": [], "objects": ""}
    origin = {"source": "conda-forge", "compiler": "conda-forge's"}
    return publish(describe(directory, key=key, lineage=STOCK_LINEAGE, spec=str(spec), **origin, **unknown))


async def _install(release: str, directory: Path) -> None:
    import rattler

    cache = Path(cache_directory()) / "conda"
    records = await rattler.solve(
        ["conda-forge"],
        [f"postgresql {release}.*"],
        gateway=rattler.Gateway(cache_dir=cache / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, directory, cache_dir=cache / "packages", show_progress=False)


if __name__ == "__main__":
    import asyncio

    try:
        asyncio.run(_install(sys.argv[1], Path(sys.argv[2])))
    except Exception as error:  # The installer has no common base class for its errors.
        sys.exit(str(error))
    os._exit(0)  # Its threads can crash the interpreter's own shutdown.
