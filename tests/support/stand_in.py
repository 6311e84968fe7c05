"""A git repository whose commits "build" in a moment, and yet give real servers.

Its Makefile installs a build that exists, with the lines of costs.conf as initdb's defaults. COST reports one
of them, so what a commit costs is known exactly and no clock is involved.
"""

import os

from support import output_of

COST = "SELECT current_setting('random_page_cost')::float AS cost"

MAKEFILE = """
prefix = $(DESTDIR)/usr/local/pgsql
real = $(shell cat origin)
programs = $(addprefix $(real)/bin/,postgres initdb pg_config pg_waldump)

world-bin:
\t@test ! -e broken || { echo 'broken.c:1: error: it is broken'; exit 1; }

install-world-bin:
\tmkdir -p $(prefix)/bin
\tln $(programs) $(prefix)/bin || cp -n $(programs) $(prefix)/bin
\tln -s $(real)/include $(prefix)
\tcp -rs $(real)/lib $(real)/share $(prefix)
\tcd $(prefix)/share && mv postgresql.conf.sample plain
\tcat $(prefix)/share/plain costs.conf >$(prefix)/share/postgresql.conf.sample
"""


class Repository:
    def __init__(self, directory, build):
        self.directory = directory
        (directory / "src/include").mkdir(parents=True)
        self.git("init", "--quiet", "--initial-branch=main")
        (directory / "configure").write_text(f"#!/bin/sh\nPACKAGE_VERSION='{build.version}'\n")
        (directory / "configure").chmod(0o755)
        (directory / "src/include/pg_config_manual.h").touch()
        self.cost = 100.0
        self.first = self.commit("Start", 0, Makefile=MAKEFILE, origin=build.directory)

    def git(self, *arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
        unconfigured = os.environ | {"GIT_CONFIG_GLOBAL": os.devnull}
        return output_of("git", *identity, *arguments, cwd=self.directory, env=unconfigured)

    def commit(self, subject, percent=0, **files):
        """A file whose content is None is removed."""
        self.cost *= 1 + percent / 100
        files = {"costs.conf": f"random_page_cost = {self.cost:.6g}\n", "news": f"{subject}\n"} | files
        for name, content in files.items():
            if content is None:
                (self.directory / name).unlink()
            else:
                (self.directory / name).write_text(content)
        self.git("add", "--all")
        self.git("commit", "--quiet", "--message", subject)
        return self.git("rev-parse", "HEAD")

    def fingerprint(self):
        return {path: path.stat().st_mtime_ns for path in self.directory.rglob("*")}
