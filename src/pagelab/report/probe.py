"""Format `pagelab probe`: the storage layers as a tree, then the verdict for each block size."""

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
        "description": [_description(layer) for layer in probe.layers],
        "logical": [_bytes(layer.logical_block_size) for layer in probe.layers],
        "physical": [_bytes(layer.physical_block_size) for layer in probe.layers],
        **{name: column for name, column in optional.items() if set(column) != {"-"}},
    }
    rows = list(zip(*cells.values(), strict=True))
    title = f"The storage under {probe.path}, with sector sizes in bytes"
    return Table(list(cells), rows, list(cells)[2:], title)


def _description(layer: Layer) -> str:
    return f"{layer.description}, copy-on-write" if layer.copy_on_write else layer.description


def _branch(layers: Sequence[Layer], position: int) -> str:
    def has_sibling_below(depth: int) -> bool:
        later = (layer.depth for layer in layers[position + 1 :] if layer.depth <= depth)
        return next(later, None) == depth

    depth = layers[position].depth
    trunks = "".join("| " if has_sibling_below(level) else "  " for level in range(1, depth))
    return trunks + ("|-" if has_sibling_below(depth) else "`-") if depth else ""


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
    columns = ["block", "verdict", "full_page_writes", "reason"]
    return Table(columns, rows, ["block"], "Is a page write safe from tearing in a power cut?", probe.notes)


def _bytes(size: int | None) -> str:
    return str(size) if size else "-"
