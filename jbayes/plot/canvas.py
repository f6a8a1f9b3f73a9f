"""What all plots share: figures, colours, text that stays text, and files."""

import os
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text

from jbayes.support.atomic import replacing
from jbayes.support.labels import listing
from jbayes.support.stores import as_path

SUFFIXES = (".png", ".svg", ".pdf")
# Okabe and Ito's colours, which stay apart under the common kinds of colour blindness.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#332288")
GREY = "#555555"
MOST_LEGEND_ENTRIES = 40
_FIGURE: dict[str, Any] = {"figsize": (7.5, 4.5), "layout": "constrained"}
_LEGEND_ROWS = 20
_TITLE_WIDTH = 56


def require(value: Any, kind: type, source: str) -> None:
    if not isinstance(value, kind):
        raise ValueError(f"this plot was given a {type(value).__name__} where it needs the result of {source}")


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def line_style(index: int) -> dict[str, Any]:
    """Dashes tell lines apart once the colours have run out."""
    return {"color": colour(index), "linestyle": ("-", "--", ":", "-.")[index // len(COLOURS) % 4]}


def offscreen_axes() -> Axes:
    """New axes that need no display, and that pyplot does not keep."""
    return Figure(**_FIGURE).subplots()


def axes_or_new(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.figure(**_FIGURE).subplots()


def shortened(name: Any, most: int = 26) -> str:
    """Long names tend to differ at an end, so the middle goes."""
    text = str(name)
    return text if len(text) <= most else f"{text[: most // 2]}…{text[most // 2 + 1 - most :]}"


def write(text: Text, words: str) -> None:
    # A pair of dollar signs would start a formula, and control codes would make an SVG file unreadable.
    text.set(parse_math=False, usetex=False, text=_printable(words))


def _printable(words: str) -> str:
    return "".join(char if char.isprintable() else " " for char in words)


def set_title(ax: Axes, title: str) -> None:
    lines = textwrap.wrap(_printable(title), _TITLE_WIDTH, max_lines=3, placeholder="…")
    ax.set_title("\n".join(lines), parse_math=False, usetex=False, fontsize="medium")


def set_labels(ax: Axes, x: str, y: str) -> None:
    write(ax.xaxis.label, shortened(x, 60))
    write(ax.yaxis.label, shortened(y, 44))


def name_ticks(axis: Any, names: Sequence[Any], most: int = 26) -> None:
    """Name the positions 0, 1, 2 and so on, or every few of them if there are more than `most`."""
    places = range(0, len(names), -(-len(names) // most))
    words = [_printable(shortened(names[place], 20)) for place in places]
    crowded = axis.axis_name == "x" and len(words) * max(map(len, words)) > 48
    slant = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if crowded else {}
    size = "x-small" if len(words) > 14 else "medium"
    axis.set_ticks(places, words, parse_math=False, usetex=False, fontsize=size, **slant)


def add_legend(ax: Axes, entries: Sequence[tuple[Artist, str]], beside: bool = False) -> None:
    if not entries:
        return
    place: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1.01, 1), "frameon": False} if beside else {}
    size = "x-small" if len(entries) > 12 else "medium" if len(entries) < 7 else "small"
    # The labels are set afterwards, since matplotlib may drop one that starts with an underscore.
    handles, columns = [handle for handle, _ in entries], 1 + (len(entries) > _LEGEND_ROWS + 2)
    legend = ax.legend(
        handles, ["-"] * len(entries), ncols=columns, fontsize=size, borderaxespad=0.5 * (not beside), **place
    )
    for text, (_, words) in zip(legend.get_texts(), entries, strict=True):
        write(text, words)


def check_format(path: Path) -> None:
    if path.suffix.lower() not in SUFFIXES:
        raise ValueError(f"cannot tell what format to draw {path} in: end it with one of {listing(SUFFIXES)}")


def save(drawing: Figure | Axes, path: str | os.PathLike[str]) -> None:
    """Write a figure to a file, which appears whole or not at all. An earlier file is replaced.

    Args:
        drawing: a figure, or some of its axes.
        path: a path or an address on an object store, which ends in `.png`, `.svg` or `.pdf`.

    Raises:
        ValueError: when the path has another suffix.

    Examples:
        >>> import tempfile, pathlib, jbayes as jb
        >>> from matplotlib.figure import Figure
        >>> fish = jb.Classifier(jb.Gaussian([[4.0], [7.0]], [[1.0]]), classes=["salmon", "bass"], features=["light"])
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     jb.plot.save(jb.plot.densities(fish, ax=Figure().subplots()), f"{folder}/fish.pdf")
        ...     pathlib.Path(folder, "fish.pdf").read_bytes()[:4]
        b'%PDF'
    """
    check_format(path := as_path(path))
    figure: Any = drawing.figure.figure
    with replacing(path) as temporary:
        figure.savefig(temporary, format=path.suffix[1:].lower(), dpi=150)
