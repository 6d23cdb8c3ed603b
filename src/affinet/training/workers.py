"""The processes of one run: just this one, or those that ``torchrun`` started."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel


@dataclass(frozen=True)
class Workers:
    rank: int = 0
    count: int = 1
    host_group: Any = None
    """Carries small values between hosts, so that agreeing on them never waits for a GPU."""

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def agree(self, value: Any) -> Any:
        """The leader's value, in every process."""
        box = [value]
        if self.count > 1:
            distributed.broadcast_object_list(box, 0, self.host_group)
        return box[0]

    def in_step(self, module: nn.Module) -> nn.Module:
        """The module, with its gradients averaged over the processes."""
        if self.count == 1:
            return module
        # DDP regroups gradients after a run's first step, unless it looks for unused ones. Past two
        # processes that changes the order of sums, and a resumed run would drift.
        return DistributedDataParallel(module, find_unused_parameters=self.count > 2)

    def share_buffers(self, module: nn.Module) -> None:
        """Give every process the leader's batch statistics."""
        for buffer in module.buffers() if self.count > 1 else ():
            distributed.broadcast(buffer, 0)


def is_leader() -> bool:
    return int(os.environ.get("RANK", "0")) == 0


def _default_device() -> str:
    if torch.cuda.is_available():
        return "cuda"
    # Processes cannot share gradients on MPS, and before 2.13 its grid_sample is incomplete.
    alone = int(os.environ.get("WORLD_SIZE", "1")) == 1
    usable = torch.backends.mps.is_available() and torch.__version__ >= "2.13"
    return "mps" if alone and usable else "cpu"


def choose_device(device: str | torch.device | None) -> torch.device:
    """The named device, or else this process's GPU if there is one."""
    try:
        chosen = torch.device(device or _default_device())
    except RuntimeError:
        raise ValueError(f'expected a device such as "cpu" or "cuda:0", got {device!r}') from None
    if chosen.type == "cuda" and not torch.cuda.is_available():
        raise ValueError(f"the device {device!r} was asked for, but PyTorch finds no GPU")
    if chosen.type == "mps" and not torch.backends.mps.is_available():
        raise ValueError(f"the device {device!r} was asked for, but PyTorch finds no Apple GPU")
    if chosen.type == "cuda" and chosen.index is None:
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())))
    return chosen


@contextmanager
def joined_workers(device: torch.device) -> Iterator[Workers]:
    """Join ``torchrun``'s process group, unless the caller has, or there is none."""
    joined = distributed.is_available() and distributed.is_initialized()
    joins = not joined and int(os.environ.get("WORLD_SIZE", "1")) > 1
    if not joined and not joins:
        yield Workers()
        return
    if joins:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        host_group = (
            None if distributed.get_backend() == "gloo" else distributed.new_group(backend="gloo")
        )
        yield Workers(distributed.get_rank(), distributed.get_world_size(), host_group)
    finally:
        if joins:
            distributed.destroy_process_group()
