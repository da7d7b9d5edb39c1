"""The flags that give a shape, to `trace` and to `bench` alike. One that is not given is None."""

from typing import Annotated, Any

from headway.cli.flags import option


def _flag(*names: str, help: str, **settings: Any) -> Any:
    return option(*names, help=help, rich_help_panel="Shape", **settings)


def count(help: str) -> Any:
    return _flag(help=help, min=1, max=2**31 - 1, metavar="N")


Batch = Annotated[int | None, count("Sequences. The default is 1.")]
Heads = Annotated[int | None, count("Query heads. The default is 1, and 16 for mla.")]
KvHeads = Annotated[int | None, count("Heads of k and v. The default is --heads.")]
Length = Annotated[int | None, count("Queries in a sequence. For mla its keys, and for depth its tokens.")]
KvLength = Annotated[int | None, count("Keys in a sequence. The default is --length.")]
KvLengths = Annotated[str | None, _flag(metavar="N,N,...", help="The keys that each sequence really has.")]
HeadDim = Annotated[int | None, count("The head size. The default is 64.")]
VDim = Annotated[int | None, count("The head size of v and the output. The default is --head-dim.")]
Causal = Annotated[bool | None, _flag("--causal", help="A query sees only the keys up to its position.")]
Window = Annotated[
    str | None,
    _flag(
        metavar="LEFT,RIGHT", help="The keys seen on either side, each a count or none. With --causal, LEFT will do."
    ),
]
Scale = Annotated[float | None, _flag(help="Multiplies the scores. The default is 1 / sqrt(head size).")]
Dtype = Annotated[
    str | None, _flag(metavar="NAME", help="bf16 (the default), fp16, fp32, e4m3 or e5m2. The trace has more.")
]
Layout = Annotated[str | None, _flag(metavar="NAME", help="bshd (the default) or bhsd.")]
VTransposed = Annotated[bool | None, _flag("--v-transposed", help="Store v with its keys contiguous.")]
