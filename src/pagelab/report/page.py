"""Shows one page as text: its header, a picture of its bytes, and its line pointers."""

from collections import Counter
from typing import TYPE_CHECKING

from pagelab.geometry import PAGE_HEADER_BYTES
from pagelab.report.tables.table import Table, printable

if TYPE_CHECKING:
    from pagelab.storage import Item, PageReport

_COLUMNS, _LINES = 64, 16
_LEGEND = {
    "H": "header",
    "p": "line pointers",
    ".": "free",
    "#": "live",
    "+": "pending",
    "x": "dead",
    "=": "in use",
    "_": "padding or gaps",
    "S": "special area",
}
_DEAD_STATES = ("dead pointer", "recently deleted", "deleted", "rolled back")


def page_text(page: "PageReport") -> str:
    database = "" if page.database is None else f' in database "{page.database}"'
    title = printable(f"Block {page.block} of {page.relation}{database}") + "\n" + printable(page.file)
    if not page.is_laid_out and not page.damage:
        return f"{title}\n\nThe page is all zeros: it has never been used."
    facts = {
        "LSN": page.lsn,
        "checksum": "off" if page.checksum is None else page.checksum,
        "bounds": f"lower {page.lower}, upper {page.upper}, special {page.special}",
        "prune xid": page.prune_xid or "none",
        "flags": ", ".join(page.notes) or "none",
    }
    header = "\n".join(f"{name:<11}{value}" for name, value in facts.items())
    return "\n\n".join([title, header, *([_picture(page)] if page.is_laid_out else [])])


def _picture(page: "PageReport") -> str:
    marks = _byte_marks(page)
    cell_bytes = page.block_size // (_COLUMNS * _LINES)

    def cell(start: int) -> str:
        counts = Counter(marks[start : start + cell_bytes])
        return "H" if "H" in counts else "S" if "S" in counts else counts.most_common(1)[0][0]

    lines = [
        f"{start:>6} |{''.join(cell(start + column * cell_bytes) for column in range(_COLUMNS))}|"
        for start in range(0, page.block_size, _COLUMNS * cell_bytes)
    ]
    totals = Counter(marks)
    legend = [f"{mark:>6}  {name:<16}{totals[mark]:>6} B" for mark, name in _LEGEND.items() if totals[mark]]
    return "\n".join([*lines, "", f"Each character is {cell_bytes} B.", *legend])


def _byte_marks(page: "PageReport") -> list[str]:
    has_items = page.items is not None
    marks = ["H"] * PAGE_HEADER_BYTES
    for mark, end in (
        ("p" if has_items else "=", page.lower),
        (".", page.upper),
        ("_" if has_items else "=", page.special),
        ("S", page.block_size),
    ):
        marks += mark * (end - len(marks))
    for item in page.items or ():
        if item.start is not None and item.length is not None:
            marks[item.start : item.start + item.length] = _mark(item) * item.length
    return marks


def _mark(item: "Item") -> str:
    return "x" if item.state in _DEAD_STATES else {"live": "#", "pending": "+"}.get(item.state, "=")


def item_table(items: "tuple[Item, ...]") -> Table:
    def cells(item: "Item") -> dict[str, object]:
        return {
            "offset": item.offset,
            "state": item.state,
            "start": item.start,
            "length": item.length,
            "xmin": item.xmin,
            "xmax": item.xmax,
            "points to": item.points_to,
            "notes": ", ".join(item.notes) or None,
        }

    rows = [cells(item) for item in items]
    columns = [name for name in rows[0] if any(row[name] is not None for row in rows)]
    texts = [["" if row[name] is None else str(row[name]) for name in columns] for row in rows]
    return Table(columns, texts, ["offset", "start", "length", "xmin", "xmax"])
