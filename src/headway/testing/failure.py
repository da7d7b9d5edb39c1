"""Why a contender has no figure."""

from typing import NamedTuple

LONGEST_REASON = 400


class Failure(NamedTuple):
    """`kind` is an exception's class, "Inaccurate" for a wrong answer, or "Unavailable" for what was never called."""

    kind: str
    reason: str

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        """Text only: a kept exception would keep every tensor in its traceback."""
        words = " ".join([str(error), *getattr(error, "__notes__", ())]).split()
        return cls(type(error).__name__, " ".join(words)[:LONGEST_REASON])

    def __str__(self) -> str:
        return self.reason if self.kind in ("Unavailable", "Inaccurate") else f"{self.kind}: {self.reason}"
