"""Under a Triton that headway does not know, Hopper kernels that do not compile give way to the portable ones."""

import os
import subprocess
import sys
import warnings

import pytest
import torch

import headway
from headway.decode.latent import ops as latent
from headway.dense import passes
from headway.dense.plan.planner import plan
from headway.runtime import launch
from tests.compiling import ROOT
from tests.dense import hopper_model
from tests.dense.conftest import forget_plans
from tests.dense.harness import GPU, HOPPER, check, draw, ints

pytestmark = pytest.mark.skipif(GPU and not HOPPER, reason="needs a Hopper GPU, or none")


def forget():
    forget_plans()
    latent._prepare.cache_clear()
    launch._builds.cache_clear()
    launch._warn_unbuilt.cache_clear()


@pytest.fixture
def refused(monkeypatch):
    """The kernels that this Triton was asked for, and could not compile: all of Gluon's."""
    build, refused = launch.build, []

    def fussy(variant, arch):
        if not GPU or variant.kernel.is_gluon():
            refused.append(variant)
            raise AttributeError("module 'gluon' has changed")
        return build(variant, arch)

    monkeypatch.setattr(launch, "KNOWN_TRITONS", ("0.0.",))
    monkeypatch.setattr(launch, "build", fussy)
    if not GPU:
        hopper_model.install(monkeypatch)
        monkeypatch.setattr(passes, "plan_for", lambda problem: plan(problem, hopper_model.CARD))
        monkeypatch.setattr(launch.Launch, "variant", property(lambda x: x.kernel.fn))  # interpreted, it has none
    forget()
    yield refused
    forget()


def test_dense_calls_take_the_portable_kernels_with_one_warning(refused):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        check(None, *draw(2, 70, heads=1))
        check(None, *draw(2, 71, heads=1), kv_lengths=ints(71, 9))
    ours = [str(x.message) for x in caught if "headway" in str(x.message)]
    assert len(ours) == 1 and "portable kernels" in ours[0]
    assert len(refused) == len(set(refused)) >= 2


@pytest.mark.gpu
def test_a_named_back_end_raises_the_compiler_s_error(refused):
    with pytest.raises(AttributeError, match="has changed"):
        headway.attention(*draw(1, 70)[:3], backend="hopper")


@pytest.mark.gpu
def test_latent_decoding_takes_the_portable_kernels(refused):
    q, cache = (torch.randn(2, n, *heads, 576, device="cuda").bfloat16() for n, heads in ((1, [16]), (77, [])))
    with pytest.warns(UserWarning, match="portable kernels"):
        out = headway.mla_decode(q, cache, ints(77, 5), scale=0.07)
    assert torch.equal(out, headway.mla_decode(q, cache, ints(77, 5), scale=0.07, backend="triton"))


WITHOUT_GLUON = """
import sys, warnings
import torch, triton

triton.__version__ = "9.0.0"
# Triton's own compiled code looks Gluon's types up once, the first time that it types an argument.
triton.runtime.jit.mangle_type(0)
for name in [name for name in sys.modules if name.startswith("triton.experimental.gluon")]:
    sys.modules[name] = None
sys.modules["triton.experimental.gluon"] = None
vars(triton.experimental).pop("gluon", None)

import headway
from headway.decode.latent import ops as latent
from headway.dense import passes
from headway.dense.plan.planner import plan
from headway.runtime.card import H100

torch.manual_seed(0)
q, k, v, dout = (torch.randn(1, 70, 1, 32).half() for _ in range(4))
inputs = [x.requires_grad_() for x in (q, k, v)]
rows, cache, lengths = torch.randn(1, 1, 16, 576).half(), torch.randn(1, 40, 576).half(), torch.tensor([33]).int()

def results(backend):
    out = headway.attention(q, k, v, backend=backend)
    decoded = headway.mla_decode(rows, cache, lengths, scale=0.07, backend=backend)
    return out, *torch.autograd.grad(out, inputs, dout), decoded

expected, portable = results("reference"), results("triton")
torch.testing.assert_close(portable, expected, atol=4e-3, rtol=0)

# As on an H100, calls that name no back end are planned for Hopper.
plan_for, choose = passes.plan_for, latent.choose
passes.plan_for = lambda problem: plan_for(problem) if problem.options.backend == "triton" else plan(problem, H100)
latent.choose = lambda work, backend, *rest: choose(work, backend, *rest) if backend else ("hopper", H100)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    assert all(map(torch.equal, results(None), portable))
ours = [str(x.message) for x in caught if "headway" in str(x.message)]
assert len(ours) == 1 and "portable kernels" in ours[0], ours

try:
    headway.attention(q, k, v, backend="hopper")
except ImportError as error:
    print(error)
"""


def test_without_gluon_the_package_imports_and_calls_take_the_portable_kernels():
    paths = [str(ROOT / "src"), os.environ.get("PYTHONPATH", "")]
    env = os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": os.pathsep.join(paths)}
    done = subprocess.run([sys.executable, "-c", WITHOUT_GLUON], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    assert "gluon" in done.stdout, "a call that names the Hopper back end shows what is missing"
