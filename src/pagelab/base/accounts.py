"""The user that servers run as. PostgreSQL refuses to run as root, so root runs it as another user."""

import os
import pwd
import stat
from typing import Any, NamedTuple

from pagelab.errors import Refused

StrPath = str | os.PathLike[str]


class Account(NamedTuple):
    name: str
    uid: int
    gid: int
    home: str

    @property
    def is_borrowed(self) -> bool:
        """Tell whether this is another user than the one who runs pagelab."""
        return self.uid != os.geteuid()

    @property
    def groups(self) -> list[int]:
        return os.getgrouplist(self.name, self.gid)

    def environment(self, inherited: "dict[str, str]") -> dict[str, str]:
        if not self.is_borrowed:
            return inherited
        # The debug log is private to root, and a shim that this user runs would fail to open it.
        kept = {name: value for name, value in inherited.items() if name != "PAGELAB_LOG"}
        return kept | {"HOME": self.home, "USER": self.name, "LOGNAME": self.name}

    def subprocess_options(self) -> dict[str, Any]:
        """Return the keyword arguments that make `subprocess` run a program as this user."""
        return {"user": self.uid, "group": self.gid, "extra_groups": self.groups} if self.is_borrowed else {}

    def become(self) -> None:
        if self.is_borrowed:
            os.setgroups(self.groups)
            os.setgid(self.gid)
            os.setuid(self.uid)

    def give(self, path: StrPath) -> None:
        if self.is_borrowed:
            os.chown(path, self.uid, self.gid, follow_symlinks=False)

    def require_reach(self, path: StrPath, what: str, hint: str) -> None:
        """Refuse a path that this user cannot access, and name the directory that is in the way."""
        if self.is_borrowed and (obstacle := self.obstacle(path)):
            status = os.stat(obstacle)
            raise Refused(
                f'user "{self.name}" cannot reach {what} "{os.path.abspath(path)}"',
                detail=f'PostgreSQL does not run as root, so it would run as "{self.name}". But "{obstacle}" '
                f'belongs to "{_account(status.st_uid).name}" and has mode {stat.S_IMODE(status.st_mode):o}.',
                hint=hint,
            )

    def obstacle(self, path: StrPath) -> str | None:
        """Return the first directory on the way to `path`, itself included, that this user cannot enter."""
        real_uid, real_gid, groups = os.getuid(), os.getgid(), os.getgroups()
        # access() checks with the real user and group ids, so the kernel applies groups and ACLs for us.
        os.setgroups(self.groups)
        os.setresgid(self.gid, -1, -1)
        os.setresuid(self.uid, -1, -1)
        try:
            steps = [*_ancestors(os.path.abspath(path)), *_ancestors(os.path.realpath(path))]
            return next((step for step in filter(os.path.isdir, steps) if not os.access(step, os.X_OK)), None)
        finally:
            os.setresuid(real_uid, -1, -1)
            os.setresgid(real_gid, -1, -1)
            os.setgroups(groups)


def current_account() -> Account:
    return _account(os.geteuid())


def server_account(directory: StrPath | None = None) -> Account:
    """Return the caller. For root, return the owner of `directory`, or else postgres, or else nobody."""
    if os.geteuid() != 0:
        return current_account()
    if directory is not None and os.path.exists(directory):
        status = os.stat(directory)
        if status.st_uid != 0:
            return _account(status.st_uid, status.st_gid)
    for name in ("postgres", "nobody"):
        try:
            return _account(pwd.getpwnam(name).pw_uid)
        except KeyError:
            continue
    raise Refused(
        "there is no user to run PostgreSQL as",
        detail='It does not run as root, and this system has neither "postgres" nor "nobody".',
        hint="Add one: useradd --system postgres",
    )


def _account(uid: int, fallback_gid: int | None = None) -> Account:
    try:
        entry = pwd.getpwuid(uid)
    except KeyError:  # Containers often run as a user id that has no name.
        return Account(str(uid), uid, os.getegid() if fallback_gid is None else fallback_gid, "/")
    return Account(entry.pw_name, uid, entry.pw_gid, entry.pw_dir)


def _ancestors(path: str) -> list[str]:
    parent = os.path.dirname(path)
    return [path] if parent == path else [*_ancestors(parent), path]
