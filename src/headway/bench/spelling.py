"""The several ways in which people and tools write one thing."""

import functools
import re
import unicodedata

_DTYPES = {
    "bf16": ("bfloat16",),
    "fp16": ("float16", "f16", "half"),
    "fp32": ("float32", "f32", "float"),
    "e5m2": ("float8_e5m2", "fp8_e5m2", "fp8e5m2"),
    "e4m3": ("float8_e4m3fn", "fp8_e4m3", "fp8e4m3", "e4m3fn"),
}


@functools.lru_cache(4096)
def keyword(text: str) -> str:
    """A name in lower case with underscores, as `head_dim` for " Head Dim", "head-dim" or "--head-dim"."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", text)).strip("_").casefold()


def dtype_name(text: str) -> str:
    word = keyword(text).removeprefix("torch.")
    return next((name for name, others in _DTYPES.items() if word in others), word)


def grouping_fault(text: str) -> str | None:
    """For a list of counts: why it cannot be read, if its digits seem grouped, as in "4,096" or "8,192; 1,500"."""
    two_kinds = re.search(r"\d,\d{3}\b", text) and re.search(r"\d,?[;\s]+\d", text)
    if two_kinds or re.search(r"\d[,\s]0\d\d\b", text):
        return f"{text!r} seems to have a separator inside a number: write each number with digits alone"
    return None


def printable(text: object) -> str:
    """On one line, and without the control characters that would steer a terminal or spoil XML."""
    line = " ".join(str(text).split())
    if line.isprintable():
        return line
    return "".join("\ufffd" if unicodedata.category(each) in ("Cc", "Cs", "Cn") else each for each in line)
