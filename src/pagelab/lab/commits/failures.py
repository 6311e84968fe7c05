"""The errors for which a commit is skipped."""

from pathlib import Path

from pagelab.base.files import free_bytes
from pagelab.base.home import cache_directory, home_directory
from pagelab.base.units import GB
from pagelab.errors import BuildFailed, PagelabError, Refused, ServerFailed

COMMIT_FAILURES = (BuildFailed, Refused, ServerFailed)

_ROOM_FOR_A_BUILD_BYTES = 1 * GB


def reason_to_skip(error: PagelabError) -> str:
    """Return an error's message and likeliest cause. A full disk is no commit's fault, and is raised."""
    places = Path(cache_directory()), Path(home_directory())
    if min(map(free_bytes, places)) < _ROOM_FOR_A_BUILD_BYTES:
        raise PagelabError(
            f"{error.message}, and the disk is nearly full",
            hint="Free some space, then resume with `pagelab run` on the run's directory.",
        ) from None
    lines = error.detail.strip().splitlines()
    cause = next((line for line in lines if "error" in line.lower()), lines[-1] if lines else "")
    return f"{error.message}\n{cause}".strip()
