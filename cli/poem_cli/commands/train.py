"""Train a 1-bit or float network on a data set."""

import argparse
import json
from dataclasses import fields
from typing import Any

from poem_models.recipe import Recipe
from poem_models.registry import NETWORKS
from poem_runtime.format.description import CHANNEL_WIDTHS, NORMALISATIONS, TASKS, UP_AXES

_READING = ("channels", "normalisation", "up", "columns", "classes", "ignore", "validate", "block")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("network", metavar="NETWORK", choices=NETWORKS, help=", ".join(NETWORKS))
    parser.add_argument(
        "--data", required=True, action="append", metavar="PATH", help="a data set's file or folder, or 'shapes'"
    )
    parser.add_argument("-o", "--out", required=True, metavar="CHECKPOINT", help="written after every epoch")
    parser.add_argument("--task", choices=TASKS, help="default: classify, but poemnet-scene segments")
    parser.add_argument("--float", action="store_true", help="keep every layer real")
    parser.add_argument(
        "--option", action="append", default=[], type=_option, metavar="NAME=VALUE", help="of the network"
    )
    parser.add_argument("--from", dest="start_from", metavar="MODEL", help="start from these weights")
    parser.add_argument("--teacher", metavar="MODEL", help="distil this model's answers")
    parser.add_argument("--resume", action="store_true", help="continue the run in CHECKPOINT, if there is one")
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: cuda if there is one)")
    parser.add_argument("--quiet", action="store_true", help="show no progress bar")

    reading = parser.add_argument_group("reading the data")
    reading.add_argument("--channels", nargs="+", choices=CHANNEL_WIDTHS, help="inputs besides x, y and z")
    reading.add_argument("--normalisation", choices=NORMALISATIONS, help="default: unit-sphere; centre keeps sizes")
    reading.add_argument("--up", choices=UP_AXES, help="the data's up axis, where its layout does not say")
    reading.add_argument("--columns", metavar="N|NAMES", help="a point's values, if files do not say: 6, or id,y,x,z")

    scenes = parser.add_argument_group("scenes", "For labelled scans, --data may be repeated. FOLDER: limits a rule.")
    scenes.add_argument("--classes", nargs="+", metavar="CODES=NAME", help="as in 2=ground 5,3,4=vegetation")
    scenes.add_argument("--ignore", nargs="+", metavar="CODES", help="as in 0 64-255 delft:1")
    scenes.add_argument("--validate", nargs="+", metavar="PLACE", help="the places, folders or files to hold out")
    scenes.add_argument("--block", type=float, metavar="METRES", help="the blocks' side, for PointNet and its kin")

    recipe = parser.add_argument_group("recipe", "Some networks have defaults of their own, as have folders of scans.")
    for setting in fields(Recipe):
        kind: dict[str, Any] = {"type": type(setting.default), "metavar": "N"}
        if isinstance(setting.default, bool):
            kind = {"action": argparse.BooleanOptionalAction}
        elif setting.metadata["choices"]:
            kind = {"choices": setting.metadata["choices"]}
        meaning = f"{setting.metadata['help']} (default: {setting.default})".replace("%", "%%")
        recipe.add_argument(f"--{setting.name.replace('_', '-')}", help=meaning, **kind)


def _option(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    try:
        return name.replace("-", "_"), json.loads(value.lower() or "true")
    except ValueError:
        return name.replace("-", "_"), value


def run(args: argparse.Namespace) -> None:
    from poem_models.allocator import keep_freed_memory
    from poem_models.training import train

    keep_freed_memory()
    settings = {setting.name: getattr(args, setting.name) for setting in fields(Recipe)}
    train(
        args.network,
        args.data,
        args.out,
        task=args.task,
        binary=not args.float,
        options=dict(args.option),
        reading={name: getattr(args, name) for name in _READING if getattr(args, name)},
        start_from=args.start_from,
        teacher=args.teacher,
        resume=args.resume,
        device=args.device,
        progress=not args.quiet,
        **{name: value for name, value in settings.items() if value is not None},
    )
