"""Read users' files, however they were compressed and whichever editor saved them."""

import io
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import lz4.frame
import webencodings
from xopen import xopen

from pagelab.base.units import MB, exact_size
from pagelab.errors import Refused

MAX_TEXT_BYTES = 4 * MB
PZSTD_HINT = "A file from pzstd starts with a skippable frame and is not recognized; unpack it with zstd -d."

_LZ4_MAGIC = b"\x04\x22\x4d\x18"  # pg_dump writes LZ4, which is the one format here that xopen lacks.


def read_chunks(path: Path, what: str) -> Iterator[bytes]:
    """Yield the file's content, decompressed. The file is opened once, so it may be a pipe."""
    try:
        # A file object without a name makes xopen go by the content, which is right more often than a suffix.
        with (
            open(os.open(path, os.O_RDONLY), "rb") as raw,
            lz4.frame.open(raw) if raw.peek().startswith(_LZ4_MAGIC) else xopen(raw, "rb", threads=0) as file,
        ):
            while chunk := file.read(MB):
                yield chunk
    except Exception as error:  # Each decompressor has exceptions of its own, with no common base.
        if isinstance(error, OSError) and error.strerror:
            detail = f"{error.strerror}."
            raise Refused(f'cannot read {what} "{path}"', detail=detail, hint="Check the path.") from None
        hint = "It is damaged or incomplete. Copy or make it again."
        raise Refused(f'cannot decompress {what} "{path}"', detail=f"{error}.", hint=hint) from None


def open_user_file(path: Path, what: str) -> IO[bytes]:
    """Open the decompressed content as a file that can be read once, from start to end."""
    return io.BufferedReader(_Chunks(read_chunks(path, what)))


def user_lines(path: Path, what: str) -> IO[str]:
    """Open a text file of any size. Bytes that are not UTF-8 survive as surrogates, and line ends stay."""
    content = io.BufferedReader(_Chunks(as_utf8(read_chunks(path, what), f'{what} "{path}"')))
    return io.TextIOWrapper(content, "utf-8", "surrogateescape", newline="\n")


class _Chunks(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._rest = filter(None, chunks), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, target: Any) -> int:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        count = min(len(target), len(self._rest))
        target[:count], self._rest = self._rest[:count], self._rest[count:]
        return count


def as_utf8(chunks: Iterable[bytes], subject: str) -> Iterator[bytes]:
    """Recode text that starts with a byte order mark. Anything else passes through byte for byte."""
    try:
        for text in webencodings.iter_decode(chunks, "utf-8", "surrogateescape")[0]:
            yield text.encode(errors="surrogateescape")
    except UnicodeDecodeError as error:
        detail = f"It starts as UTF-16, but cannot be read as that: {error.reason}."
        raise Refused(f"{subject} is not valid text", detail=detail, hint="Save it as UTF-8.") from None


def read_user_bytes(path: Path, what: str, most_bytes: int) -> bytes:
    """Return the whole content. The limit applies after decompression."""
    content = bytearray()
    for chunk in read_chunks(path, what):
        content += chunk
        if len(content) > most_bytes:
            hint = "Check that it is the right file. A dump belongs in --setup, which has no size limit."
            raise Refused(f'{what} "{path}" is larger than {exact_size(most_bytes)}', hint=hint)
    return bytes(content)


def read_user_text(path: Path, what: str, most_bytes: int = MAX_TEXT_BYTES) -> str:
    """Return the text of a UTF-8 file, or of one with a byte order mark, with Unix line ends."""
    try:
        text: str = webencodings.decode(read_user_bytes(path, what, most_bytes), "utf-8", "strict")[0]
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise _not_text(path, what, line, error.object[error.start]) from None
    if "\0" in text:
        raise _not_text(path, what, text.count("\n", 0, text.index("\0")) + 1, 0)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _not_text(path: Path, what: str, line: int, byte: int) -> Refused:
    return Refused(
        f'{what} "{path}" is not UTF-8 text',
        detail=f"Line {line} has the byte 0x{byte:02x}.",
        hint="Save the file as UTF-8." + (f" {PZSTD_HINT}" if line == 1 else ""),
    )
