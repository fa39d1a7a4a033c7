"""Training the built-in networks. `train` is `poem train` as a function."""

from poem_models.training.trainer import train

__all__ = ["train"]
