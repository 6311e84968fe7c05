"""Get the official tarball from Debian's source package. apt checks the signatures, using private state."""

import os
import platform
import re
import shutil
import subprocess
from functools import cached_property
from pathlib import Path

from pagelab.base.processes import clean_environment, last_lines, run_process
from pagelab.errors import PagelabError
from pagelab.progress import Step, report_progress

# Each Debian release carries one major, so other Debian releases are searched too.
_DEBIAN_SUITES = ("sid", "trixie", "bookworm")
_DEBIAN_KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")

# The system's hooks are cleared, because they would update the system's caches.
_PRIVATE_CONFIGURATION = """
#clear APT::Update::Pre-Invoke;
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
#clear APT::Default-Release;
Dir::Etc::SourceList "./sources.list";
Dir::Etc::SourceParts "./none";
Dir::State::Lists "./lists";
Dir::Cache "./cache";
"""


class DebianSources:
    description = "Debian's source package"

    def __init__(self, scratch: Path) -> None:
        self._directory = scratch / "apt"
        self._package_versions: dict[str, str] = {}  # Debian's version for each upstream version.

    def versions(self, major: str) -> list[str]:
        update_errors = self._update_errors
        shown = self._run_private("apt-cache", "showsrc", "--only-source", f"postgresql-{major}")
        found = re.findall(r"(?m)^Version: ((\d+\.\d+)-\S+)$", shown.stdout)
        if not found and not any((self._directory / "lists").glob("*Sources*")):
            raise PagelabError(f"apt could not fetch any list of source packages. {update_errors}")
        self._package_versions |= {upstream: debian for debian, upstream in found}
        return [upstream for _, upstream in found]

    def fetch(self, version: str) -> Path:
        report_progress(Step(f"Fetching PostgreSQL {version} with apt"))
        package = f"postgresql-{version.partition('.')[0]}"
        wanted = f"{package}={self._package_versions[version]}"
        done = self._run_private("apt-get", "source", "--download-only", "--only-source", wanted)
        tarballs = list(self._directory.glob(f"{package}_{version}.orig.tar.*[!c]"))  # [!c] skips .asc files.
        if done.returncode != 0 or not tarballs:
            raise PagelabError(f"cannot fetch {wanted}: {last_lines(done.stderr, 2)}")
        return tarballs[0]

    @cached_property
    def _update_errors(self) -> str:
        """Run `apt-get update` once, and return its error messages."""
        if not shutil.which("apt-get"):
            raise PagelabError("this system has no apt-get")
        report_progress(Step("Reading apt's source lists"))
        for name in ("lists/partial", "cache", "none"):
            (self._directory / name).mkdir(parents=True, exist_ok=True)
        (self._directory / "apt.conf").write_text(_PRIVATE_CONFIGURATION)
        (self._directory / "sources.list").write_text("".join(self._source_lines()))
        # The exit status is ignored, since a suite that the mirror lacks must not block the others.
        return last_lines(self._run_private("apt-get", "update").stderr, 2)

    def _source_lines(self) -> list[str]:
        release = platform.freedesktop_os_release()
        codename = release.get("UBUNTU_CODENAME") or release.get("VERSION_CODENAME", "")
        suites = (codename, "stable", "testing", "unstable", "sid")
        uris = self._run("apt-get", "update", "--print-uris").stdout
        configured = re.findall(r"(?m)^'(\S+)/dists/([^/]+)/InRelease'", uris)
        archives = [(uri, suite) for uri, suite in configured if suite.removesuffix("-security") in suites]
        archives += [(uri, suite) for uri, suite in configured if suite == f"{codename}-updates"]
        options = ""
        if release["ID"] == "debian" and _DEBIAN_KEYRING.exists():
            options = f"[signed-by={_DEBIAN_KEYRING}] "
            mirrors = [uri for uri, suite in archives if suite in suites]
            mirror = [uri for uri in mirrors if uri.endswith("/debian")][:1] or mirrors[:1]
            archives += [(uri, suite) for uri in mirror for suite in _DEBIAN_SUITES]
        return [f"deb-src {options}{uri} {suite} main\n" for uri, suite in dict.fromkeys(archives)]

    def _run_private(self, program: str, *arguments: str) -> subprocess.CompletedProcess[str]:
        return self._run(program, "-c", os.fspath(self._directory / "apt.conf"), *arguments)

    def _run(self, *command: str) -> subprocess.CompletedProcess[str]:
        return run_process(
            command, cwd=self._directory, capture_output=True, text=True, env=clean_environment()
        )
