"""`pagelab dask`."""

import shlex
import sys

from cyclopts import App

from pagelab.cli.show import progress_display, show_text
from pagelab.lab import key_path, make_key

app = App(name="dask", help="Set up machines that run measurements for --scheduler, secured by TLS.")


@app.command
def key() -> None:
    """Create the TLS key that the scheduler, its workers and your machine share, unless it exists."""
    state = "Made a key in" if make_key() else "There is already a key in"
    copy = shlex.join(["scp", str(key_path()), "HOST:.pagelab-dask.pem"])
    show_text(f"{state} {key_path()}. Copy it to the scheduler and to each host:\n\n  {copy}")


@app.command
def scheduler(*, host: str = "127.0.0.1", port: int = 8786) -> None:
    """Run the scheduler until it is interrupted.

    Args:
        host: The address at which the other machines reach this one; by default only this machine can.
        port: The port to listen on, 8786 by default; 0 takes any free one.
    """
    from pagelab.lab import run_scheduler

    def announce(address: str) -> None:
        show_text(f"The scheduler is at {address}. On each host, run:\n\n  pagelab dask worker {address}")
        sys.stdout.flush()

    run_scheduler(host, port, announce)


@app.command
def worker(address: str, /, *, host: str | None = None, port: int = 0) -> None:
    """Run measurements on this machine until the scheduler ends.

    Args:
        address: The scheduler's address, such as tls://10.0.0.1:8786.
        host: The address at which the scheduler reaches this machine; by default that of the route to it.
        port: The port to listen on; by default any free one.
    """
    from pagelab.lab import run_worker

    with progress_display():
        run_worker(address, host, port)
