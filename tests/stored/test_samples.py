"""What users have stored opens whole, and means what it did. Never rewrite a sample: a new format gets a new one."""

import json
from pathlib import Path

import pytest
import torch

import headway
from headway.bench.records import FORMAT_VERSION
from headway.report.formats import read_results
from tests import commands
from tests.latent.harness import DEVICE, Case, every_backend, ints, normal, same_bits

HERE = Path(__file__).parent


def load(name):
    return torch.load(HERE / name, map_location=DEVICE, weights_only=True)


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_benchmark_records(version):
    path = HERE / f"records_v{version}.jsonl"
    records, (measurements, warnings) = [json.loads(line) for line in path.read_text().splitlines()], read_results(path)
    assert not warnings and {each.family for each in measurements} == {"attention", "latent", "depth", "host"}
    times = [(record["impl"], record["lat_ms"] and record["lat_ms"]["p50"]) for record in records]
    assert [(each.impl, each.ms) for each in measurements] == times
    output = commands.headway("report", path).output
    assert all(record["wl"]["name"] in output for record in records)


@every_backend
@pytest.mark.parametrize("format", ["fp8", "mxfp4"])
def test_quantised_caches(backend, format):
    stored = load("caches_v1.pt")
    data, scale, values = (stored[format][name] for name in ("data", "scale", "values"))
    assert torch.equal(headway.dequantize_latents(data, scale, torch.float32), values)
    given = {"scale": scale} if format == "fp8" else {}
    assert all(map(same_bits, headway.quantize_latents(stored["latents"], format, **given), (data, scale)))
    Case(normal(1, 1, 16, 576), data, ints([3]), [values[0]], {"cache_scale": scale}).check(backend)


@pytest.mark.parametrize("backend", ["triton", "reference"])
@pytest.mark.parametrize("format", ["fp8_blocks", "fp8_v4", "mxfp8"])
def test_caches_that_hold_their_scales(backend, format):
    stored = load("token_caches_v1.pt")
    data, values = stored[format]["data"], stored[format]["values"].float()
    assert torch.equal(headway.dequantize_latents(data, None, torch.float32), values)
    assert torch.equal(headway.quantize_latents(stored["latents"][..., : values.shape[-1]], format)[0], data)
    Case(normal(1, 1, 16, values.shape[-1]), data, ints([2]), [values[0]], {}).check(backend)


def test_the_state_dict_of_attention_residuals():
    stored, residuals = load("residuals_v1.pt"), headway.nn.AttentionResiduals(8, 5, 2, device=DEVICE)
    residuals.load_state_dict(stored["state"])
    stream = residuals.start(stored["embedding"])
    for _ in range(5):
        stream.add(stream.read().sin())
    torch.testing.assert_close(stream.finish(), stored["output"])
