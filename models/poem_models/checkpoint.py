"""Checkpoints are safetensors files, so loading one runs no code.

The metadata key "poem" holds JSON: `format`, the network's `spec`, its `description` and a `training` record. Tensors
are named as in the state dict. A packed file has NAME.bits (rows of signs, lowest bit first, 1 for +1) and
NAME.magnitude in place of each 1-bit layer's weights. An unfinished run adds Adam's state under "optimizer/".
"""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from poem_models import pretrained
from poem_models.layers import BinaryLinear
from poem_models.networks.base import Network, Spec
from poem_models.registry import create
from poem_runtime import kinds
from poem_runtime.errors import PoemError
from poem_runtime.files import write_atomically
from poem_runtime.format.description import Description

FORMAT = 1
_OPTIMIZER = "optimizer/"


@dataclass(frozen=True)
class Checkpoint:
    network: Network
    training: dict[str, Any]
    optimizer: dict[str, Tensor]  # empty once the run has finished


def save(
    network: nn.Module,
    path: str | os.PathLike[str],
    *,
    packed: bool = False,
    training: dict[str, Any] | None = None,
    optimizer: dict[str, Tensor] | None = None,
    replaces: kinds.Kind = kinds.SAVED_NETWORK,
) -> None:
    """Write a built-in network. Packing keeps its answers exactly and drops the latent weights' sizes."""
    if not isinstance(network, Network):
        raise PoemError(f"{type(network).__name__} is not a built-in network; save its state_dict, or export it")
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in network.state_dict().items()}
    if packed:
        for name in _binary_weights(network):
            weights = tensors.pop(name)
            tensors[f"{name}.bits"] = torch.from_numpy(np.packbits(weights.numpy() > 0, axis=1, bitorder="little"))
            tensors[f"{name}.magnitude"] = weights.abs().mean().clamp(min=1e-6)
    tensors |= {_OPTIMIZER + name: tensor.cpu() for name, tensor in (optimizer or {}).items()}
    header = {
        "format": FORMAT,
        "spec": asdict(network.spec),
        "description": network.description.to_json() if network.description else None,
        "training": training or {},
    }
    write_atomically(path, safetensors.torch.save(tensors, {"poem": json.dumps(header)}), replaces)


def load(model: str | os.PathLike[str]) -> Network:
    """The network in a checkpoint, or a pretrained one by name, in eval mode."""
    return read(model).network


def read(model: str | os.PathLike[str]) -> Checkpoint:
    path = pretrained.locate(model)
    header, tensors = _open(path)
    optimizer = {name.removeprefix(_OPTIMIZER): tensors.pop(name) for name in list(tensors) if _OPTIMIZER in name}
    try:
        network = _build(Spec(**header["spec"]), tensors)
        if header["description"]:
            network.description = Description.from_json(header["description"])
        return Checkpoint(network.eval(), dict(header["training"]), optimizer)
    except (KeyError, TypeError, ValueError, IndexError, RuntimeError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else str(error).splitlines()[0]
        raise PoemError(f"{path}: the checkpoint is damaged: {cause}") from error


def _open(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})["poem"])
            version = header["format"]
            names = file.keys() if version == FORMAT else []
            tensors = {name: file.get_tensor(name).clone() for name in names}
    except OSError as error:
        raise PoemError(f"cannot read {path}: {error.strerror or error}") from error
    except safetensors.SafetensorError as error:
        raise PoemError(f"{path}: not a checkpoint, or a truncated one (expected safetensors; {error})") from error
    except (KeyError, TypeError, ValueError) as error:
        raise PoemError(f"{path}: a safetensors file, but not a poem-edge checkpoint") from error
    if version != FORMAT:
        raise PoemError(f"{path}: checkpoint format {version!r}, but this release reads {FORMAT}; upgrade poem-edge")
    return header, tensors


def _build(spec: Spec, tensors: dict[str, Tensor]) -> Network:
    widest = max((size for tensor in tensors.values() for size in tensor.shape), default=0)
    if max(spec.classes, spec.channels, spec.categories) > widest:
        raise PoemError("its header describes a larger network than its tensors hold")
    with torch.random.fork_rng(devices=[]):
        sizes = {"channels": spec.channels, "categories": spec.categories}
        network = create(spec.network, spec.classes, spec.task, spec.binary, **sizes, **spec.options)
    expected = network.state_dict()
    for name in _binary_weights(network):
        if (bits := tensors.pop(f"{name}.bits", None)) is not None:
            positive = np.unpackbits(bits.numpy(), axis=1, bitorder="little")[:, : expected[name].shape[1]]
            tensors[name] = (torch.from_numpy(positive).float() * 2 - 1) * tensors.pop(f"{name}.magnitude")
    if strangers := tensors.keys() - expected.keys():
        raise PoemError(f"{spec.network} has no tensor {min(strangers)!r}")
    for name, wanted in expected.items():
        if tensors[name].shape != wanted.shape:
            raise PoemError(f"{name} has shape {tuple(tensors[name].shape)}, not {tuple(wanted.shape)}")
        if not tensors[name].isfinite().all():
            raise PoemError(f"{name} is not finite")
    network.load_state_dict(tensors)
    return network


def _binary_weights(network: nn.Module) -> list[str]:
    return [f"{name}.weight" for name, layer in network.named_modules() if isinstance(layer, BinaryLinear)]
