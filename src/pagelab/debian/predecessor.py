"""What a converted cluster takes over from the files that Debian kept for the old one."""

import re
import stat
from dataclasses import dataclass
from pathlib import Path

from pagelab.debian.clusters import is_started_at_boot
from pagelab.pgdata.config_files import read_settings
from pagelab.progress import Notice, report_progress

# The new cluster has a server of its own, and sizes in blocks among that server's options would be wrong.
_OF_THE_OLD_SERVER = re.compile(r"""(?<!\S)(?:-[po]\s*|--options[=\s]+)(?:"[^"]*"|'[^']*'|\S+)""")


@dataclass(frozen=True)
class Predecessor:
    configuration: Path | None = None  # The directory of its postgresql.conf, which need not be Debian's.
    private_lines: frozenset[str] = frozenset()

    @property
    def starts_at_boot(self) -> bool:
        return self.configuration is None or is_started_at_boot(self.configuration)

    def environment_file(self) -> Path | None:
        path = self._debians_file("environment")
        if path and not path.stat().st_mode & stat.S_IROTH:
            report_progress(Notice(f'"{path}" is private, and was not copied to the new cluster.'))
            return None
        return path

    def pg_ctl_options(self) -> list[str]:
        path = self._debians_file("pg_ctl.conf")
        options = read_settings(path).get("pg_ctl_options", "") if path else ""
        if any(not found.startswith("-p") for found in _OF_THE_OLD_SERVER.findall(options)):
            report_progress(
                Notice(
                    f'The -o in "{path}" was not copied. '
                    "What the old server was last started with is in the new postgresql.conf."
                )
            )
        return _OF_THE_OLD_SERVER.sub("", options).split()

    def _debians_file(self, name: str) -> Path | None:
        if self.configuration is None or not (self.configuration / "start.conf").exists():
            return None
        return self.configuration / name if (self.configuration / name).is_file() else None
