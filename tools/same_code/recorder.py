"""Make each call as if on each card, and note what it would launch."""

import hashlib
import multiprocessing
import re
import sys
from collections.abc import Sequence
from typing import Any
from unittest import mock

import calls
import torch

from headway.runtime import card as cards
from headway.runtime.arguments import Pointer, Tiles
from headway.runtime.build import Variant, build
from headway.runtime.launch import Chain, Launch
from headway.runtime.resources import sass

CARDS = {name: x for name, x in vars(cards).items() if isinstance(x, cards.Card) and x.arch}
_variants: dict[tuple[Variant, int], int] = {}


def _described(launch: Launch, buffers: dict[str, torch.Tensor], numbers: dict[str | None, int]) -> dict[str, Any]:
    """Buffers are numbered as they first appear, since their names may change."""

    def plain(value: Any) -> str:
        if not isinstance(value, Pointer | Tiles):
            return str(value)
        size = buffers[value.name].nbytes if value.name in buffers else 0
        return str(value).replace(repr(value.name), f"{numbers.setdefault(value.name, len(numbers))} of {size} bytes")

    arguments = {str(i): plain(value) for i, value in enumerate(launch.values)}
    return {"grid": launch.grid, "options": launch.options, "arguments": arguments}


def _machine_code(number: int) -> dict[str, Any]:
    """The instructions alone: a binary also holds names and line numbers."""
    compiled = build(*list(_variants)[number])
    instructions = "\n".join(re.findall(r"/\*[0-9a-f]{4,}\*/(.*?);", sass(compiled)))
    assert instructions, compiled.name
    digest = hashlib.sha256(instructions.encode()).hexdigest()[:16]
    return {"sass": digest, "shared bytes": compiled.metadata.shared}


def record(only: str, compiled_cards: Sequence[str]) -> dict[str, Any]:
    cases: dict[str, Any] = {}
    noted: list[tuple[Launch, dict[str, torch.Tensor]]] = []
    to_compile: list[tuple[dict[str, Any], int]] = []

    def note(chain: Chain, buffers: Sequence[torch.Tensor], *_: Any) -> None:
        named = dict(zip(chain.names, buffers, strict=True)) | {n: x.allocate() for n, x in chain.scratch.items()}
        noted.extend((launch, named) for launch in chain.launches)

    for card_name, card in CARDS.items():
        with (
            mock.patch.multiple(cards, interpreting=lambda: True, INTERPRETER=card),
            mock.patch.object(Launch, "__call__", lambda launch, buffers: noted.append((launch, dict(buffers)))),
            mock.patch.object(Chain, "__call__", note),
        ):
            _forget()
            for name, call in calls.every(card.arch):
                if re.search(only, name := f"{card_name} {name}"):
                    noted.clear()
                    cases[name], numbers = {"plan": {"name": call()}}, {None: 0}
                    assert noted, f"{name} launched nothing"
                    for i, (launch, buffers) in enumerate(noted):
                        cases[name][f"launch {i}"] = each = _described(launch, buffers, numbers)
                        if card_name in compiled_cards:
                            to_compile.append((each, _variants.setdefault((launch.variant, card.arch), len(_variants))))
    with multiprocessing.get_context("fork").Pool() as pool:
        codes = pool.map(_machine_code, range(len(_variants)), 1)
    for each, number in to_compile:
        each |= codes[number]
    return cases


def _forget() -> None:
    """The package keeps plans by device, and the CPU stands for one card after another."""
    for name, module in list(sys.modules.items()):
        for value in list(vars(module).values()) if name.startswith("headway") else ():
            if hasattr(type(value), "cache_clear"):
                value.cache_clear()
