"""Matplotlib figures as SVG whose text stays text, and whose colours follow the reader's light or dark scheme."""

import contextlib
import io
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any
from xml.etree import ElementTree

import matplotlib
from matplotlib.figure import Figure

PAPER, INK, SOFT, RULE, FASTER, SLOWER, FAILED = (
    "#ffffff",
    "#1f2328",
    "#59636e",
    "#e1e6eb",
    "#2f76d2",
    "#d9822b",
    "#cf222e",
)
_IN_THE_DARK = {
    PAPER: "#0d1117",
    INK: "#f0f6fc",
    SOFT: "#9198a1",
    RULE: "#2a313c",
    FASTER: "#4c9aff",
    FAILED: "#ff7b72",
}
SERIES = (FASTER, SLOWER, "#2da06f", "#a371f7", "#db61a2", "#1fa8b8", "#a89a1f", "#b5694d", "#8792a0")
WIDTH = 860
"""Sizes are in points, which become the picture's pixels."""

_SVG = "http://www.w3.org/2000/svg"
_SETTINGS: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "headway",
    "text.parse_math": False,
    "font.size": 12,
    "font.family": "sans-serif",
    "figure.facecolor": PAPER,
    "axes.facecolor": "none",
    "axes.edgecolor": RULE,
    "axes.titlesize": 12,
    "axes.axisbelow": True,
    "grid.color": RULE,
    "legend.frameon": False,
    "text.color": INK,
    "axes.labelcolor": SOFT,
    **{f"axes.spines.{side}": False for side in ("top", "right")},
    **{f"{axis}tick.labelcolor": SOFT for axis in "xy"},
    **{f"{axis}tick.{size}.size": 0 for axis in "xy" for size in ("major", "minor")},
}


@contextlib.contextmanager
def styled() -> Iterator[None]:
    """Whatever the user's own settings are. A glyph that Matplotlib lacks is no loss: the viewer draws the text."""
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_SETTINGS)
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def new_figure(height: float, title: str, subtitle: str) -> Figure:
    """With its titles in the top 56 points."""
    figure = Figure((WIDTH / 72, height / 72), dpi=72)
    figure.text(16 / WIDTH, 1 - 26 / height, title, size=16, weight="bold")
    figure.text(16 / WIDTH, 1 - 45 / height, subtitle, color=SOFT)
    return figure


def _themed(style: str) -> str:
    """A viewer that knows no variables keeps the light colour, which comes first."""
    for i, colour in enumerate(_IN_THE_DARK):
        style = re.sub(rf"(fill|stroke): {colour}", rf"\1: {colour}; \1: var(--c{i}, {colour})", style)
    return re.sub(r"'DejaVu Sans'[^;]*", "system-ui, 'Segoe UI', Helvetica, Arial, sans-serif", style)


def to_svg(figures: Sequence[Figure], label: str) -> str:
    """One under another."""
    ElementTree.register_namespace("", _SVG)
    ElementTree.register_namespace("xlink", "http://www.w3.org/1999/xlink")
    root, top = ElementTree.Element(f"{{{_SVG}}}svg", {"class": "chart", "role": "img", "aria-label": label}), 0
    dark = "; ".join(f"--c{i}: {colour}" for i, colour in enumerate(_IN_THE_DARK.values()))
    ElementTree.SubElement(
        root, f"{{{_SVG}}}style"
    ).text = f"@media (prefers-color-scheme: dark) {{ .chart {{ {dark} }} }}"
    for figure in figures:
        figure.savefig(
            text := io.StringIO(), format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
        )
        group = ElementTree.SubElement(root, f"{{{_SVG}}}g", transform=f"translate(0 {top})")
        group.extend(ElementTree.fromstring(text.getvalue()))
        top += round(figure.get_figheight() * 72)
    for element in root.iter():
        if element.tag == f"{{{_SVG}}}g":
            element.attrib.pop("id", None)  # each figure numbers its own from 1
        if "style" in element.attrib:
            element.set("style", _themed(element.attrib["style"]))
    root.attrib |= {"viewBox": f"0 0 {WIDTH} {top}", "width": str(WIDTH), "height": str(top)}
    return ElementTree.tostring(root, "unicode") + "\n"


def clipped(name: str, most: int) -> str:
    return name if len(name) <= most else name[: most - 1] + "\N{HORIZONTAL ELLIPSIS}"
