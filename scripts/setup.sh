# Sourced by scripts/pagelab and scripts/test. Makes sure of a compiler and of .venv; quick when both are there.

root=$(cd "$(dirname "$0")/.." && pwd)
venv=$root/.venv

system_packages="gcc libc6-dev make bison flex perl bzip2 patch git pkg-config ccache tzdata libicu-dev
    liblz4-dev libzstd-dev libssl-dev libxml2-dev libxslt1-dev uuid-dev libreadline-dev zlib1g-dev python3-venv"
test_packages="cmake meson ninja-build clang linux-perf valgrind iproute2 openssl procps pgbouncer zstd
    chromium chromium-driver fonts-dejavu-core shellcheck zsh fish groff-base debhelper dpkg-dev lintian mmdebstrap"
stock_packages="postgresql-15 systemd"

say() { echo "setup: $*" >&2; }

# Takes the packages to install; by default, those that a build needs.
install_system_packages() {
    command -v apt-get >/dev/null || return 0  # Elsewhere pagelab itself names what is missing.
    missing=
    for package in ${1:-$system_packages}; do
        dpkg-query -W -f '${Status}\n' "$package" 2>/dev/null | grep -q 'ok installed' || missing="$missing $package"
    done
    [ -n "$missing" ] || return 0

    as_root=
    if [ "$(id -u)" != 0 ]; then
        if command -v sudo >/dev/null && { sudo -n true 2>/dev/null || { [ -t 0 ] && sudo -v; }; }; then
            as_root=sudo
        else
            say "not root and no sudo, so going on without:$missing"
            return 0
        fi
    fi
    say "installing with apt${as_root:+ and sudo}:$missing"
    $as_root apt-get update -qq >&2 || say "some package lists could not be refreshed"
    $as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $missing >/dev/null ||
        say "apt could not install them; going on with what is here"
}

find_python() {
    for python in python3 python3.13 python3.12 python3.11; do
        "$python" -c 'import sys, ensurepip; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && return 0
    done
    say "pagelab needs Python 3.11 or later with its venv module (on Debian: apt-get install python3-venv)"
    exit 2
}

# Takes the extras to install, such as [dev], or nothing.
install_python_packages() {
    wanted="$root $(cat "$root/pyproject.toml" "$root/requirements.lock" | cksum)"
    stamp=$venv/installed$1
    [ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ] || return 0
    say "installing pagelab and its libraries into $venv"
    if ! "$venv/bin/python" -m pip --version >/dev/null 2>&1; then
        find_python
        "$python" -m venv --clear "$venv"
    fi
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check \
        --constraint "$root/requirements.lock" --editable "$root$1" >&2
    "$venv/bin/python" -m compileall -q "$root/src" >&2
    echo "$wanted" >"$stamp"
}
