"""Run perf. It samples on a timer and unwinds with DWARF: no hardware counters, no frame pointers.

Copying a stack is expensive, so two timers run. A fast one records only the instruction, to rank the
functions. A slow one records the stack, for the flame graphs.
"""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from pagelab.base.processes import Command, clean_environment, last_lines, run_process, start_process
from pagelab.base.units import KB
from pagelab.errors import PagelabError

INSTRUCTION_EVENT, STACK_EVENT = "instruction", "stack"

# Both are prime, so that neither keeps step with the other or with the kernel's tick.
_INSTRUCTION_PERIOD_SECONDS, _STACK_PERIOD_SECONDS = 199e-6, 1009e-6
_STACK_BYTES = 32 * KB
_MOST_STACKS_IN_A_FILE = 4000
_SETTINGS = Path("/proc/sys/kernel")
_PARANOIA_THAT_HIDES_THE_KERNEL = 2
_INSTALL_HINT = (
    "Install linux-perf (Debian), linux-tools-$(uname -r) (Ubuntu) or perf (Fedora, RHEL, SUSE, Arch)."
)


class PerfUnavailable(PagelabError):
    """perf cannot record a profile. The verdicts are not affected."""


@dataclass(frozen=True)
class Sampler:
    sees_kernel: bool
    cores: Collection[int]
    slowdown: float = 1  # The periods of both timers are multiplied by this.

    @property
    def instruction_seconds(self) -> float:
        return _INSTRUCTION_PERIOD_SECONDS * self.slowdown

    @property
    def stack_seconds(self) -> float:
        return _STACK_PERIOD_SECONDS * self.slowdown

    def command(self, output: Path) -> list[str]:
        timers = (
            f"period={self.instruction_seconds * 1e9:.0f},call-graph=no,name={INSTRUCTION_EVENT}",
            f"period={self.stack_seconds * 1e9:.0f},name={STACK_EVENT}",
        )
        return [
            *("perf", "record", f"--output={output}", "--no-buildid", "--no-buildid-cache", "--no-bpf-event"),
            *("--clockid=CLOCK_REALTIME", f"--call-graph=dwarf,{_STACK_BYTES}"),
            *(f"--event=cpu-clock/{timer}/" for timer in timers),
            *([] if self.sees_kernel else ["--all-user", "--user-callchains"]),
            *(["--mmap-pages=2M"] if self.sees_kernel and os.geteuid() == 0 else []),
        ]

    @contextmanager
    def recording(self, pids: Collection[int], output: Path) -> Iterator[None]:
        """Sample these processes and their new children during the block."""
        # perf starts its command once it is sampling, and stops when the command ends. So an echo from `cat`
        # shows that sampling has begun, and the end of its input stops perf, even if this process is killed.
        command = [*self.command(output), f"--pid={','.join(map(str, pids))}", "--", "cat"]
        with tempfile.TemporaryFile("w+", errors="replace") as stderr:
            with start_process(
                command,
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                env=_environment(),
                start_new_session=True,
                cores=self.cores,
            ) as perf:
                assert perf.stdin is not None
                assert perf.stdout is not None
                with suppress(BrokenPipeError):
                    perf.stdin.write(b"\n")
                if has_started := bool(perf.stdout.read(1)):
                    yield
                perf.communicate()
            if perf.returncode != 0 or not has_started:
                stderr.seek(0)
                raise _failure(stderr.read())


def choose_sampler(cpu_seconds: float = 0) -> Sampler:
    """Sample the kernel too if that is allowed, at a rate that keeps a recording of `cpu_seconds` small."""
    if not shutil.which("perf"):
        raise PerfUnavailable("there is no profile, because perf is not installed", hint=_INSTALL_HINT)
    slowdown = max(1, cpu_seconds / _STACK_PERIOD_SECONDS / _MOST_STACKS_IN_A_FILE)
    if highest_rate := _kernel_setting("perf_event_max_sample_rate"):
        # Near that rate, the kernel would drop samples silently.
        slowdown = max(slowdown, 2 / highest_rate / _INSTRUCTION_PERIOD_SECONDS)
    with tempfile.TemporaryDirectory() as directory:
        for sees_kernel in (True, False):
            sampler = Sampler(sees_kernel, os.sched_getaffinity(0), slowdown)
            trial = run_tool([*sampler.command(Path(directory, "perf.data")), "--", "true"])
            # Some versions leave the kernel out by themselves, and say so.
            if trial.returncode == 0 and not (sees_kernel and "exclud" in trial.stderr):
                return sampler
    raise _failure(trial.stderr)


def read_recording(path: Path) -> Iterator[str]:
    """Yield the lines of `perf script`. The programs that were sampled must still be in place."""
    command = ["perf", "script", f"--input={path}", "--fields=pid,time,event,ip,sym,symoff,dso"]
    with tempfile.TemporaryFile("w+", errors="replace") as stderr:
        with start_process(
            [*command, "--no-inline", "--show-task-events", "--show-lost-events"],
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
            env=_environment(),
        ) as perf:
            assert perf.stdout is not None
            yield from perf.stdout
        if perf.returncode != 0:
            stderr.seek(0)
            raise _failure(stderr.read())


def run_tool(command: Command) -> subprocess.CompletedProcess[str]:
    return run_process(command, capture_output=True, text=True, env=_environment())


def _environment() -> dict[str, str]:
    """Return an environment that ignores the user's perf configuration and downloads no debug data."""
    return clean_environment() | {"PERF_CONFIG": os.devnull, "DEBUGINFOD_URLS": ""}


def _failure(stderr: str) -> PerfUnavailable:
    if "not found for kernel" in stderr:  # Ubuntu's perf is a script that looks for the real one.
        return PerfUnavailable(
            "there is no profile, because perf is not installed for this kernel", hint=_INSTALL_HINT
        )
    if not any(words in stderr for words in ("perf_event_paranoid", "No permission", "not permitted")):
        return PerfUnavailable(
            "there is no profile, because perf failed",
            detail=last_lines(stderr, 4) or "It gave no reason.",
            hint="Check the free disk space, and that `perf record -e cpu-clock -g true` works.",
        )
    paranoia = _kernel_setting("perf_event_paranoid")
    if paranoia > _PARANOIA_THAT_HIDES_THE_KERNEL and os.geteuid() != 0:
        detail = f"kernel.perf_event_paranoid is {paranoia}."
        hint = "Allow it with `sudo sysctl kernel.perf_event_paranoid=1`."
    else:
        detail = "The kernel refuses perf_event_open, as it does under a container's default rules."
        hint = "Start the container with --cap-add PERFMON --cap-add SYS_PTRACE, or run on the host."
    return PerfUnavailable("there is no profile, because perf is forbidden here", detail=detail, hint=hint)


def _kernel_setting(name: str) -> int:
    with suppress(OSError, ValueError):
        return int((_SETTINGS / name).read_text())
    return 0
