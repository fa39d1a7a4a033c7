"""Where a run takes place: the device, its precision, and this process's place among those that torchrun started."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import distributed, nn

from poem_runtime.errors import PoemError


@dataclass(frozen=True)
class Machine:
    device: torch.device
    rank: int = 0
    processes: int = 1

    @property
    def precision(self) -> torch.dtype:
        if self.device.type != "cuda":
            return torch.float32
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.precision, enabled=self.precision != torch.float32)

    def replicate(self, module: nn.Module) -> nn.Module:
        if self.processes == 1:
            return module
        return nn.parallel.DistributedDataParallel(module, find_unused_parameters=True)  # T-Nets may rest

    def mean(self, value: torch.Tensor) -> float:
        """The same in every process, so that all of them stop together when it is not finite."""
        total = value.detach().float().clone()
        if self.processes > 1:
            distributed.all_reduce(total)
        return total.item() / self.processes


@contextmanager
def join(device_name: str | None) -> Iterator[Machine]:
    """Choose the device and, under torchrun, join the process group."""
    device = _device(device_name)
    starts_group = int(os.environ.get("WORLD_SIZE", 1)) > 1 and not distributed.is_initialized()
    if starts_group:
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        if distributed.is_available() and distributed.is_initialized():
            yield Machine(device, distributed.get_rank(), distributed.get_world_size())
        else:
            yield Machine(device)
    finally:
        if starts_group:
            distributed.destroy_process_group()


def _device(name: str | None) -> torch.device:
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    if name == "cpu":
        return torch.device("cpu")
    number = os.environ.get("LOCAL_RANK", "0") if name == "cuda" else name.removeprefix("cuda:")
    if not name.startswith("cuda") or not number.isdecimal():
        raise PoemError(f"unknown device {name!r}; choose cpu, cuda or cuda:N")
    if int(number) >= torch.cuda.device_count():
        raise PoemError(f"cannot train on cuda:{number}: PyTorch finds {torch.cuda.device_count()} CUDA devices")
    torch.cuda.set_device(int(number))
    return torch.device("cuda", int(number))
