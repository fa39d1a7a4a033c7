"""The kinds of file that this project writes, each known by how it begins. A result replaces only its own kind.

Names decide nothing, since a scan and a labelled cloud share their suffixes. Where a format is also one that users keep
their own work in, its writer leaves MARK in the header.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass

MARK = "poem-edge"
HEAD_BYTES = 1 << 20  # a checkpoint's header holds a row for each epoch


@dataclass(frozen=True)
class Kind:
    name: str  # as a message says it: "an artifact"
    recognises: Callable[[bytes], object]  # given the first HEAD_BYTES of a file


def beginning(name: str, pattern: str) -> Kind:
    """The kind whose first bytes match a regular expression."""
    return Kind(name, lambda head: re.match(pattern.encode(), head, re.DOTALL))


def _checkpoint_stage(head: bytes) -> str | None:
    try:
        tensors = json.loads(head[8 : 8 + int.from_bytes(head[:8], "little")])
        trained = json.loads(tensors["__metadata__"]["poem"])["training"]
    except (ValueError, LookupError, TypeError, RecursionError):
        return None
    return (
        "unfinished" if any(name.startswith("optimizer/") for name in tensors) else "finished" if trained else "saved"
    )


ARTIFACT = beginning("an artifact", r"\x89POEM\r\n\x1a")
# Protocol Buffers: field 1 is the IR version, and field 2 the producer's name.
ONNX_MODEL = beginning("an ONNX model", r"\x08[\x03-\x1f]\x12[\x03-\x7f][ -~]{3}")

UNFINISHED_RUN = Kind("an unfinished training run", lambda head: _checkpoint_stage(head) == "unfinished")
SAVED_NETWORK = Kind("a saved network", lambda head: _checkpoint_stage(head) == "saved")
FINISHED_CHECKPOINT = Kind("a finished checkpoint", lambda head: _checkpoint_stage(head) == "finished")
TRAINING_LOG = beginning("a training log", "epoch,")

PROGRAM = beginning("a program or shared library", r"\x7fELF")
STATIC_LIBRARY = beginning("a static library", "!<arch>\n")
C_HEADER = beginning("a generated C header", rf"/\*[^\n]* compiled by {MARK}")

PREDICTIONS_JSON = beginning("a list of predictions", r'\[\s*\{\s*"file":')
PREDICTIONS_CSV = beginning("a table of predictions", r"file,(\w+,)*label,(\w+,)*(confidence|points)\b")
# One axis of plain numbers, which no cloud has.
PREDICTIONS_NPY = beginning("an array of labels or logits", r"\x93NUMPY.{4}\{'descr': '[^\n]*'shape': \(\d+,\)")
LABELLED_PLY = beginning("a labelled cloud", rf"ply\nformat [^\n]*\ncomment {MARK}\n")
LABELLED_LAS = beginning("a labelled cloud", rf"LASF.{{54}}{MARK}")  # the header's generating software
PICTURE = beginning("a picture of a scan", rf"\x89PNG.{{33}}tEXtSoftware\x00{MARK}")

BENCHMARK = beginning("a benchmark", r'\{[^\n]{0,2000}"latency_ms":')

NOTHING = Kind("a new file", lambda head: False)  # for a result that may take no other's place

_NAMED_IN_REFUSALS = (ARTIFACT, ONNX_MODEL, UNFINISHED_RUN, SAVED_NETWORK, FINISHED_CHECKPOINT, BENCHMARK)


def describe(head: bytes) -> str | None:
    return next((kind.name for kind in _NAMED_IN_REFUSALS if kind.recognises(head)), None)
