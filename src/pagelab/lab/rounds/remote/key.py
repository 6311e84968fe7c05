"""The key that the machines of a Dask cluster share.

It is one file, with a private key and a certificate that is its own authority. Both ends of every connection
must show that certificate, so whoever lacks the file can neither send work, nor answer it, nor listen in.
"""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pagelab.base.files import write_atomically
from pagelab.base.processes import last_lines, run_process
from pagelab.build import require_tools
from pagelab.errors import PagelabError, Refused

KEY_HINT = "Run `pagelab dask key` on one machine, and copy the file that it makes to the others."

_VALID_DAYS = 3650
_GROUP_AND_OTHERS = 0o077


def key_path() -> Path:
    return Path(os.environ.get("PAGELAB_DASK_KEY") or "~/.pagelab-dask.pem").expanduser().absolute()


def make_key() -> bool:
    """Make the key unless there is one, which other machines may share. Return whether it is new."""
    if key_path().exists():
        return False
    require_tools("openssl", purpose="make a key")
    command = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
    command += ["-subj", "/CN=pagelab", "-days", str(_VALID_DAYS), "-keyout", "-"]
    done = run_process(command, capture_output=True, text=True)
    if done.returncode != 0:
        raise PagelabError("openssl could not make a key", detail=last_lines(done.stderr))
    write_atomically(key_path(), done.stdout, mode=0o600)
    return True


def require_dask() -> None:
    if find_spec("distributed") is None:
        raise Refused("Dask is not installed", hint='Install pagelab with its "dask" extra, on every host.')


def security() -> Any:
    """Return Dask's settings for TLS with the key, in all three roles."""
    require_dask()
    from distributed import Security

    path = key_path()
    if not path.is_file():
        raise Refused(f'there is no key in "{path}"', hint=KEY_HINT)
    if path.stat().st_mode & _GROUP_AND_OTHERS:
        raise Refused(
            f'other users have access to the key in "{path}"',
            detail="Whoever has the key can run programs on every host.",
            hint="Give the file mode 600. If someone may have read it, replace it on every machine.",
        )
    files = {
        f"tls_{role}_{part}": str(path)
        for role in ("client", "scheduler", "worker")
        for part in ("cert", "key")
    }
    settings = Security(require_encryption=True, tls_ca_file=str(path), **files)
    try:
        settings.get_connection_args("client")
    except OSError as error:
        raise Refused(f'cannot use the key in "{path}"', detail=f"{error}.", hint=KEY_HINT) from None
    return settings
