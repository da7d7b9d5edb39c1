"""The public names, signatures and flags are those in `interface.txt`.

A program that uses any of them must keep working. So a line there may gain an optional argument, and never loses
anything. `./run python -m tests.test_interface` writes the file again.
"""

import importlib
import inspect
from importlib.util import find_spec
from pathlib import Path

import typer

from headway.cli import app

PINNED = Path(__file__).with_name("interface.txt")
MODULES = ["", ".functional", ".nn", ".depth", ".tracing"]
MODULES += [
    f".compat.{name}"
    for name in ("sdpa", "flash_attn", "flash_attn_3", "flash_attn_4", "flash_mla", "flex_attention", "mixed_mla")
]
MODULES += [f".integrations.{name}" for name in ("transformers", "diffusers", "jax", "distributed", "vllm")]
# What the package needs of its own classes, and a program may not rely on.
INTERNAL = {"Mask.__init__", "Stream.__init__", "Stream.begin"}
INTERNAL |= {
    f"Trace.{name}" for name in ("axes", "fitting", "most_listed", "patches", "runnable", "sheet", "sheet_number")
}


def signature(function):
    """Without annotations, whose spelling depends on the libraries' versions."""
    parameters = [x.replace(annotation=x.empty) for x in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(parameters))


def lines_of(name, x):
    if inspect.isclass(x):
        members = sorted(member for member in vars(x) if f"{x.__name__}.{member}" not in INTERNAL)
        yield name + (signature(x) if "__init__" in members or hasattr(x, "_fields") else "")
        for member in members:
            if not member.startswith("_") and member not in getattr(x, "_fields", ()):
                yield from lines_of(f"{name}.{member}", getattr(x, member))
    else:
        yield name + (signature(x) if callable(x) else "")


def interface(without=()):
    for module in (importlib.import_module(f"headway{name}") for name in MODULES if f"headway{name}" not in without):
        for name in sorted(module.__all__):
            yield from lines_of(f"{module.__name__}.{name}", getattr(module, name))
    for name, command in typer.main.get_command(app).commands.items():
        yield from (f"headway {name} {flag}" for x in command.params for flag in x.opts + x.secondary_opts)


def test_the_interface_is_as_pinned():
    """The CUDA lock has neither diffusers nor JAX."""
    absent = tuple(f"headway.integrations.{name}" for name in ("diffusers", "jax") if find_spec(name) is None)
    assert list(interface(absent)) == [line for line in PINNED.read_text().splitlines() if not line.startswith(absent)]


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in interface()))
