"""The usual ways to head a shape file's columns."""

import functools
import inspect
import re

from headway.bench.dense.own import workload_of
from headway.bench.spelling import keyword

FIELDS = tuple(inspect.signature(workload_of).parameters)

_LENGTHS = ("len", "length", "seqlen", "seqlength", "sequencelength", "tokens")
_SIZES = ("dim", "size", "dimension", "headdim", "headsize")
_OF_Q, _OF_KV = ("q", "query"), ("kv", "k", "key", "keyvalue")


def _either_way(firsts: tuple[str, ...], seconds: tuple[str, ...]) -> list[str]:
    return [name for first in firsts for second in seconds for name in (first + second, second + first)]


# With no separators, since any may stand between the words.
_SPELLINGS = {
    "batch": ["b", "bs", "bsz", "batchsize", "batches"],
    "heads": ["h", "hq", "nh", "head", "attentionheads", "attnheads", "qoheads", *_either_way(_OF_Q, ("heads",))],
    "kv_heads": ["hk", "hkv", *_either_way(_OF_KV, ("heads", "head"))],
    "length": ["l", "lq", "seq", "queries", *_LENGTHS, *_either_way(_OF_Q, _LENGTHS)],
    "kv_length": ["lk", "lkv", "keys", *_either_way(_OF_KV, _LENGTHS)],
    "head_dim": ["d", "dhead", "hdim", "headsize", "headdimension", "dimhead", *_either_way(("qk",), _SIZES)],
    "v_dim": ["dv", *_either_way(("v", "value"), _SIZES)],
    "causal": ["iscausal"],
    "window": ["windowsize"],
    "scale": ["softmaxscale", "smscale"],
    "dtype": ["datatype", "precision"],
}
_FIELD_OF = {name: field for field in FIELDS for name in (field.replace("_", ""), *_SPELLINGS.get(field, ()))}


@functools.lru_cache(1024)
def field_of(heading: str) -> str | None:
    """A count's heading may begin as `num_heads`, `nheads` and "# heads" do."""
    name = keyword(heading).replace("_", "")
    counted = re.fullmatch(r"(?:numberof|noof|num|n|#)(.*(?:head|tokens|queries|keys|batches).*)", name)
    return _FIELD_OF.get(name) or _FIELD_OF.get(counted[1] if counted else "")
