"""The benchmarks, and which of their rows a command line selects."""

import difflib
import fnmatch
import importlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Protocol, cast

if TYPE_CHECKING:
    from headway.bench.run import Run

# Each benchmark's module, and its suites. A module is imported only when a command may select one of its rows.
BENCHMARKS: dict[str, tuple[str, ...]] = {
    "headway.bench.dense": (
        "models",
        "hot",
        "self",
        "padded",
        "cross",
        "set",
        "long",
        "few-queries",
        "flux",
        "causal",
        "wide",
        "fp8",
        "variants",
        "random",
    ),
    "headway.bench.dense.host": ("host",),
    "headway.bench.decode": ("decode", "serving"),
    "headway.bench.latent": ("mla",),
    "headway.bench.sparse": ("sparse-mla",),
    "headway.bench.depth": ("depth",),
}

# The peers that use none of Hopper's own instructions, and so run on it as they would on an older card.
_OLDER_PEERS = ("flash2", "efficient", "flashinfer-fa2", "flashinfer-fa2-fp8", "flashinfer-cuda-cores")


class Benchmark(Protocol):
    """What a module in `BENCHMARKS` defines."""

    PEERS: Sequence[str]
    """The names that `--peers` may choose from."""

    DEFAULT_ROWS: Sequence[str]
    """Its share of the command with no arguments, which should be quick. It may be empty."""

    def suites(self) -> Mapping[str, Sequence[str]]:
        """The names of each suite's rows. No two benchmarks share a name."""

    def run_rows(self, names: Sequence[str], run: "Run") -> None:
        """Measure the rows (scaled down, on the CPU), write their records, and show their table."""


class SelectionError(ValueError):
    """An argument names nothing."""


def suite_names() -> list[str]:
    return [suite for suites in BENCHMARKS.values() for suite in suites]


def load(module: str) -> Benchmark:
    return cast(Benchmark, importlib.import_module(module))


def select(patterns: Sequence[str]) -> dict[str, list[str]]:
    """Row names by module, in the order asked for and each once. A pattern is a suite, a row, or a glob of either."""
    if not patterns:
        return {module: list(rows) for module in BENCHMARKS if (rows := load(module).DEFAULT_ROWS)}
    chosen: dict[str, dict[str, None]] = {}
    for pattern in patterns:
        owners = [module for module, suites in BENCHMARKS.items() if pattern in suites] or list(BENCHMARKS)
        known = [
            (module, suite, row) for module in owners for suite, rows in load(module).suites().items() for row in rows
        ]
        matches = [(module, row) for module, suite, row in known if fnmatch.filter((suite, row), pattern)]
        if not matches:
            close = difflib.get_close_matches(pattern, [*suite_names(), *(row for _, _, row in known)], 1)
            hint = f" Did you mean {close[0]!r}?" if close else ""
            raise SelectionError(f"no suite or row matches {pattern!r}.{hint} Suites: {', '.join(suite_names())}")
        for module, row in matches:
            chosen.setdefault(module, {})[row] = None
    return {module: list(names) for module, names in chosen.items()}


def older_peers(modules: Sequence[str]) -> list[str]:
    """The fair peers of a stand-in. A benchmark that has none keeps all its own."""
    each = ([peer for peer in load(x).PEERS if peer in _OLDER_PEERS] or load(x).PEERS for x in modules)
    return list(dict.fromkeys(peer for peers in each for peer in peers))


def select_peers(text: str, modules: Sequence[str]) -> list[str]:
    """The peers in a comma-separated list, each of which must belong to one of the modules."""
    known = list(dict.fromkeys(peer for module in modules for peer in load(module).PEERS))
    names = list(dict.fromkeys(name.strip() for name in text.split(",")))
    for name in names:
        if name not in known:
            raise SelectionError(f"{name!r} is not a peer of the selected rows. Theirs are: {', '.join(known)}")
    return names
