"""Get upstream's tarball from Debian's source package. apt checks the signatures, using private state."""

import os
import platform
import re
import shutil
import subprocess
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from pagelab.base.files import file_sha256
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


class SourcePackage(NamedTuple):
    name: str
    version: str  # Debian's version, such as 3.6.4+dfsg-2.
    binaries: list[str]
    tarball: str
    sha256: str

    @property
    def upstream_version(self) -> str:
        return re.sub(r"^\d+:|[+~.](dfsg|ds|repack).*|-[^-]*$", "", self.version)


def parse_packages(index: str, wanted: str = "") -> list[SourcePackage]:
    """Read a Sources file. Keep the packages whose entry matches the pattern `wanted`."""
    packages = []
    for entry in filter(re.compile(wanted).search, index.split("\n\n")):
        fields = dict(re.findall(r"(?m)^([\w-]+):(.*(?:\n .*)*)", entry))
        files = re.findall(r"(\w{64}) \d+ ([^\s/]+\.tar\.\w+)(?!\S)", fields.get("Checksums-Sha256", ""))
        upstream = [(name, sha256) for sha256, name in files if not re.search(r"\.debian\.|\.orig-", name)]
        if upstream:
            binaries = fields.get("Binary", "").replace(",", " ").split()
            name, version = fields["Package"].strip(), fields["Version"].strip()
            packages.append(SourcePackage(name, version, binaries, *upstream[0]))
    return packages


class DebianSources:
    description = "Debian's source package"

    def __init__(self, scratch: Path) -> None:
        self._archive = DebianArchive(scratch)
        self._packages: dict[str, SourcePackage] = {}

    def versions(self, major: str) -> list[str]:
        found = {
            package.upstream_version: package
            for package in self._archive.named(f"postgresql-{major}")
            if re.fullmatch(r"\d+\.\d+", package.upstream_version)
        }
        self._packages |= found
        return list(found)

    def fetch(self, version: str) -> Path:
        report_progress(Step(f"Fetching PostgreSQL {version} with apt"))
        return self._archive.fetch(self._packages[version])


class DebianArchive:
    """The source packages of the machine's own mirror."""

    def __init__(self, scratch: Path) -> None:
        self._directory = scratch / "apt"

    def named(self, name: str) -> list[SourcePackage]:
        self._lists()
        return parse_packages(self._run_private("apt-cache", "showsrc", "--only-source", name).stdout)

    def matching(self, pattern: str) -> list[SourcePackage]:
        texts = (self._run("/usr/lib/apt/apt-helper", "cat-file", str(path)).stdout for path in self._lists())
        return [package for text in texts for package in parse_packages(text, pattern)]

    def fetch(self, package: SourcePackage) -> Path:
        """Return upstream's tarball. Debian's own files are not needed, so the mirror may lack them."""
        wanted = f"{package.name}={package.version}"
        done = self._run_private("apt-get", "source", "--download-only", "--only-source", wanted)
        tarball = self._directory / package.tarball
        if not tarball.exists() or file_sha256(tarball) != package.sha256:
            errors = [
                line for line in done.stderr.splitlines() if ".tar." in line and ".debian.tar" not in line
            ]
            raise PagelabError(
                f"cannot fetch {wanted}: {errors[-1] if errors else last_lines(done.stderr, 2)}"
            )
        return tarball

    def _lists(self) -> list[Path]:
        update_errors = self._update_errors
        if not (lists := sorted((self._directory / "lists").glob("*Sources*"))):
            raise PagelabError(f"apt could not fetch any list of source packages. {update_errors}")
        return lists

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
