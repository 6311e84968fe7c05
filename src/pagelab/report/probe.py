"""A storage probe as tables: the stack, drawn as a tree, then the verdict for each block size."""

from collections.abc import Sequence

from pagelab.base.units import short_size
from pagelab.probe import Layer, StorageProbe
from pagelab.report.tables.table import Styled, Table

_STYLES = {"safe": "bold green", "unsafe": "red", "unknown": "yellow"}


def probe_tables(probe: StorageProbe) -> list[Table]:
    return [_stack_table(probe), _verdict_table(probe)]


def _stack_table(probe: StorageProbe) -> Table:
    optional = {
        "kernel atomic": [_bytes(layer.kernel_atomic_write_bytes) for layer in probe.layers],
        "formats": [", ".join(map(str, layer.sector_formats)) or "-" for layer in probe.layers],
    }
    cells = {
        "layer": [_branch(probe.layers, at) + layer.name for at, layer in enumerate(probe.layers)],
        "what": [layer.description + ", copy-on-write" * layer.copy_on_write for layer in probe.layers],
        "logical": [_bytes(layer.logical_block_size) for layer in probe.layers],
        "physical": [_bytes(layer.physical_block_size) for layer in probe.layers],
        **{name: column for name, column in optional.items() if set(column) != {"-"}},
    }
    rows = list(zip(*cells.values(), strict=True))
    return Table(list(cells), rows, list(cells)[2:], f"The storage under {probe.path}, with sectors in bytes")


def _branch(layers: Sequence[Layer], position: int) -> str:
    def goes_on(depth: int) -> bool:
        later = (layer.depth for layer in layers[position + 1 :] if layer.depth <= depth)
        return next(later, None) == depth

    depth = layers[position].depth
    trunks = "".join("| " if goes_on(level) else "  " for level in range(1, depth))
    return trunks + ("|-" if goes_on(depth) else "`-") if depth else ""


def _verdict_table(probe: StorageProbe) -> Table:
    rows: list[list[str | Styled]] = [
        [
            short_size(size.block_size),
            Styled(size.verdict, _STYLES[size.verdict]),
            "needed" if size.needs_full_page_writes else "not needed",
            size.reason,
        ]
        for size in probe.sizes
    ]
    columns = ["block", "verdict", "full_page_writes", "why"]
    return Table(columns, rows, ["block"], "Does a page stay whole in a power cut?", probe.notes)


def _bytes(size: int | None) -> str:
    return str(size) if size else "-"
