"""Shapes from a CSV file, whose columns are named as the flags are, or in another usual way."""

import csv
import dataclasses
import difflib
import io
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from headway.bench.dense.headings import FIELDS, field_of
from headway.bench.dense.own import ShapeError, workload_of
from headway.bench.dense.workloads import DTYPES, MASKS, Workload
from headway.bench.saved import Unreadable, read_text
from headway.bench.spelling import dtype_name, grouping_fault, keyword, printable

_COUNTS = ("batch", "heads", "kv_heads", "length", "kv_length", "head_dim", "v_dim")
_FLAGS = dict.fromkeys(("true", "yes", "y", "1"), True) | dict.fromkeys(("false", "no", "n", "0"), False)


def _rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each row that is neither blank nor a comment, with the number of its last line."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    for row in reader:
        cells = [cell.strip() for cell in row]
        if any(cells) and not (cells[0].startswith("# ") or (cells[0].startswith("#") and not any(cells[1:]))):
            yield reader.line_num, cells


def _count(field: str, text: str) -> int:
    """A spreadsheet may group digits or add a zero fraction. "1.000" could be either."""
    grouped = re.fullmatch(r"[1-9]\d{0,2}(?:([,.' ])\d{3})(?:\1\d{3})*", text)
    if re.fullmatch(r"\d{1,3}[.,]000", text):
        raise ShapeError(field, f"{text!r} could be {text[:-4]} or {text[:-4]}000: write it with digits alone")
    whole = re.fullmatch(r"\+?(\d{1,10})(?:[.,]0+)?", text.replace(grouped[1], "") if grouped else text)
    if not whole or not 1 <= int(whole[1]) < 2**31:
        raise ShapeError(field, f"{text!r} is not a whole number from 1 to {2**31 - 1}")
    return int(whole[1])


def _value(field: str, text: str) -> Any:
    if field in ("name", "suite"):
        return printable(text)
    text = unicodedata.normalize("NFKC", text)
    if field in _COUNTS:
        return _count(field, text)
    if field == "kv_lengths":
        return tuple(_count(field, word) for word in re.split(r"[\s,;]+", text))
    try:
        if field == "scale":
            return float(text.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
        return _FLAGS[text.casefold()] if field in ("causal", "v_transposed") else text
    except (KeyError, ValueError):
        raise ShapeError(field, f"{text!r} is not {'a number' if field == 'scale' else 'true or false'}") from None


def _table(path: Path, text: str) -> list[tuple[int, list[str]]]:
    """The rows from the header on. It is the row that names a length and the most other fields, under any delimiter."""
    best, table = 0, []
    for delimiter in ",;\t|":
        try:
            rows = list(_rows(text, delimiter))
        except csv.Error:
            continue
        for i, (_, cells) in enumerate(rows):
            fields = {field_of(cell) for cell in cells} & set(FIELDS)
            if "length" in fields and len(fields) > best:
                best, table = len(fields), rows[i:]
    if not table:
        hint = ' A line that begins with "# " is a comment.' if re.search("^# ", text, re.MULTILINE) else ""
        raise Unreadable(f"{path} has no header with a column called length.{hint} Columns may be: {', '.join(FIELDS)}")
    return table


def _might_mean(heading: str, cells: list[str], absent: list[str]) -> list[str]:
    """The absent fields that an unknown column might be, by its cells or by its heading, the likeliest first."""

    def fits(field: str, cell: str) -> bool:
        if field == "mask":
            return keyword(cell) in MASKS
        if field == "dtype":
            return dtype_name(cell) in DTYPES
        if field == "layout":
            return keyword(cell) in ("bshd", "bhsd")
        try:
            _value("kv_lengths" if field == "window" else field, cell)
        except ShapeError:
            return False
        return True

    close = difflib.get_close_matches(keyword(heading), absent, cutoff=0.75)
    return list(dict.fromkeys(close + [field for field in absent if any(fits(field, cell) for cell in cells)]))


def _unknown_columns(where: str, headings: list[str], rows: list[list[str]]) -> list[str]:
    """Those that can be passed over. It raises where one might be meant to give what would take its default.

    A first column with no heading holds the rows' numbers, and a heading that begins with # is a comment.
    """
    fields, unknown = [field_of(heading) for heading in headings], []
    absent = [field for field in FIELDS if field not in (*fields, "name", "suite")]
    for i, heading in enumerate(headings):
        cells = list({row[i] for row in rows if i < len(row) and row[i]})
        if fields[i] or heading.startswith("#") or (not heading and (i == 0 or not cells)):
            continue
        unknown.append(printable(heading) or f"number {i + 1}")
        if meant := _might_mean(heading, cells, absent):
            raise Unreadable(
                f"{where}: column {unknown[-1]} is not known, and a default would stand in for it. "
                f"Name it one of {', '.join(meant)}, or begin its heading with # to leave it out"
            )
    return unknown


def read_shapes(path: Path) -> tuple[list[Workload], list[str]]:
    """The shapes, and warnings about all that was passed over."""
    text = read_text(path)
    (header_line, headings), *rows = _table(path, text)
    while not headings[-1]:
        headings.pop()
    fields, warnings = [field_of(heading) for heading in headings], []
    if twice := [field for field in FIELDS if fields.count(field) > 1]:
        raise Unreadable(f"{path}, line {header_line}: two columns give {twice[0]}")
    if unknown := _unknown_columns(f"{path}, line {header_line}", headings, [cells for _, cells in rows]):
        warnings.append(f"{path}: these columns are not part of a shape, and are not used: {', '.join(unknown)}")

    workloads, last_line = dict[str, Workload](), text.count("\n") + 1
    for line, cells in rows:
        where, unfinished = f"{path}, line {line}", line == last_line
        if [field_of(cell) for cell in cells[: len(fields)]] == fields:
            continue  # the header again, where two files were joined
        if len(cells) < len(fields) and line == rows[-1][0] and workloads:
            warnings.append(f"{where} is cut short, and is left out")
            continue
        if len(cells) < len(fields) or any(cells[len(fields) :]):
            raise Unreadable(f"{where} has {len(cells)} cells, and the header has {len(fields)}")
        try:
            given = {field: _value(field, x) for field, x in zip(fields, cells, strict=False) if x and field}
            if "kv_lengths" in given and (fault := grouping_fault(cells[fields.index("kv_lengths")])):
                raise ShapeError("kv_lengths", fault)
            workload = workload_of(**given)
        except ShapeError as error:
            if unfinished and error.field == fields[-1] and workloads:
                warnings.append(f"{where} seems cut short, and is left out: {error}")
                continue
            heading = headings[fields.index(error.field)] if error.field in fields else error.field
            raise Unreadable(f"{where}, column {heading}: {error}") from None
        if workload.name in workloads:
            warnings.append(f"{where} repeats the name {workload.name}, and is called {workload.name}_line{line}")
            workload = dataclasses.replace(workload, name=f"{workload.name}_line{line}")
        workloads[workload.name] = workload
    if not workloads:
        raise Unreadable(f"{path} has no shape under its header, on line {header_line}")
    return list(workloads.values()), warnings
