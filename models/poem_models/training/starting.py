"""What a run takes from other models: its first weights, and its teacher."""

import os

from poem_models import checkpoint
from poem_models.networks.base import Network
from poem_runtime.errors import PoemError

PathLike = str | os.PathLike[str]


def copy_weights(source: Network, target: Network, name: PathLike | None) -> None:
    """Copy every tensor that fits, real or 1-bit. The last layer starts afresh unless the classes are the same."""
    wanted = target.state_dict()
    fitting = {
        key: tensor
        for key, tensor in source.state_dict().items()
        if key in wanted
        and tensor.shape == wanted[key].shape
        and ("logits" not in key.split(".") or _labels(source) == _labels(target))
    }
    sizes = [sum(tensor.numel() for tensor in tensors.values()) for tensors in (fitting, source.state_dict())]
    if type(source) is not type(target) or 4 * sizes[0] < sizes[1]:
        raise PoemError(
            f"{name} is a {source.spec.network} of another form, so {target.spec.network} cannot start from it"
        )
    target.load_state_dict(fitting, strict=False)


def teacher_for(student: Network, model: PathLike) -> Network:
    teacher = checkpoint.load(model)
    for what in ("task", "channels", "categories"):
        theirs, ours = getattr(teacher.spec, what), getattr(student.spec, what)
        if theirs != ours:
            raise PoemError(f"the teacher {model} has {what} {theirs}, but the data has {ours}")
    if _labels(teacher) != _labels(student):
        raise PoemError(f"the teacher {model} was trained on other classes than the data has")
    for what in ("normalisation", "up", "channels", "frame"):
        theirs, ours = (getattr(net.description and net.description.preprocessing, what) for net in (teacher, student))
        if theirs != ours:
            raise PoemError(f"the teacher {model} takes clouds with {what} {theirs}, but the data has {ours}")
    return teacher


def _labels(network: Network) -> tuple[str, ...] | None:
    return network.description.labels if network.description else None
