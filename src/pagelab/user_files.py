"""Read the files that people write: whole, as any editor saves them, and only up to a limit."""

import codecs
import gzip
import zlib
from pathlib import Path

from pagelab.errors import Refused
from pagelab.units import MB, exact_size

MAX_TEXT_BYTES = 4 * MB
UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def read_user_bytes(path: Path, what: str, most_bytes: int) -> bytes:
    """A file that ends in .gz is unpacked, and the limit is for its content."""
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            raw = file.read(most_bytes + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise Refused(f'cannot unpack "{path}"', detail=f"{error}.", hint="Fetch it again.") from None
    except OSError as error:
        detail = f"{error.strerror}."
        raise Refused(f'cannot read {what} "{path}"', detail=detail, hint="Check the path.") from None
    if len(raw) > most_bytes:
        hint = "Check that it is the right file. A dump or other data goes in --setup, which has no limit."
        raise Refused(f'{what} "{path}" is larger than {exact_size(most_bytes)}', hint=hint)
    return raw


def read_user_text(path: Path, what: str, most_bytes: int = MAX_TEXT_BYTES) -> str:
    """With or without a byte order mark, and with any line ends."""
    raw = read_user_bytes(path, what, most_bytes)
    try:
        text = raw.decode("utf-16" if raw.startswith(UTF16_MARKS) else "utf-8").removeprefix("\ufeff")
        bad_position = raw.find(b"\0") if "\0" in text else None
    except UnicodeDecodeError as error:
        bad_position = error.start
    if bad_position is not None:
        line = raw.count(b"\n", 0, bad_position) + 1
        raise Refused(
            f'{what} "{path}" is not UTF-8 text',
            detail=f"Line {line} has the byte 0x{raw[bad_position]:02x}.",
            hint="Save the file as UTF-8.",
        )
    return text.replace("\r\n", "\n").replace("\r", "\n")
