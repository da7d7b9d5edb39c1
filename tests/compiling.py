"""Compile kernels for a GPU that need not be there, under each Triton release.

The work is done in a fresh process, since this one may be running Triton's interpreter, or another release.
`HEADWAY_TRITONS` lists folders, separated by colons, that each hold one more release.
"""

import contextlib
import importlib
import inspect
import io
import json
import os
import re
import struct
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import pytest

ROOT = Path(__file__).parent.parent
TRITONS = [
    pytest.param("", id="installed"),
    *(pytest.param(path, id=Path(path).name) for path in os.environ.get("HEADWAY_TRITONS", "").split(":") if path),
]


def release_of(triton):
    """Of one of `TRITONS`, as in "3.6"."""
    return ".".join((Path(triton).name or version("triton")).split(".")[:2])


def compile_all(launches, triton, *args):
    """What each kernel of `launches(*args)` costs, by name, as a `Resources` (None for an AMD target).

    `launches` is a module-level function that yields `(name, launch, arch)`, and `triton` is one of `TRITONS`.
    """
    from headway.runtime.resources import Resources

    paths = [triton, str(ROOT / "src"), str(ROOT), os.environ.get("PYTHONPATH", "")]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "TRITON_INTERPRET": "0"}
    env["TRITON_DUMP_PTXAS_LOG"] = "1"
    command = [sys.executable, "-m", __name__, launches.__module__, launches.__name__, json.dumps(args)]
    done = subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    report = json.loads(done.stdout.splitlines()[-1])
    assert report["triton"].startswith(triton), f"{report['triton']} was imported, not the release in {triton}"
    assert report["kernels"], "nothing was compiled"
    return {name: cost and Resources(*cost) for name, cost in report["kernels"].items()}


def compiled_for(launch):
    """The launch's variant, which a kernel in Triton's interpreter cannot give. Only its constants are annotated."""
    from headway.runtime.build import Variant

    parameters = inspect.signature(launch.kernel.fn).parameters.values()
    kernel = SimpleNamespace(params=[SimpleNamespace(is_constexpr=x.annotation is not x.empty) for x in parameters])
    return Variant.of(kernel, launch.args, launch.options)._replace(kernel=launch.kernel.fn)


