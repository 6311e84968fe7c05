import os
import signal
import subprocess
import sys

import pytest

from pagelab.base.accounts import current_account, server_account
from pagelab.base.processes import run_process, run_program
from pagelab.errors import ServerFailed
from support import is_running, output_of, wait_until

PARENT = """
import signal, sys, time
from pagelab.base.accounts import server_account
from pagelab.base.processes import start_process
script = 'trap "echo asked to end; exit" TERM; echo $$; while :; do sleep 0.05; done'
death_signal = signal.Signals[sys.argv[1]]
start_process(["sh", "-c", script], account=server_account(), death_signal=death_signal, cwd="/")
time.sleep(600)
"""


@pytest.mark.parametrize(("death_signal", "last_words"), [("SIGKILL", ""), ("SIGTERM", "asked to end\n")])
def test_a_child_ends_when_pagelab_is_killed(death_signal, last_words):
    with subprocess.Popen(
        [sys.executable, "-c", PARENT, death_signal], stdout=subprocess.PIPE, text=True
    ) as parent:
        child = int(parent.stdout.readline())
        try:
            assert os.stat(f"/proc/{child}").st_uid == server_account().uid
            parent.kill()
            wait_until(lambda: not is_running(child))
        finally:
            parent.kill()
            if is_running(child):
                os.kill(child, signal.SIGKILL)
        assert parent.stdout.read() == last_words


def test_a_child_gets_its_cores_and_the_caller_keeps_its_own():
    cores = os.sched_getaffinity(0)
    command = [sys.executable, "-Sc", "import os; print(*os.sched_getaffinity(0))"]
    for given, expected in (({max(cores)}, {max(cores)}), ((), cores)):
        assert (
            set(map(int, run_process(command, cores=given, capture_output=True).stdout.split())) == expected
        )
        assert os.sched_getaffinity(0) == cores


def test_a_program_that_cannot_be_run_raises_as_subprocess_does(tmp_path):
    (tmp_path / "text").touch()
    for program, error in (
        ("no-such-program", FileNotFoundError),
        (tmp_path / "missing", FileNotFoundError),
        (tmp_path / "text", PermissionError),
    ):
        with pytest.raises(error) as raised:
            run_process([program])
        assert raised.value.filename == str(program)


def test_a_program_is_found_by_the_childs_directory_and_path(tmp_path):
    (tmp_path / "a=b").write_text('#!/bin/sh\necho "$@"\n')
    (tmp_path / "a=b").chmod(0o755)
    for program, options in (("./a=b", {"cwd": tmp_path}), ("a=b", {"env": {"PATH": str(tmp_path)}})):
        assert run_process([program, "--help", "$x"], capture_output=True, **options).stdout == b"--help $x\n"


def test_a_child_does_not_inherit_the_signals_that_a_background_job_ignores():
    code = (
        "from pagelab.base.processes import run_process; run_process(['grep', 'SigIgn', '/proc/self/status'])"
    )
    ignored = int(
        output_of("sh", "-c", 'trap "" INT QUIT; exec "$0" -c "$1"', sys.executable, code).split()[1], 16
    )
    assert ignored & (1 << signal.SIGINT - 1 | 1 << signal.SIGQUIT - 1) == 0


def test_a_failed_program_is_reported_with_its_message():
    with pytest.raises(ServerFailed, match="sh failed\ndetail: no good"):
        run_program(["sh", "-c", "echo no good >&2; exit 3"], current_account())
