"""vLLM's real engine on a small DeepSeek-V3.2 and GLM, against transformers' eager attention."""

import pytest
import torch

from tests.integrations.vllm import models

pytestmark = pytest.mark.xdist_group("vllm")

PROMPTS = models.prompts(5, 110, 33, 1)
HALF_LIMIT, FP8_LIMIT = 0.01, 0.15


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    return str(folder), models.make("deepseek_v32_whole", folder)


def test_decodes_pieces_of_prompts_and_cached_prefixes(vllm, tmp_path):
    model = models.make("deepseek_v32", tmp_path)
    vllm("sparse.start", str(tmp_path), enable_prefix_caching=True)
    found = vllm("sparse.generate", PROMPTS, 4)
    same, error = models.compare(model, PROMPTS, found)
    assert same and error < 1e-4
    assert any(min(rows) == 1 < max(rows) for rows, _ in (zip(*step, strict=True) for step in found["steps"]))

    forks = [PROMPTS[1][:70] + PROMPTS[0], PROMPTS[0][::-1]]
    found = vllm("sparse.generate", forks, 2, keep_prefixes=True)
    same, error = models.compare(model, forks, found)
    assert same and error < 1e-4 and found["cached"] == [64, 0]

    for layer in model.model.layers:  # one key more must show
        layer.self_attn.indexer.index_topk += 1
    assert models.compare(model, forks, found)[1] > 2e-2


def test_shared_lists_and_drafts(vllm, tmp_path):
    """The drafter has ordinary attention, so the one name stands for two back ends in one engine."""
    model, _ = models.make("glm", tmp_path / "glm"), models.make("llama", tmp_path / "llama")
    drafter = {"method": "draft_model", "model": str(tmp_path / "llama"), "num_speculative_tokens": 2}
    vllm("sparse.start", str(tmp_path / "glm"), speculative_config=drafter | {"attention_backend": "CUSTOM"})
    found = vllm("sparse.generate", PROMPTS[::2], 4)
    same, error = models.compare(model, PROMPTS[::2], found)
    assert same and error < 1e-4
    assert any(rows == 3 and keys > 33 for step in found["steps"] for rows, keys in step)


def test_fp8_blocks_on_the_kernels_with_none_compiled_late(vllm, whole):
    """The steps have more than 64 tokens and fewer, for which the attention and its merge have a kernel each."""
    (folder, model), settings = whole, {"dtype": "float16", "kv_cache_dtype": "fp8_ds_mla"}
    assert vllm("sparse.count_kernels", folder, PROMPTS[1:2], max_num_batched_tokens=128, **settings) == (6, 0)
    found = vllm("sparse.generate", PROMPTS[::3], 2, kernels=True)
    assert HALF_LIMIT < models.compare(model, PROMPTS[::3], found)[1] < FP8_LIMIT


@pytest.mark.skipif(torch.cuda.is_available(), reason="test_vllms_indexer_with_cuda_graphs runs that class")
def test_the_class_for_nvidia_cards(vllm, whole):
    """It calls the back end past vLLM's common layer, and writes the cache with a kernel of its own."""
    if not vllm("sparse.has_fused_class"):
        pytest.skip("this vLLM has one class for every card")
    folder, model = whole
    assert "nvidia" in vllm("sparse.start", folder, "fused", dtype="float16", kv_cache_dtype="fp8_ds_mla")
    found = vllm("sparse.generate", PROMPTS[::3], 2)
    assert models.compare(model, PROMPTS[::3], found)[1] < FP8_LIMIT


@pytest.mark.gpu
def test_vllms_indexer_with_cuda_graphs(vllm, whole):
    """It needs DeepGEMM. Steps of decodes must be replayed, and so not call headway from Python."""
    vllm.restart()  # as in `test_cuda_graphs`
    (folder, model), graphs = whole, {"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [4]}
    vllm("sparse.start", folder, "vllm", dtype="bfloat16", enforce_eager=False, compilation=graphs)
    found = vllm("sparse.generate", PROMPTS, 8)
    assert models.compare(model, PROMPTS, found)[1] < 8 * HALF_LIMIT  # bfloat16 has three bits fewer
    assert 0 < found["calls"] < 2 * len(found["steps"])
