"""Text files as editors, shells and spreadsheets save them."""

import codecs
from pathlib import Path


class Unreadable(ValueError):
    """Its message names the file, and the line if one is at fault."""


def read_text(path: Path) -> str:
    """With line feeds, no byte-order mark (even where files were joined), and no half character at the end."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise Unreadable(f"cannot read {path}: {error.strerror}") from None
    if data.startswith((b"PK\x03\x04", b"\x1f\x8b")):
        raise Unreadable(f"{path} is a workbook or an archive: save it as plain text")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = codecs.getincrementaldecoder("utf-16" if wide else "utf-8")().decode(data)
    except UnicodeError:
        text = data.decode("cp1252", errors="replace")
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")
