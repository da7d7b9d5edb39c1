"""The flags that give a shape, to `trace` and to `bench` alike. One that is not given is None."""

from typing import Annotated, Any

import typer


def _flag(*names: str, help: str, **settings: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="Shape", show_default=False, **settings)


def count(help: str) -> Any:
    return _flag(help=help, min=1, max=2**31 - 1, metavar="N")


Batch = Annotated[int | None, count("Sequences. The default is 1.")]
Heads = Annotated[int | None, count("Query heads. The default is 1, and 16 for mla.")]
KvHeads = Annotated[int | None, count("Heads of k and v. The default is --heads.")]
Length = Annotated[int | None, count("Queries in a sequence. For mla its keys, and for depth its tokens.")]
KvLength = Annotated[int | None, count("Keys in a sequence. The default is --length.")]
KvLengths = Annotated[str | None, _flag(metavar="N,N,...", help="The keys that each sequence really has.")]
HeadDim = Annotated[int | None, count("The head size. The default is 64.")]
Causal = Annotated[bool | None, _flag("--causal", help="A query sees only the keys up to its position.")]
Scale = Annotated[float | None, _flag(help="Multiplies the scores. The default is 1 / sqrt(head size).")]
Dtype = Annotated[
    str | None, _flag(metavar="NAME", help="bf16 (the default), fp16, fp32, e4m3 or e5m2. The trace has more.")
]
Layout = Annotated[str | None, _flag(metavar="NAME", help="bshd (the default) or bhsd.")]
VTransposed = Annotated[bool | None, _flag("--v-transposed", help="Store v with its keys contiguous.")]


def flag_of(parameter: str) -> str:
    return "--" + parameter.replace("_", "-")


def integers(text: str, flag: str) -> list[int]:
    try:
        numbers = [int(word) for word in text.split(",")]
    except ValueError:
        raise typer.BadParameter(f"{text!r} is not whole numbers with commas between.", param_hint=flag) from None
    if not all(0 <= number < 2**31 for number in numbers):
        raise typer.BadParameter(f"each number must be from 0 to {2**31 - 1}, got {text}.", param_hint=flag)
    return numbers
