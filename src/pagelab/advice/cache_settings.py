"""Give the copies of a cluster the cache that it has itself, as far as this machine has the memory."""

from collections.abc import Mapping, Sequence

from pagelab.advice.candidates import BlockSizes
from pagelab.base.units import MB, exact_size, format_size, parse_size
from pagelab.lab import SMALLEST_DIRECT_IO_BLOCK, available_memory_bytes, cache_bytes
from pagelab.pgdata.control import Control
from pagelab.pgdata.majors import major_version

_USUAL_SHARED_BUFFERS = "128MB"
_SHARE_OF_THE_MACHINE = 0.5  # The servers of all sides run at once.


def cache_settings(
    control: Control,
    own: Mapping[str, str],
    memory: str | None,
    data_bytes: int,
    sizes: Sequence[BlockSizes],
    sides: int,
) -> tuple[dict[str, str], str]:
    """Return the settings, and a sentence about them. `own` has the cluster's, and `memory` is --memory."""

    def size_of(text: str) -> int:
        return max(parse_size(text, bare_unit=control.format.block_size) // MB * MB, MB)

    buffers = size_of(own.get("shared_buffers", _USUAL_SHARED_BUFFERS))
    room = int(available_memory_bytes() * _SHARE_OF_THE_MACHINE / sides) // MB * MB
    # effective_cache_size is the operator's word for how much the kernel and the server cache together.
    if memory:
        cache = cache_bytes(memory, data_bytes)
    elif "data" in own.get("debug_io_direct", ""):
        cache = min(buffers, room)
    elif (
        "effective_cache_size" in own
        and (whole := max(size_of(own["effective_cache_size"]), buffers)) < data_bytes
    ):
        cache = min(whole, room)
    else:
        fitting = min(buffers, room, max(2 * data_bytes // MB * MB, size_of(_USUAL_SHARED_BUFFERS)))
        scaled = "" if fitting == buffers else f", scaled from its {exact_size(buffers)}"
        return {"shared_buffers": exact_size(fitting)}, (
            f"The copies had {exact_size(fitting)} of shared_buffers like the cluster{scaled}, and "
            "the kernel's "
            "cache. If your data exceeds your server's memory, add --memory."
        )
    settings = {"shared_buffers": exact_size(cache)} | (
        {"effective_cache_size": exact_size(cache)} if memory else {}
    )
    remark = f"Each server had {exact_size(cache)} of cache for {format_size(data_bytes)} of data"
    remark += "" if memory else ", by the cluster's settings and this machine's memory"
    if not major_version(control.major).has_direct_io or min(sizes).block_size < SMALLEST_DIRECT_IO_BLOCK:
        return settings, f"{remark}, plus the kernel's cache: direct I/O needs PostgreSQL 16 and 4k."
    return settings | {"debug_io_direct": "data"}, f"{remark}, and direct I/O."
