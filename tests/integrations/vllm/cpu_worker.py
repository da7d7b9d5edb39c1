"""vLLM's CPU worker, less what it needs of the compiled files."""

import os
import tempfile

import torch
from triton.runtime import interpreter
from vllm.model_executor.layers import utils
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker.cpu_worker import CPUWorker

from tests.integrations.vllm import cpu_latent

cpu_latent.install()
topk_topp_sampler.HAS_TRITON = False  # its kernel does not run in the interpreter
utils.check_cpu_sgl_kernel = lambda *_: False  # a compiled product, which it takes on a CPU with AMX
# Triton 3.6's interpreter takes no bool as a kernel's argument, and vLLM's drafter passes one.
convert = interpreter._implicit_cvt
interpreter._implicit_cvt = lambda x: convert(int(x) if isinstance(x, bool) else x)

operators = torch.library.Library("_C", "FRAGMENT")
operators.define("init_cpu_memory_env(int[] nodes) -> ()")
operators.impl("init_cpu_memory_env", lambda nodes: None, "CompositeExplicitAutograd")
# Layers look these up even when they run their forms in plain PyTorch.
for name in ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul"):
    operators.define(f"{name}(Tensor(a!) out, Tensor x) -> ()")


class Worker(CPUWorker):
    def init_device(self):
        """Its one rank meets in a file, so that nothing listens on a port for it."""
        self.distributed_init_method = f"file://{tempfile.mkdtemp(dir=os.environ['VLLM_CACHE_ROOT'])}/store"
        super().init_device()
