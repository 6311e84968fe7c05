"""Find the compiler, tools and libraries. All that is missing is reported at once, but never installed."""

import os
import platform
import shutil
from collections.abc import Sequence
from dataclasses import dataclass

from pagelab.base.processes import run_process
from pagelab.errors import Refused

TIME_ZONES = "/usr/share/zoneinfo"

# These variables locate headers and libraries. CFLAGS and the like are dropped: flags come from the SPEC.
SEARCH_VARIABLES = ("PKG_CONFIG_PATH", "CPATH", "C_INCLUDE_PATH", "LIBRARY_PATH", "LD_LIBRARY_PATH")

_INSTALL_COMMANDS = {
    "debian": "apt-get install",
    "fedora": "dnf install",
    "rhel": "dnf install",
    "suse": "zypper install",
    "arch": "pacman -S",
    "alpine": "apk add",
}


@dataclass(frozen=True)
class Feature:
    """An optional library. It is found by its header or, where configure asks that, by pkg-config."""

    name: str
    configure_with: str
    macro: str  # Defined in pg_config.h by a build that has it.
    loss: str  # What a build without it cannot do.
    debian: str
    fedora: str
    header: str = ""
    pkg_config: str = ""
    configure_without: str = ""

    def meson_option(self, *, is_found: bool) -> str:
        """Return meson's option, which has the name of configure's."""
        name, _, choice = self.configure_with.removeprefix("--with-").partition("=")
        present, absent = (choice, "none") if choice else ("enabled", "disabled")
        return f"-D{name}={present if is_found else absent}"


FEATURES = (
    Feature("ICU", "--with-icu", "USE_ICU", "ICU collations, and clusters that use them",
            "libicu-dev", "libicu-devel", pkg_config="icu-i18n", configure_without="--without-icu"),
    Feature("lz4", "--with-lz4", "USE_LZ4", "lz4 compression, and values stored with it",
            "liblz4-dev", "lz4-devel", pkg_config="liblz4"),
    Feature("zstd", "--with-zstd", "USE_ZSTD", "zstd compression of WAL and backups",
            "libzstd-dev", "libzstd-devel", pkg_config="libzstd"),
    Feature("OpenSSL", "--with-ssl=openssl", "USE_OPENSSL", "TLS connections, pgcrypto and sslinfo",
            "libssl-dev", "openssl-devel", header="openssl/ssl.h"),
    Feature("libxml", "--with-libxml", "USE_LIBXML", "the xml type's functions and xml2",
            "libxml2-dev", "libxml2-devel", pkg_config="libxml-2.0"),
    Feature("libxslt", "--with-libxslt", "USE_LIBXSLT", "xslt_process in xml2",
            "libxslt1-dev", "libxslt-devel", pkg_config="libxslt"),
    Feature("uuid", "--with-uuid=e2fs", "HAVE_UUID_E2FS", "the uuid-ossp extension",
            "uuid-dev", "libuuid-devel", header="uuid/uuid.h"),
    Feature("readline", "--with-readline", "HAVE_LIBREADLINE", "line editing in psql",
            "libreadline-dev", "readline-devel", header="readline/readline.h",
            configure_without="--without-readline"),
    Feature("zlib", "--with-zlib", "HAVE_LIBZ", "gzip compression of dumps and backups",
            "zlib1g-dev", "zlib-devel", header="zlib.h", configure_without="--without-zlib"),
)  # fmt: skip


@dataclass(frozen=True)
class Toolchain:
    compiler: str
    version: str
    libraries: dict[str, str]  # The features found, with their versions where known.
    has_time_zones: bool

    @property
    def compiler_name(self) -> str:
        return os.path.basename(self.compiler)

    def configure_options(self) -> list[str]:
        options = [
            feature.configure_with if feature.name in self.libraries else feature.configure_without
            for feature in FEATURES
        ]
        zones = [f"--with-system-tzdata={TIME_ZONES}"] if self.has_time_zones else []
        return [*filter(None, options), *zones]

    def meson_options(self) -> list[str]:
        options = [feature.meson_option(is_found=feature.name in self.libraries) for feature in FEATURES]
        return options + ([f"-Dsystem_tzdata={TIME_ZONES}"] if self.has_time_zones else [])


class MissingTools(Refused):
    """Programs that the work needs are not installed."""


def build_environment() -> dict[str, str]:
    wanted = ("PATH", "HOME", "TMPDIR", *SEARCH_VARIABLES)
    kept = {name: value for name, value in os.environ.items() if name in wanted or name.startswith("CCACHE_")}
    return kept | {"LC_ALL": "C"}


def default_compiler() -> str:
    return next((name for name in ("gcc", "cc", "clang") if shutil.which(name)), "gcc")


def find_toolchain(cc: str, build_tools: Sequence[str]) -> Toolchain:
    compiler = cc or default_compiler()
    require_tools(compiler, *build_tools, "bison", "flex", "perl", purpose="build PostgreSQL")
    headers = "".join(
        f"#if __has_include(<{feature.header}>)\n{feature.name}\n#endif\n"
        for feature in FEATURES
        if feature.header
    )
    libraries = dict.fromkeys(_output([compiler, "-E", "-P", "-xc", "-"], headers).split(), "")
    for feature in FEATURES if shutil.which("pkg-config") else ():
        if feature.pkg_config and (version := _output(["pkg-config", "--modversion", feature.pkg_config])):
            libraries[feature.name] = version
    version = _output([compiler, "--version"]).partition("\n")[0]
    return Toolchain(compiler, version, libraries, os.path.exists(f"{TIME_ZONES}/UTC"))


def require_tools(*programs: str, purpose: str) -> None:
    if missing := [program for program in programs if not shutil.which(program)]:
        packages = [os.path.basename(program) for program in missing]
        if _system() == "debian" and "gcc" in packages:
            packages.append("libc6-dev")
        if _system() in ("debian", "fedora", "rhel"):
            packages = ["ninja-build" if package == "ninja" else package for package in packages]
        raise MissingTools(
            f"cannot {purpose} without {', '.join(missing)}",
            detail="Not found on PATH. Nothing was started.",
            hint=_install_line(packages),
        )


def describe_losses(features: list[str]) -> list[str]:
    """Return notices of what a build with only these features cannot do, and how to install the rest."""
    missing = [feature for feature in FEATURES if feature.name not in features]
    if not missing:
        return []
    names = [feature.debian if _system() == "debian" else feature.fedora for feature in missing]
    remedy = _install_line(["pkg-config", *names])
    return [
        *(f"This build has no {feature.name}, so it loses {feature.loss}." for feature in missing),
        remedy,
    ]


def _install_line(packages: list[str]) -> str:
    if command := _INSTALL_COMMANDS.get(_system()):
        sudo = "" if os.geteuid() == 0 else "sudo "
        return f"Install what is missing, then try again: {sudo}{command} {' '.join(packages)}"
    return f"Install your system's packages for {', '.join(packages)}, then try again."


def _system() -> str:
    try:
        release = platform.freedesktop_os_release()
    except OSError:
        return ""
    family = [release["ID"], *release.get("ID_LIKE", "").split()]
    return next((name for name in family if name in _INSTALL_COMMANDS), "")


def _output(command: list[str], stdin: str = "") -> str:
    done = run_process(command, input=stdin, capture_output=True, text=True, env=build_environment())
    return done.stdout.strip() if done.returncode == 0 else ""
