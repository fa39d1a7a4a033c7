"""List the pretrained models with their cards, and the networks that can be trained."""

import argparse
import json
from typing import Any

from poem_models import pretrained
from poem_models.registry import NETWORKS
from poem_runtime.errors import PoemError

_CAVEAT = (
    "Scores are the compiled artifact's, on subsets of the test splits: not exactly comparable with published ones."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME", help="show this model's card alone")
    parser.add_argument("--json", action="store_true", help="print the cards as one JSON object")


def run(args: argparse.Namespace) -> None:
    cards = pretrained.cards()
    if args.name:
        if args.name not in cards:
            raise PoemError(f"no pretrained model {args.name!r}; choose from {', '.join(cards)}")
        cards = {args.name: cards[args.name]}
    if args.json:
        print(json.dumps(cards, indent=2))
        return
    for name, card in cards.items():
        print(name, *(f"  {label:<10}{text}" for label, text in _lines(card).items()), "", sep="\n")
    print(_CAVEAT)
    if not args.name:
        print("\nNetworks for `poem train`")
        for name, entry in NETWORKS.items():
            print(f"  {name:<15}{entry.summary} ({', '.join(entry.tasks)})")


def _lines(card: dict[str, Any]) -> dict[str, str]:
    data, tuning = card["data"], card.get("fine_tuning")
    lines = {
        "score": f"{100 * card['score']:.1f}% {card['metric']}",
        "limits": card["limits"],
        "test set": data["test"],
        "data": f"{data['name']}; {data['authors']}",
        "terms": data["terms"],
        "weights": f"{card['bytes'] / 1000:.0f} kB, packed",
        "update": card["update"],
        "training": f"{card['cpu_minutes']:.0f} minutes on {card['hardware']}",
        "command": card["command"],
    }
    return lines | ({"then": f"{tuning['command']} ({tuning['cpu_minutes']:.0f} minutes)"} if tuning else {})
