"""Reading what `poem bench --json` and `poem-run bench --json` print."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from poem_runtime.errors import PoemError
from poem_runtime.format.manifest import Manifest

MAX_BENCH_BYTES = 4 << 20
NUMBER = (int, float)


def network_of(identity: str) -> str:
    """The part of an artifact's id that is the same for every target."""
    return identity.partition("-")[0]


def read_bench(path: str | os.PathLike[str], *manifests: Manifest) -> dict[str, Any]:
    try:
        with Path(path).open("rb") as file:
            content = file.read(MAX_BENCH_BYTES + 1)
        if not 0 < len(content) <= MAX_BENCH_BYTES:
            raise PoemError("too large to be a benchmark result" if content else "the file is empty")
        return check_bench(json.loads(content), *manifests) | {"source": Path(path).name}
    except OSError as error:
        raise PoemError(f"cannot read {path}: {error.strerror}") from error
    except PoemError as error:
        raise PoemError(f"{path}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise PoemError(f"{path}: not the JSON of `poem bench --json` ({error})") from error


def owner(identity: str, manifests: Sequence[Manifest]) -> int:
    """Which of `manifests` a benchmark belongs to: its own artifact, or else its network built for another target."""
    identities = [manifest.id for manifest in manifests]
    networks = list(map(network_of, identities))
    if network_of(identity) not in networks:
        raise PoemError(f"it timed another artifact, {identity[:32]!r}, whose network is not {' or '.join(networks)}")
    return identities.index(identity) if identity in identities else networks.index(network_of(identity))


def check_bench(bench: Any, *manifests: Manifest) -> dict[str, Any]:
    """The figures that a report uses, once it is certain that they are well formed and one of these networks'."""
    identity = _field(bench, "artifact", str)
    manifest = manifests[owner(identity, manifests)]
    latency = {name: _field(_field(bench, "latency_ms", dict), name, NUMBER) for name in ("min", "median", "p99")}
    if not 0 <= latency["min"] <= latency["median"] <= latency["p99"] or not latency["median"]:
        raise PoemError("its latencies must be positive, with min <= median <= p99")
    device = _field(bench, "device", dict)
    profile = [
        {"kernel": _field(step, "kernel", str), "layer": _field(step, "layer", str), "ms": _field(step, "ms", NUMBER)}
        for step in _field(bench, "profile", list, optional=True) or []
    ]
    if profile and identity == manifest.id and len(profile) != len(manifest.kernels):
        raise PoemError(f"its profile has {len(profile)} kernels, and the artifact {len(manifest.kernels)}")
    return {
        "artifact": identity,
        "source": _field(bench, "source", str, optional=True),
        "device": {
            **{name: _field(device, name, str, optional=True) for name in ("architecture", "board", "cpu")},
            "throttled": _field(device, "throttled", bool, optional=True),
        },
        "target": _field(bench, "target", str),
        "schedule": _field(bench, "schedule", str),
        "points": _field(bench, "points", int),
        "threads": _field(bench, "threads", int),
        "clouds": _field(bench, "clouds", str, optional=True),
        "emulated": _field(bench, "emulated", bool),
        "latency_ms": latency,
        "peak_memory_bytes": _field(bench, "peak_memory_bytes", int, optional=True),
        "profile": profile,
    }


def _field(record: Any, name: str, kind: type | tuple[type, ...], optional: bool = False) -> Any:
    value = record.get(name) if isinstance(record, dict) else None
    if value is None and optional:
        return None
    if value is None:
        raise PoemError(f"not a result of `poem bench --json`: it has no {name!r}")
    if type(value) not in (kind if isinstance(kind, tuple) else (kind,)) or (
        isinstance(value, NUMBER) and not 0 <= value < 1e15
    ):
        raise PoemError(f"its {name!r} cannot be {repr(value)[:40]}")
    return value
