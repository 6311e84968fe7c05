"""Locate pagelab's home, which holds the builds that clusters depend on, and its cache."""

import os


def home_directory() -> str:
    return _configured("PAGELAB_HOME") or _default("/var/lib", "XDG_DATA_HOME", "~/.local/share")


def cache_directory() -> str:
    if cache := _configured("PAGELAB_CACHE"):
        return cache
    if home_directory() != _default("/var/lib", "XDG_DATA_HOME", "~/.local/share"):
        return os.path.join(home_directory(), "cache")
    return _default("/var/cache", "XDG_CACHE_HOME", "~/.cache")


def _configured(variable: str) -> str:
    value = os.environ.get(variable)
    return os.path.abspath(os.path.expanduser(value)) if value else ""


def _default(system_parent: str, xdg_variable: str, user_parent: str) -> str:
    # Root's own directories are closed to the unprivileged user that runs its servers.
    if os.geteuid() == 0:
        return os.path.join(system_parent, "pagelab")
    return os.path.join(_configured(xdg_variable) or os.path.expanduser(user_parent), "pagelab")
