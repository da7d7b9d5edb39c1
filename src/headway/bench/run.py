"""What one `headway bench` command hands to each benchmark."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

import torch
from rich.console import Console
from rich.table import Table

from headway.bench.records import RecordWriter
from headway.testing.environment import stand_in_notice
from headway.testing.tables import show_whole

OURS = "headway"
W = TypeVar("W", bound=Any)


@dataclass
class Run:
    """The command's options, and where its results go.

    `peers` is None unless the command restricts them. A benchmark adds to `failed` the rows on which headway itself
    failed, and the command then exits with status 1.
    """

    device: torch.device
    records: RecordWriter
    peers: Sequence[str] | None = None
    show_all: bool = False
    seed: int = 0
    peaked: bool = False
    backend: str | None = None
    plans: bool = False
    console: Console = field(default_factory=lambda: Console(markup=False, highlight=False, emoji=False))
    failed: list[str] = field(default_factory=list)

    def sized(self, workload: W) -> W:
        """Rows of the suites always shrink on the CPU."""
        return workload if self.device.type == "cuda" else cast(W, workload.small())

    def wants(self, peer: str) -> bool:
        return self.peers is None or peer in self.peers

    def progress(self, text: str) -> None:
        """A plain line on standard error. A live display's thread would disturb the timings."""
        Console(stderr=True, markup=False, highlight=False).print(text, style="dim", soft_wrap=True)

    def say(self, text: str) -> None:
        self.console.print(text, soft_wrap=True)

    def show(self, table: Table) -> None:
        show_whole(self.console, table)
        if notice := stand_in_notice():
            self.say(notice)
