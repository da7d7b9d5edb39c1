"""The report as one self-contained page, with no script."""

from collections.abc import Sequence
from html import escape

from headway.report.sections import WORDS, Section

_STYLE = """
:root { color-scheme: light dark; --page: #fff; --text: #1f2328; --muted: #59636e; --rule: #d1d9e0; --bad: #cf222e }
@media (prefers-color-scheme: dark) {
  :root { --page: #0d1117; --text: #f0f6fc; --muted: #9198a1; --rule: #3d444d; --bad: #ff7b72 } }
body { max-width: 1200px; margin: 0 auto; padding: 16px; background: var(--page); color: var(--text);
  font: 14px/1.5 system-ui, sans-serif }
h1 { font-size: 22px } h2 { font-size: 16px; margin: 28px 0 6px }
svg { display: block; max-width: 100%; height: auto; margin: 20px 0 }
section { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: 2px 14px 2px 0; text-align: right; white-space: pre }
th { border-bottom: 1px solid var(--rule) } .words { text-align: left }
.failed { color: var(--bad) } .minor, p { color: var(--muted) } .total { font-weight: 600 }
p { margin: 4px 0; overflow-wrap: anywhere }
"""


def _paragraphs(texts: Sequence[str]) -> str:
    return "".join(f"<p>{escape(text)}</p>" for text in texts)


def _section(section: Section) -> str:
    def cells(tag: str, texts: Sequence[str]) -> str:
        kinds = (' class="words"' * (column in WORDS) for column in section.columns)
        return "".join(f"<{tag}{kind}>{escape(text)}</{tag}>" for kind, text in zip(kinds, texts, strict=True))

    rows = "\n".join(f'<tr class="{line.kind}">{cells("td", line.cells)}</tr>' for line in section.lines)
    table = f"<table><tr>{cells('th', section.columns)}</tr>\n{rows}</table>" if rows else ""
    return f"<section><h2>{escape(section.title)}</h2>{table}{_paragraphs(section.remarks)}</section>"


def page(charts: Sequence[str], sections: Sequence[Section], remarks: Sequence[str]) -> str:
    """`charts` are SVG elements."""
    parts = [
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n<link rel="icon" href="data:,">',
        f"<title>Benchmark report</title>\n<style>{_STYLE}</style>\n<h1>Benchmark report</h1>",
        _paragraphs(remarks),
        *charts,
        *map(_section, sections),
        "</html>\n",
    ]
    return "\n".join(parts)
