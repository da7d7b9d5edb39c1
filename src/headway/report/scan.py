"""Find the JSON objects in a file, whatever lies around them and wherever it ends."""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from headway.bench.spelling import keyword

_DECODER = json.JSONDecoder(object_pairs_hook=lambda pairs: {keyword(key): value for key, value in pairs})
_BETWEEN = re.compile(r"[\s,;]*")
_COLON = re.compile(r"\s*:\s*")
_ARRAY = re.compile(r"\[\s*(?=\{)")
_RESULTS = re.compile(r'"results"\s*:\s*\[', re.IGNORECASE)
_NEXT_OBJECT = re.compile(r"^[ \t]*\{", re.MULTILINE)


class Scanner:
    """Keys come in lower case. Whatever is passed over, but for a title above the first object, gets a warning."""

    def __init__(self, path: Path, text: str, warnings: list[str]) -> None:
        self.path, self.text, self.warnings = path, text.rstrip(), warnings
        self._counted = (0, 1)

    def objects(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Each with its line. Those in an array, or under `results` in a probjax file, come one by one."""
        text, at, started, in_array, in_object = self.text, 0, False, False, False
        while (at := self._skip(at)) < len(text):
            if array := _ARRAY.match(text, at):
                at, started, in_array, in_object = array.end(), True, True, False
            elif text[at] == "{":
                started = True
                if results := self._results(at):
                    at, in_array, in_object = results, True, True
                    continue
                try:
                    value, end = self._decode(at)
                except (ValueError, RecursionError):
                    if not (following := _NEXT_OBJECT.search(text, self._end_of_line(at))):
                        return self._warn(len(text), "is cut short or damaged, and its record is left out")
                    self._warn(at, "is not valid JSON, and all up to the next record is left out")
                    at = following.start()
                    continue
                yield self._line(at), value
                at = end
            elif text[at] == "]" and in_array:
                at, in_array = self._end_of_object(at + 1) if in_object else at + 1, False
            else:
                if started and text[at] != "#":
                    self._warn(at, "is not a record, and is left out")
                at = self._end_of_line(at)
        if in_array:
            self._warn(len(text), "is cut short, inside the list of records")

    def _decode(self, at: int) -> tuple[Any, int]:
        """The value at `at` and its end, from a piece that grows until it holds the value, or a fault's whole line.

        Given all the text, the decoder would count its lines from the start for every error.
        """
        size = 4096
        while True:
            piece = self.text[at : at + size]
            try:
                value, length = _DECODER.raw_decode(piece)
            except json.JSONDecodeError as error:
                if len(piece) < size or "\n" in piece[error.pos :]:
                    raise
                size *= 4
            else:
                return value, at + length

    def _warn(self, at: int, words: str) -> None:
        self.warnings.append(f"{self.path}, line {self._line(at)} {words}")

    def _skip(self, at: int) -> int:
        between = _BETWEEN.match(self.text, at)
        return between.end() if between else at

    def _end_of_line(self, at: int) -> int:
        end = self.text.find("\n", at)
        return len(self.text) if end < 0 else end

    def _line(self, at: int) -> int:
        counted, line = self._counted
        self._counted = (at, line + self.text.count("\n", counted, at))
        return self._counted[1]

    def _results(self, at: int) -> int | None:
        """Where the items of `results` begin, if the object at `at` has that key. The object need not be whole."""
        return next((found.end() for key in self._keys(at + 1) if (found := _RESULTS.match(self.text, key))), None)

    def _end_of_object(self, at: int) -> int:
        """Past what follows `results`. Where that is damaged, the place of the damage."""
        *_, last = self._keys(at)
        return last + self.text.startswith("}", last)

    def _keys(self, at: int) -> Iterator[int]:
        """Inside an object: where each key begins, and last where the whole pairs end."""
        with contextlib.suppress(ValueError, RecursionError):
            while True:
                yield (at := self._skip(at))
                if not self.text.startswith('"', at) or not (colon := _COLON.match(self.text, self._decode(at)[1])):
                    return
                at = self._decode(colon.end())[1]
