"""vLLM's real engine on headway, in float32, against transformers' eager attention."""

import itertools
from importlib.metadata import version

import pytest
import torch

from tests.integrations.vllm import models

pytestmark = pytest.mark.xdist_group("vllm")

PROMPTS, TOKENS = models.prompts(5, 70, 33, 1), 6
CLOSE, FAR = 1e-4, 2e-2  # a right log-probability's largest error, and the least that a planted fault must cause


def check(vllm, model, prompts=PROMPTS, tokens=TOKENS, **options):
    found = vllm("engines.generate", prompts, tokens, **options)
    same, error = models.compare(model, prompts, found)
    assert same and error < CLOSE
    assert all(len(new) == tokens for new in found["tokens"])
    return found


def check_fault(vllm, model, **changes):
    found = vllm("engines.generate", PROMPTS[2:3], 2, changes)
    assert models.compare(model, PROMPTS[2:3], found)[1] > FAR, changes


def is_mixed(step):
    """Whether it has both a decode, and a later piece of a prompt."""
    return any(rows == 1 < keys for rows, keys in step) and any(1 < rows < keys for rows, keys in step)


def test_mixed_steps_and_cached_prefixes(vllm, start):
    model = start("llama", enable_prefix_caching=True)
    found = check(vllm, model)
    assert any(map(is_mixed, found["steps"])) and not any(found["cached"])
    assert len(found["calls"]) == 2 * len(found["steps"])  # each layer of each step
    assert not any(call["batch_invariant"] for call in found["calls"])

    forks = [PROMPTS[1][:50] + PROMPTS[0], PROMPTS[1][:40]]
    found = check(vllm, model, forks, 3, keep_prefixes=True)
    assert found["cached"] == [48, 32] and found["steps"][0] == [(7, 55), (8, 40)]
    check_fault(vllm, model, causal=False)


def test_a_window_and_a_cap(vllm, start):
    model = start("gemma2")
    assert any(map(is_mixed, check(vllm, model)["steps"]))
    for changes in ({"window": (18, 0)}, {"window": (20, 0)}, {"softcap": None}):
        check_fault(vllm, model, **changes)


def test_alibi(vllm, start):
    model = start("bloom")
    check(vllm, model)
    check_fault(vllm, model, alibi_slopes=None)


def test_sinks(vllm, start):
    if version("vllm").startswith("0.26."):
        pytest.skip("this vLLM's models with sinks need its compiled kernels")
    model = start("granite")
    check(vllm, model)
    check_fault(vllm, model, sinks=None)


def test_an_fp8_cache(vllm, start):
    """A key that lies between two fp8 values may round to the other one, so the limit is wider than in float32."""
    model = start("llama", kv_cache_dtype="fp8")
    found = vllm("engines.generate", PROMPTS, TOKENS)
    with models.rounding(torch.float8_e4m3fn):
        same, error = models.compare(model, PROMPTS, found)
    assert same and error < FAR < models.compare(model, PROMPTS, found)[1]


def test_speculative_decoding(vllm, start, tmp_path):
    """The drafter is a near copy of the model, so that some drafts are kept and some are not."""
    models.make("llama", tmp_path / "draft", noise=0.01)
    drafter = {"model": str(tmp_path / "draft"), "num_speculative_tokens": 3, "attention_backend": "CUSTOM"}
    model = start("llama", speculative_config=drafter | {"method": "draft_model"})
    steps = check(vllm, model, PROMPTS[:1], 16)["steps"]
    ends = [keys for ((rows, keys),) in steps if rows == 4]  # the model's steps, of one token and three drafts
    gains = {after - before for before, after in itertools.pairwise(ends)}
    assert min(gains) < 4 and max(gains) > 1
    check(vllm, model, tokens=4)


def test_no_request_waits_for_the_compiler(vllm, tmp_path):
    models.make("gemma2", tmp_path)
    settings = {"dtype": "bfloat16", "kv_cache_dtype": "fp8", "block_size": 32}
    needed, late = vllm("kernels.count", str(tmp_path), PROMPTS[:3], **settings)
    assert needed > 2 and late == 0


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["FULL", "FULL_AND_PIECEWISE"])
def test_cuda_graphs(vllm, start, mode):
    """Under FULL, no step may call headway from Python. The other mode is vLLM's default, and compiles the model."""
    vllm.restart()  # vLLM keeps one pool for a process's graphs, which does not outlast the first engine
    graphs = {"cudagraph_mode": mode, "cudagraph_capture_sizes": [4, 32], "mode": 0 if mode == "FULL" else 3}
    found = check(vllm, start("gemma2", enforce_eager=False, compilation=graphs))
    assert any(map(is_mixed, found["steps"]))
    assert len(found["calls"]) < (1 if mode == "FULL" else 2 * len(found["steps"]))


def test_an_encoder(vllm, start):
    pooling = {"runner": "pooling", "pooler_config": {"pooling_type": "MEAN"}, "max_num_batched_tokens": 128}
    model = start("modernbert", skip_tokenizer_init=False, **pooling)
    means = torch.stack([model(torch.tensor([prompt])).last_hidden_state[0].mean(0) for prompt in PROMPTS])

    def error(found):
        return (torch.tensor(found["embeddings"]) - torch.nn.functional.normalize(means)).abs().max()

    found = vllm("engines.embed", PROMPTS)
    assert error(found) < 1e-5 and len(found["steps"][0]) == len(PROMPTS)
    for changes in ({"window": (5, 5)}, {"window": (7, 7)}, {"causal": True}):
        assert error(vllm("engines.embed", PROMPTS, changes)) > 1e-3, changes