def check_parameters(launch, compiled):
    """The kernel takes just what `headway.runtime.driver` would pass it."""
    from headway.runtime.driver import parameters

    header = re.search(r"\.entry \w+\((.*?)\)", compiled.asm["ptx"], re.DOTALL)[1]
    declared = re.findall(r"\.param (?:\.align \d+ )?\.[a-z](\d+) [^,\[]*(?:\[(\d+)\])?", header)
    sizes = [int(bits) // 8 * int(count or 1) for bits, count in declared]
    assert sizes == [struct.calcsize(format) for format, _ in parameters(launch.values)], launch.kernel
    assert not compiled.metadata.global_scratch_size and not compiled.metadata.profile_scratch_size, launch.kernel
    assert (compiled.metadata.tmem_size or 0) <= 512, f"{launch.kernel} needs more tensor memory than an SM has"


def check_names(kernel):
    """Triton's key lists constants by name, and then by their module's address, which differs in each process."""
    values = {}
    for (name, _), (value, _) in kernel.used_global_vals.items():
        if type(value).__name__ == "constexpr":
            assert values.setdefault(name, repr(value)) == repr(value), f"{kernel} reads two constants called {name}"


def check_barriers(compiled):
    """Each keeps its bytes to the end of the kernel, as `headway.blocks.pipeline.keep_barriers` explains."""
    body = re.sub(r" loc\(.*", "", compiled.asm["ttgir"]).split("tt.func public")[1]
    made = re.findall(r"(%\S+) = ttg.local_alloc : \(\) -> !ttg.memdesc<\d+x1xi64", body)
    ending = re.search(r"(\s+ttg.local_dealloc .*)*\s+tt.return", body)[0]
    assert set(made) <= set(re.findall(r"local_dealloc (%\S+)", ending)), compiled.name
    assert made or "init_barrier" not in body, f"the barriers of {compiled.name} were not found"


def check_votes(compiled):
    """Each warp decides for itself whether to take a rare branch, so a barrier in it would hang."""
    ptx = compiled.asm["ptx"]
    if "vote.sync.any.pred found" not in ptx:
        return
    # The latent kernel's branch finds new maxima and weights, and its merge's reads and weighs with no new maximum.
    signs = {"decode_wide": r"(?s)shfl\.sync.*ex2\.approx", "merge_hopper": r"(?s)\A(?!.*max\.f32).*ld\.global.*ex2\."}
    sign = signs.get(compiled.name, r"shr\.[su]32 .*, 23;")  # the others take a weight's exponent
    branches = [block for block in re.split(r"\$L__BB\w+", ptx) if re.search(sign, block)]
    assert branches, f"the branches of {compiled.name} were not found"
    assert not any(re.search(r"\bbar(rier)?\.|wgmma", block) for block in branches), compiled.name


def check_slots(compiled):
    """A tile that a product may still be reading as its loop goes round needs a slot for every stage.

    Triton's pipeliner gives one fewer to a tile that is also read into registers, and the next load then overwrites it.
    """
    body = re.sub(r" loc\(.*", "", compiled.asm["ttgir"])
    slots = dict(re.findall(r"(%\S+) = ttg.local_alloc : \(\) -> !ttg.memdesc<(\d+)x", body))
    views = dict(re.findall(r"(%\S+) = ttg.memdesc_\w+ (%[\w.]+)", body))
    stages = compiled.metadata.num_stages
    for line, rest in re.findall(r"warp_group_dot_wait (.*?) \{pendings = [1-9](?=(.*?)scf.yield)", body, re.DOTALL):
        for tile in line.split("warp_group_dot_wait ")[-1].split(", "):
            while tile in views:
                tile = views[tile]
            awaited = "pendings = 0" in rest.split("async_copy_global_to_local")[0]
            assert awaited or int(slots.get(tile, stages)) >= stages, f"{compiled.name} overwrites {tile} in use"


def _written(instruction):
    """The registers that one of SASS sets."""
    found = re.match(r"(?:@\S+ )?(?!ST|RED)(\S+) (?:P\d, )?R(\d+)", instruction)
    if not found:
        return ()
    count = 4 if re.search(r"\.128|LDSM.*\.4", found[1]) else 2 if re.search(r"\.64\b|WIDE|CS2R$", found[1]) else 1
    count = int(found[1].split("x")[1]) // 2 if found[1].startswith("HGMMA") else count
    return range(int(found[2]), int(found[2]) + count)


def check_held(compiled):
    """In a kernel whose loops hand no operand on to their next round, none that a loop holds may change within it.

    ptxas may give such an operand the registers of a later product's.
    """
    from headway.runtime.resources import sass

    code = {int(at, 16): text for at, text in re.findall(r"/\*([0-9a-f]{4,5})\*/\s+(.*?);", sass(compiled))}
    loops = [(int(to[1], 16), at) for at, text in code.items() if (to := re.search(r"BRA.* 0x([0-9a-f]+)", text))]
    for at, text in code.items():
        around = [(end - start, start, end) for start, end in loops if start <= at <= end]
        if around and (operand := re.search(r"HGMMA\S* R\d+, R(\d+),", text)):
            _, start, end = min(around)
            before, after = (
                {x for i in range(*span, 16) for x in _written(code[i])} for span in ((start, at), (at, end))
            )
            assert not (after - before) & {int(operand[1]) + i for i in range(4)}, f"{compiled.name} overwrites {text}"


def check_depths(compiled):
    """Triton's `mma.sync` puts columns in the wrong places if a product is shallower than its four threads' values."""
    for depth, each in re.findall(r"tt\.dot .*? : tensor<\d+x(\d+)x.*?kWidth = (\d+)", compiled.asm["ttgir"]):
        assert int(depth) >= 4 * int(each), f"{compiled.name} has a product {depth} deep, with {each} to a thread"


def check_overlap(launch, compiled):
    """A kernel that may begin before the one ahead of it ends must wait for that one."""
    assert not launch.options.get("launch_pdl") or "griddepcontrol.wait" in compiled.asm["ptx"], compiled.name


if __name__ == "__main__":
    import triton

    from headway.runtime.build import build
    from headway.runtime.resources import resources

    kernels = {}
    for name, launch, arch in getattr(importlib.import_module(sys.argv[1]), sys.argv[2])(*json.loads(sys.argv[3])):
        with contextlib.redirect_stdout(io.StringIO()) as log:
            compiled = build(launch.variant, arch)
        kernels[name] = None
        check_names(launch.kernel)
        if isinstance(arch, int):
            check_parameters(launch, compiled)
            check_overlap(launch, compiled)
            if launch.kernel.is_gluon():
                check_barriers(compiled)
                check_votes(compiled)
                if compiled.name == "hopper_float32":
                    check_held(compiled)
            else:
                check_slots(compiled)
                check_depths(compiled)
            kernels[name] = resources(compiled, log.getvalue())
    print(json.dumps({"triton": triton.__file__, "kernels": kernels}))
