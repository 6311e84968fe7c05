"""Links in the home that follow minor updates, for a program that starts a server without pagelab."""

import os
from pathlib import Path

from pagelab.base.files import digest_of, make_public_directory, sync_directory
from pagelab.base.home import home_directory
from pagelab.base.units import short_size
from pagelab.registry.builds import Build, list_builds
from pagelab.registry.clusters import Needs


def links_directory() -> Path:
    return Path(home_directory(), "current")


def lasting_bindir(build: Build) -> Path:
    """Return a path to the programs that this build's clusters would be given, now and after an update."""
    kind = digest_of([build.format, build.lineage, build.features])
    link = (
        make_public_directory(links_directory())
        / f"{build.major}-{short_size(build.format.block_size)}-{kind}"
    )
    _point(link, _successor(build, list_builds()) or build)
    return link / "bin"


def advance_links(leaving: Build | None = None) -> None:
    """Point each link at the build that is now preferred. No link keeps a build that is `leaving`."""
    builds = {build.name: build for build in list_builds()}
    staying = [build for build in builds.values() if build != leaving]
    for link in links_directory().glob("[!.]*"):
        if link.is_symlink() and (current := builds.get(link.readlink().name)):
            if successor := _successor(current, staying):
                _point(link, successor)
            elif current == leaving:
                link.unlink()


def _successor(build: Build, builds: list[Build]) -> Build | None:
    needs = Needs(build.format, build.lineage, features=tuple(build.features))
    return next(filter(needs.are_met_by, builds), None)


def _point(link: Path, build: Build) -> None:
    target = Path("../builds", build.name)
    if not link.is_symlink() or link.readlink() != target:
        partial = link.with_name(f".{link.name}.{os.urandom(4).hex()}")
        partial.symlink_to(target)
        partial.replace(link)
        sync_directory(link.parent)
