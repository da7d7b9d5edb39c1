"""Text files as editors, shells and spreadsheets save them."""

import io
from pathlib import Path

import charset_normalizer


class Unreadable(ValueError):
    """Its message names the file, and the line if one is at fault."""


def read_text(path: Path) -> str:
    """With line feeds, and no byte-order mark, even where files were joined."""
    try:
        decoded = charset_normalizer.from_path(path, cp_isolation=["utf_8", "utf_16", "cp1252"]).best()
    except OSError as error:
        raise Unreadable(f"cannot read {path}: {error.strerror}") from None
    if decoded is None:
        raise Unreadable(f"{path} is not text in UTF-8, UTF-16 or Windows-1252: save a workbook as CSV, in UTF-8")
    return io.StringIO(str(decoded), newline=None).read().replace("\ufeff", "")
