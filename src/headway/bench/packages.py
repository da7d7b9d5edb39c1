"""Peers that come in packages of their own, which may be absent or built without what a row needs."""

import functools
import importlib
from types import ModuleType

FLASH3, FLASH4 = "flash_attn_3._C", "flash_attn.cute"


class Unavailable(Exception):
    """A peer cannot be asked for this at all. Its class's name is the kind of failure that the records hold."""


@functools.cache
def import_failure(module: str) -> str | None:
    try:
        importlib.import_module(module)
    except Exception as error:  # an extension built for another PyTorch raises all sorts
        return f"cannot import {module}: {error}"
    return None


def load(module: str) -> ModuleType:
    if reason := import_failure(module):
        raise Unavailable(reason)
    return importlib.import_module(module)
