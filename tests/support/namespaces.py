"""Places where Debian's cluster tools can be run without touching this machine's own clusters."""

import subprocess
from contextlib import contextmanager

import pytest

from support import IS_ROOT, PAGELAB

# Only Debian's PostgreSQL 15 is installed here, no cluster exists, and systemd is out of sight.
_PRIVATE_DEBIAN = """
    mkdir "$1/stock" && mount --bind -o ro /usr/lib/postgresql/15 "$1/stock"
    for place in /usr/lib/postgresql /etc/postgresql /var/lib/postgresql /var/log/postgresql /run \
            /etc/apt/apt.conf.d; do
        mount -t tmpfs -o mode=755 none $place
    done
    mkdir /usr/lib/postgresql/15 && mount --bind -o ro "$1/stock" /usr/lib/postgresql/15
    install -d -m 2775 -o postgres -g postgres /run/postgresql /etc/postgresql /var/lib/postgresql
    install -d -m 1775 -g postgres /var/log/postgresql
"""


class Machine:
    def __init__(self, prefix):
        self.prefix = prefix

    def run(self, *command, status=0, user=None):
        """Return all that the command printed."""
        as_user = ["setpriv", f"--reuid={user}", "--regid=nogroup", "--clear-groups"] if user else []
        if user == "postgres":
            as_user = ["runuser", "-u", user, "--"]
        words = [*self.prefix, "env", "-C", "/", "LC_ALL=C.UTF-8", *as_user, *map(str, command)]
        done = subprocess.run(words, capture_output=True, text=True, stdin=subprocess.DEVNULL)
        assert "Traceback" not in done.stderr, done.stderr
        assert done.returncode == status, done.stdout + done.stderr
        return (done.stdout + done.stderr if status else done.stdout).strip()

    def pagelab(self, *arguments, **options):
        return self.run(PAGELAB, *arguments, **options)

    def sql(self, cluster, statement):
        return self.run("psql", "--cluster", cluster, "-XAtc", statement, user="postgres")

    def statuses(self):
        rows = [line.split() for line in self.run("pg_lsclusters", "-h").splitlines()]
        return {f"{row[0]}/{row[1]}": row[3] for row in rows}

    def server_program(self, cluster):
        pid = self.run("cat", f"/run/postgresql/{cluster.replace('/', '-')}.pid")
        return self.run("readlink", f"/proc/{pid}/exe")


@contextmanager
def namespace(setup, place, *options):
    """Yield the id of a process in new namespaces, which last until the block ends."""
    if not IS_ROOT or subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("needs root, and the right to make a mount namespace")
    command = [
        "unshare",
        "--mount",
        *options,
        "bash",
        "-ec",
        f"{setup}\necho ready; read || true",
        "-",
        place,
    ]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as holder:
        assert holder.stdout.readline() == "ready\n"
        yield holder.pid


@contextmanager
def private_debian(scratch):
    with namespace(_PRIVATE_DEBIAN, scratch) as pid:
        machine = Machine(["nsenter", f"--mount=/proc/{pid}/ns/mnt"])
        try:
            yield machine
        finally:
            stop = 'for file in /run/postgresql/*.pid; do kill -QUIT "$(cat "$file")"; done; true'
            machine.run("sh", "-c", stop)
