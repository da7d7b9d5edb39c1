"""Find the JSON objects in a file, whatever lies around them and wherever it ends."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from headway.bench.spelling import keyword

_DECODER = json.JSONDecoder(object_pairs_hook=lambda pairs: {keyword(key): value for key, value in pairs})
_BETWEEN = re.compile(r"[\s,;]*")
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
        text, at, started = self.text, 0, False
        while (at := self._skip(at)) < len(text):
            if array := _ARRAY.match(text, at):
                at, started = array.end(), True
            elif text[at] == "{":
                started = True
                if results := self._results(at):
                    at = results
                    continue
                try:
                    value, end = _DECODER.raw_decode(text, at)
                except (ValueError, RecursionError):
                    at = self._damaged(at)
                    continue
                yield self._line(at), value
                at = end
            elif text[at] == "]" and started:
                following = _NEXT_OBJECT.search(text, at)  # past what follows `results` in its object
                at = following.start() if following else len(text)
            else:
                if started and text[at] != "#":
                    self.warnings.append(f"{self.path}, line {self._line(at)} is not a record, and is left out")
                at = self._end_of_line(at)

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
        at += 1
        try:
            while not (results := _RESULTS.match(self.text, at := self._skip(at))):
                colon = self.text.index(":", _DECODER.raw_decode(self.text, at)[1])
                at = _DECODER.raw_decode(self.text, self._skip(colon + 1))[1]
        except (ValueError, RecursionError):
            return None
        return results.end()

    def _damaged(self, at: int) -> int:
        """Report the object at `at`, and find where the next begins."""
        if following := _NEXT_OBJECT.search(self.text, self._end_of_line(at)):
            self.warnings.append(f"{self.path}, line {self._line(at)} is not valid JSON, and is left out")
            return following.start()
        self.warnings.append(f"{self.path}, line {self._line(len(self.text))} is cut short, and its record is left out")
        return len(self.text)
