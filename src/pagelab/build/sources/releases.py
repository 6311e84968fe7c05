"""Decide which release a SPEC means, and get its tarball.

The answer is remembered in the home, so that a command means the same tomorrow and needs no network.
`pagelab builds add --update` asks again.
"""

from pathlib import Path

from pagelab.base.files import make_public_directory, write_json
from pagelab.base.home import cache_directory, home_directory
from pagelab.base.in_use import hold
from pagelab.base.scratch import locked, scratch_directory
from pagelab.build.sources.providers import Provider, configured_providers
from pagelab.errors import PagelabError
from pagelab.pgdata.majors import READABLE_MAJORS
from pagelab.progress import Notice, report_progress
from pagelab.registry.builds import read_record

_RECORD_VERSION = 1
_NEWEST = "newest"


def choose_release(wanted: str, *, update: bool = False) -> str:
    """Return the release for a version or a major, or for "" the newest available in the table of majors."""
    if "." in wanted:
        return wanted
    if not update and (version := _remembered().get(wanted or _NEWEST)):
        return version
    with locked(_directory() / "lock"):
        majors = [wanted] if wanted else [str(major) for major in reversed(READABLE_MAJORS)]
        version = _fetch_newest(majors, accepts_older=not update)
        chosen = _remembered()
        major = version.partition(".")[0]
        version = chosen[major] = max(version, chosen.get(major, version), key=_as_numbers)
        if not wanted or chosen.get(_NEWEST, "").startswith(f"{major}."):
            chosen[_NEWEST] = version
        make_public_directory(_record_path().parent)
        write_json(_record_path(), {"format_version": _RECORD_VERSION, **chosen})
    if not wanted:
        report_progress(Notice(f"Using PostgreSQL {version}, the newest supported release available."))
    return version


def release_tarball(version: str) -> Path:
    hold(_tarball_path(version))
    with locked(_directory() / "lock"):
        if not _tarball_path(version).exists():
            _fetch_newest([version])
    return _tarball_path(version)


def _fetch_newest(wanted: list[str], *, accepts_older: bool = True) -> str:
    """Fetch the newest release of the first wanted version or major that is available, and return its number.

    With `accepts_older`, an older release may replace one that is listed but cannot be fetched.
    """
    failures: list[str] = []
    newest_seen: list[int] = []
    with scratch_directory(_directory()) as scratch:
        providers = configured_providers(scratch)
        for prefix in wanted:
            for provider in list(providers):
                try:
                    listed = provider.versions(prefix.partition(".")[0])
                except PagelabError as error:
                    failures.append(f"{provider.description}: {error.message}")
                    providers.remove(provider)
                    continue
                offered = {version for version in listed if f"{version}.".startswith(f"{prefix}.")}
                if offered and not accepts_older:
                    newest_seen = max(newest_seen, *map(_as_numbers, offered))
                    offered = {version for version in offered if _as_numbers(version) == newest_seen}
                if not offered:
                    missing = ".".join(map(str, newest_seen)) or prefix
                    failures.append(f"{provider.description}: it does not offer {missing}")
                elif version := _fetch_from(provider, offered, failures):
                    return version
    raise PagelabError(
        f"cannot get the source of PostgreSQL {' or '.join(wanted)}",
        detail="\n".join(failures),
        hint="Check the network and PAGELAB_SOURCES, or put source=TARBALL in the SPEC.",
    )


def _fetch_from(provider: Provider, offered: set[str], failures: list[str]) -> str | None:
    # An index can list a release before the mirror has it, so the previous minor release is tried too.
    for version in sorted(offered, key=_as_numbers, reverse=True)[:2]:
        hold(_tarball_path(version))
        try:
            if not _tarball_path(version).exists():
                provider.fetch(version).rename(_tarball_path(version))
                report_progress(Notice(f"Got PostgreSQL {version} from {provider.description}."))
        except PagelabError as error:
            failures.append(f"{provider.description}: {error.message}")
            report_progress(Notice(f"Could not get PostgreSQL {version} from {failures[-1]}"))
        else:
            return version
    return None


def _remembered() -> dict[str, str]:
    return read_record(str(_record_path()), _RECORD_VERSION, "Delete it; it will be made again.") or {}


def _as_numbers(version: str) -> list[int]:
    return [int(part) for part in version.split(".")]


def _record_path() -> Path:
    return Path(home_directory()) / "releases.json"


def _tarball_path(version: str) -> Path:
    return _directory() / f"postgresql-{version}.tarball"


def _directory() -> Path:
    return Path(cache_directory()) / "sources"
