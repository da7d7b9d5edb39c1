"""Run every `check_` function on two ranks and on four, over gloo: `python -m THIS FOLDER [NAME]`."""

import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from headway.integrations import distributed
from tests.integrations.distributed import dtensors, models, rings


def run(rank, ranks, folder, word=""):
    store = Path(folder, f"store{ranks}").as_uri()
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=ranks, timeout=timedelta(seconds=120))
    distributed.register()
    for module in (rings, dtensors, models):
        for name, check in list(vars(module).items()):  # compiling adds names to a module
            if name.startswith("check_") and word in name and ranks in getattr(check, "ranks", (2, 4)):
                start = time.process_time()
                torch.manual_seed(0)
                check()
                if rank == 0:
                    print(f"{name} on {ranks}: {time.process_time() - start:.1f} s", flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    for count in (2, 4):
        torch.multiprocessing.start_processes(run, (count, *sys.argv[1:]), count, start_method="fork")
        print(f"{count} ranks passed", flush=True)
