"""A run's picture as a file, for a mail or a slide."""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from pagelab.base.files import require_makeable
from pagelab.errors import Refused

if TYPE_CHECKING:
    from pagelab.lab import Run

_PIXELS_PER_POINT = 1.5


def check_picture_path(path: Path) -> None:
    """Refuse a path that no picture can be saved to. Call this before a long run."""
    if path.suffix.lower() not in (".png", ".svg") or path.is_dir():
        raise Refused(f'cannot draw a picture as "{path}"', hint="Name a file that ends in .png or .svg.")
    if path.suffix.lower() == ".png" and find_spec("vl_convert") is None:
        hint = 'Install pagelab with its "png" extra, or name a file that ends in .svg.'
        raise Refused("a PNG needs the vl-convert-python package", hint=hint)
    require_makeable(path.absolute().parent)


def save_picture(run: "Run", path: str | Path) -> None:
    """Save a picture of the run as PNG or SVG, according to the file's extension."""
    from pagelab.report.runs.html.picture import to_svg  # Jinja is slow to import.

    path = Path(path)
    check_picture_path(path)
    content = (svg := to_svg(run)).encode()
    if path.suffix.lower() == ".png":
        import vl_convert

        content = vl_convert.svg_to_png(svg, scale=_PIXELS_PER_POINT)
    path.absolute().parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
