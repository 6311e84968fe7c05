"""The connection to a Dask scheduler. All that a run asks of Dask is here."""

import logging
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from pagelab.errors import PagelabError, Refused
from pagelab.lab.rounds.remote.key import KEY_HINT, key_path, require_dask, security

RESUME_HINT = "Finished rounds are kept. Resume with `pagelab run` on the run's directory."
_ANSWER_SECONDS = 10

Future = Any  # This stands for Dask's Future, which has no type annotations.


class Scheduler:
    def __init__(self, address: str, client: Any) -> None:
        self.address, self._client = address, client

    def workers(self) -> list[str]:
        """Return the addresses of the workers that are connected now."""
        with self._reachable():
            return sorted(self._client.nthreads())

    def ask(self, worker: str, function: Callable[..., object], *arguments: object) -> object:
        """Call a function on a worker at once, past its queue. An exception is returned, and not raised."""
        with self._reachable():
            return self._client.run(function, *arguments, workers=[worker], on_error="return").get(worker)

    def start(self, worker: str, function: Callable[..., object], *arguments: object) -> Future:
        """Submit a task to this worker alone, with a new key so that Dask cannot reuse an earlier result."""
        with self._reachable():
            key = f"pagelab-round-{uuid.uuid4().hex}"
            return self._client.submit(function, *arguments, key=key, workers=[worker], retries=0)

    def result(self, future: Future) -> object:
        """Return the task's result, or None if it was lost."""
        with suppress(Exception):
            return future.result(timeout=_ANSWER_SECONDS)
        return None

    def abandon(self, future: Future) -> None:
        with suppress(PagelabError), self._reachable():
            future.cancel()

    @contextmanager
    def _reachable(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Dask has no family of errors for this.
            raise PagelabError(
                f'the connection to the Dask scheduler at "{self.address}" is lost',
                detail=f"{str(error).rstrip('.') or type(error).__name__}.",
                hint=RESUME_HINT,
            ) from None


@contextmanager
def connect(address: str) -> Iterator[Scheduler]:
    require_dask()
    hint = "Give the address that `pagelab dask scheduler` prints, like tls://HOST:8786."
    if not address.strip():
        raise Refused("--scheduler has no address", hint=hint)
    from distributed import Client, Security

    # A cluster that was set up without pagelab has its certificates in Dask's own configuration.
    uses_key = address.startswith("tls://") and (key_path().exists() or not Security().tls_ca_file)
    settings = security() if uses_key else None
    with quiet_dask():
        try:
            client = Client(address, timeout=_ANSWER_SECONDS, set_as_default=False, security=settings)
        except (OSError, RuntimeError, ValueError, TypeError, OverflowError) as error:
            if uses_key and "CERTIFICATE_VERIFY_FAILED" in f"{error} {error.__cause__}":
                raise Refused(
                    f'the scheduler at "{address}" does not accept the key in "{key_path()}"',
                    detail=f"It has another key, or one of the clocks is wrong: {error.__cause__ or error}.",
                    hint=KEY_HINT,
                ) from None
            raise Refused(
                f'no Dask scheduler answers at "{address}"', detail=f"{error}.", hint=hint
            ) from None
        try:
            yield Scheduler(address, client)
        finally:
            with suppress(OSError):
                client.close(timeout=_ANSWER_SECONDS)


@contextmanager
def quiet_dask() -> Iterator[None]:
    """Silence Dask, which logs a traceback for each lost connection. pagelab reports those itself."""
    # Dask gives the client's logger a level of its own.
    levels = {
        logger: logger.level for logger in map(logging.getLogger, ("distributed", "distributed.client"))
    }
    for logger in levels:
        logger.setLevel(logging.CRITICAL + 1)
    try:
        yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
