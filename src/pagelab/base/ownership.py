"""Create files with the owner and the permissions of a cluster's other files."""

import os
from pathlib import Path
from typing import NamedTuple


class Ownership(NamedTuple):
    """The owner of a cluster's files, and the mode that says whether its group may read them."""

    uid: int
    gid: int
    directory_mode: int

    @property
    def file_mode(self) -> int:
        return self.directory_mode & 0o666

    def open_for_writing(self, path: str | Path) -> int:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            self.claim(descriptor, self.file_mode)
        except OSError:
            os.close(descriptor)
            raise
        return descriptor

    def write(self, path: Path, content: bytes) -> None:
        with open(self.open_for_writing(path), "wb") as file:
            file.write(content)
            file.truncate()

    def make_directory(self, path: Path) -> None:
        if not path.is_dir():
            self.make_directory(path.parent)
            path.mkdir(0o700)
            self.claim(path, self.directory_mode)

    def claim(self, file: int | Path, mode: int) -> None:
        status = os.stat(file)
        if (status.st_uid, status.st_gid) != (self.uid, self.gid):
            os.chown(file, self.uid, self.gid)
        if status.st_mode & 0o777 != mode:
            os.chmod(file, mode)
