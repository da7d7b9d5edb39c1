"""Run examples/vllm_speed.py on a tiny model, with all of its engines in this process."""

from unittest import mock

import torch
import vllm

from examples import vllm_speed
from tests.integrations.vllm import engines
from tests.integrations.vllm.process import GPU

TINY = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
ARGUMENTS = "--backends TRITON_ATTN CUSTOM --layers 1 --length 24 --requests 2 --tokens 2 --budget 32 --rounds 1"


def as_h100(device):
    """vLLM's Triton back end asks, even in the interpreter."""
    return 9, 0


def main(changes=None):
    """The rates. `changes` overrule the options of headway's calls."""
    make = vllm.LLM

    def start(folder, **settings):
        with mock.patch.object(vllm, "LLM", make):
            engines.start(folder, **settings | {"dtype": "float16", "max_model_len": None})
        return engines.engine

    with (
        mock.patch.dict(vllm_speed.LLAMA, TINY, vocab_size=128),
        mock.patch.object(vllm_speed, "in_new_process", lambda function, *args: function(*args)),
        mock.patch.object(vllm, "LLM", start),
        mock.patch.object(torch.cuda, "get_device_capability", torch.cuda.get_device_capability if GPU else as_h100),
        engines.watching(engines.overruling(changes)),
    ):
        return vllm_speed.main(ARGUMENTS.split())
