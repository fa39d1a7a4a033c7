"""List the targets that `poem compile` knows."""

import argparse
import json
from typing import Any


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON document")


def list_targets() -> list[dict[str, Any]]:
    from poem_compile.cpu.targets import TARGETS, host

    here = host()
    named = {"host": here, **TARGETS} if here else TARGETS
    return [
        {
            "name": name,
            "architecture": target.architecture.name,
            "kernels": [machine.schedule for machine in target.machines],
            "runs_on": f"this machine (the default; here {target.name})" if name == "host" else target.runs_on,
        }
        for name, target in named.items()
    ]


def run(args: argparse.Namespace) -> None:
    rows = list_targets()
    if args.json:
        print(json.dumps(rows))
        return
    line = "{:<15}{:<14}{:<21}{}".format
    print(line("target", "architecture", "kernels", "runs on"))
    for row in rows:
        print(line(row["name"], row["architecture"], ", ".join(row["kernels"]), row["runs_on"]))
