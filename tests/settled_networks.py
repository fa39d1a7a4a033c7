"""Untrained built-in networks whose batch norms hold real statistics, so that all their bits vary with the cloud."""

import numpy as np
import torch

import poem_models
from poem_models.layers import BatchNorm, PReLU

CLASSES, CATEGORIES = 7, 3


def blobs(count, points, channels=3, seed=0):
    """Clouds in the unit ball, each with its own proportions and skew, and with no tied distances."""
    random = np.random.default_rng(seed)
    clouds = random.normal(size=(count, points, channels)) * random.uniform(0.2, 1, (count, 1, channels))
    clouds += random.uniform(-0.5, 0.5, (count, 1, channels)) * clouds**2
    clouds -= clouds.mean(axis=1, keepdims=True)
    return (clouds / np.linalg.norm(clouds[..., :3], axis=2).max(axis=1)[:, None, None]).astype(np.float32)


def degenerate_clouds(channels=3):
    blob = blobs(1, 24, channels)[0]
    return {
        "origin": np.zeros((1, channels), np.float32),
        "one point": blob[:1],
        "line": blob[:, :1] * blob[0],
        "plane": blob * (np.arange(channels) != 2),
        "repeated": np.tile(blob[:3], (8, 1)),
    }


def untrained(name, task="classify", binary=True, **options):
    """`task` is classify, parts or scenes. Scenes have six channels, where the network takes them."""
    torch.manual_seed(0)
    sizes = {"categories": CATEGORIES * (task == "parts"), "channels": 3}
    if task == "scenes" and name != "tetrasphere":
        sizes["channels"] = 6
    return poem_models.create(name, CLASSES, task if task == "classify" else "segment", binary, **sizes, **options)


@torch.no_grad()
def settled(name, task="classify", binary=True, *, points=100, **options):
    """In eval mode, with some negative gains and slopes, as training leaves them."""
    net = untrained(name, task, binary, **options)
    for path, layer in net.named_modules():
        if isinstance(layer, BatchNorm):
            layer.momentum = 1.0
            layer.weight.normal_(0.8, 0.5)
            layer.bias.normal_(0, 0.2)
        elif isinstance(layer, PReLU):
            layer.slope.normal_(0.2, 0.2)
        elif path.endswith("align.entries"):
            (layer.scale if binary else layer.weight).uniform_(-0.05, 0.05)
    net(torch.from_numpy(blobs(6, points, net.spec.channels, seed=1)), torch.arange(6) % CATEGORIES)
    return net.eval()
