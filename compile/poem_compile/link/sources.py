"""The shim's C files for one network: the fixed ones under the network's prefix, and the tables that they include."""

import re
from collections.abc import Iterable

import numpy as np

from poem_compile.cpu.program import Program
from poem_compile.link.toolchain import SHIM
from poem_compile.verify.self_test import Case
from poem_runtime.execution.cpu import HWCAP_BITS
from poem_runtime.format.description import UP_AXES
from poem_runtime.format.manifest import Manifest, Variant
from poem_runtime.preparation.rules import LEAST_OBJECT_POINTS
from poem_runtime.preparation.tables import may_be_absent

# Where each x86 feature is among the words of `read_features`: CPUID leaves 1 (ECX), 7 (EBX, ECX) and 0x80000001 (ECX).
X86_BITS = (
    {"pni": 0, "ssse3": 9, "fma": 12, "sse4_1": 19, "sse4_2": 20, "movbe": 22, "popcnt": 23, "avx": 28, "f16c": 29},
    {"bmi1": 3, "avx2": 5, "bmi2": 8, "avx512f": 16, "avx512dq": 17, "avx512cd": 28, "avx512bw": 30, "avx512vl": 31},
    {"avx512_vbmi2": 6, "avx512_bitalg": 12, "avx512_vpopcntdq": 14},
    {"abm": 5},
)
# The last word, XCR0, must show that the kernel saves these registers.
X86_REGISTER_STATE = {"avx": 0x06, "avx512f": 0xE0}
FIELD_NAMES = {
    "normals": "normal_x normal_y normal_z",
    "colors": "r g b",
    "intensity": "intensity",
    "returns": "return_number number_of_returns",
}


def symbol_prefix(name: str) -> str:
    """The start of every C name and file name. It is an identifier whatever `name` holds."""
    return "poem_" + (re.sub("[^a-z0-9]+", "_", name.lower()).strip("_")[:64] or "model")


def header_name(manifest: Manifest) -> str:
    return f"{manifest.prefix}.h"


def shim_files(manifest: Manifest, program: Program, case: Case) -> dict[str, bytes]:
    def renamed(text: str) -> str:
        names = {"poem_model": manifest.prefix, "POEM_MODEL": manifest.prefix.upper()}
        return re.sub("|".join(names), lambda found: names[found[0]], text)

    blobs = {
        "constants": np.frombuffer(program.constants, np.uint8),
        "self_test_points": case.distinct_points.astype("<f4"),
        "self_test_output": case.expected.astype("<f4"),
        "pipeline": np.frombuffer(program.pipeline_constants, np.uint8),
    }
    texts = {
        renamed(file.name): renamed(file.read_text("utf-8")) for file in SHIM.iterdir() if file.suffix in (".c", ".h")
    }
    texts[header_name(manifest)] = texts[header_name(manifest)].replace("/* @FACTS@ */\n", renamed(_facts(manifest)))
    texts["program.h"] = _program_tables(manifest, program, case) + "".join(
        _embedded(f"{manifest.prefix}_{name}", f"{name}.bin", blob) for name, blob in blobs.items()
    )
    texts["facts.h"] = _runner_tables(manifest)
    return {name: text.encode() for name, text in texts.items()} | {
        f"{name}.bin": blob.tobytes() for name, blob in blobs.items()
    }


def _facts(manifest: Manifest) -> str:
    description = manifest.effective_description
    scene, fields = description.scene, [(axis, False) for axis in "xyz"]
    for channel in description.preprocessing.channels:
        fields += [(name, may_be_absent(channel, scene)) for name in FIELD_NAMES[channel].split()]
    fields += [("", False)] * (manifest.input_channels - len(fields))
    facts = (
        ("INPUT_CHANNELS", manifest.input_channels, "numbers for each point"),
        ("OUTPUT_CHANNELS", manifest.output_channels, "logits in a row of the output"),
        ("OUTPUT_ROWS", manifest.output_rows or 0, "0 if there is a row for each point"),
        ("POINTS", manifest.usual_points, "the count that prediction resamples to"),
        ("RESAMPLES", int(not scene or scene.frame == "blocks"), "0 if the network sees every point instead"),
        ("SCENE", int(bool(scene)), "1 if prediction needs a context opened for all of a scan's points"),
        ("CODES", _list(scene.codes if scene else [0]), "a scene model's class code for each label"),
        ("OBJECTS", int(bool(scene and scene.countable)), "1 if prediction can find objects"),
        ("FIELDS", _list(f'"{name}"' for name, _ in fields), "a point's numbers, as ROS and PCL name them"),
        ("MAY_BE_ABSENT", sum(optional << at for at, (_, optional) in enumerate(fields)), "a bit for each of those"),
        ("MAX_POINTS", manifest.max_points, "the most that the network takes in one run"),
        ("TAKES_CATEGORY", int(manifest.takes_category), "1 if the network reads the object's category"),
        ("CATEGORIES", manifest.categories, "how many categories there are; 0 if none or unknown"),
    )
    return "".join(f"{f'#define POEM_MODEL_{name} {value}':<42} /* {note} */\n" for name, value, note in facts)


def _program_tables(manifest: Manifest, program: Program, case: Case) -> str:
    description, arena = manifest.description, program.arena
    lines = _defines(
        ARENA_TILE=arena.tile,
        ARENA_SHARED=f"{arena.shared}ull",
        ARENA_SHARED_PER_TILE=f"{arena.shared_per_tile}ull",
        ARENA_PRIVATE=f"{arena.private}ull",
        ARENA_PRIVATE_PER_TILE=f"{arena.private_per_tile}ull",
        PIPELINE_SCRATCH=f"{program.pipeline_scratch[0]}ull",
        PIPELINE_SCRATCH_PER_POINT=program.pipeline_scratch[1],
        LEAST_OBJECT_POINTS=LEAST_OBJECT_POINTS,
        SCAN_UP=_string(manifest.effective_description.preprocessing.scan_up),
        SELF_TEST_POINTS=case.record.points,
        SELF_TEST_TOLERANCE=case.record.tolerance.hex(),
    )
    variants = []
    for number, (code, variant) in enumerate(zip(program.code, manifest.variants, strict=True)):
        lines += [f'__attribute__((visibility("hidden"))) stage {symbol};' for symbol in code.symbols]
        lines.append(f"static stage *const STAGES_{number}[] = {_list(code.symbols)};")
        steps = [code.additions[job] for job in ("prepare", "conclude", "group") if job in code.additions]
        lines += [f'__attribute__((visibility("hidden"))) step {symbol};' for symbol in steps]
        masks = _list(map(hex, _feature_masks(manifest.architecture, variant)))
        variants.append(_list((_string(variant.schedule), masks, f"STAGES_{number}", *steps)))
    lines += [
        f"static const struct variant VARIANTS[] = {_list(variants)};",
        f"static const char *const UP_AXES[] = {_list(map(_string, UP_AXES))};",
        f"static const bool PARALLEL[] = {_list(map(int, program.parallel))};",
    ]
    for table, names in (
        ("LABELS", description and description.labels),
        ("CATEGORIES", description and description.categories),
    ):
        lines.append(f"static const char *const {table}[] = {_list([*map(_string, names or ()), 'NULL'])};")
    return "\n".join(lines) + "\n"


def _runner_tables(manifest: Manifest) -> str:
    kernels = (
        _list((_string(kernel.name), _string(kernel.layer), kernel.tap.row_bytes if kernel.tap else 0))
        for kernel in manifest.kernels
    )
    steps = manifest.effective_description.preprocessing
    lines = _defines(
        ARTIFACT_ID=_string(manifest.id),
        TARGET=_string(manifest.target),
        ARCHITECTURE=_string(manifest.architecture),
        NAMES_CHANNELS=int(bool(steps.channels)),
        NORMALS_AT=steps.columns("normals").start,
    )
    table = f"static const struct {{ const char *name, *layer; int32_t tap_bytes; }} KERNELS[] = {_list(kernels)};"
    return "\n".join(["#pragma once", *lines, table, ""])


def _feature_masks(architecture: str, variant: Variant) -> list[int]:
    words = [HWCAP_BITS[architecture]] if architecture in HWCAP_BITS else X86_BITS
    masks = [sum(1 << bits[name] for name in variant.features if name in bits) for bits in words]
    return [*masks, sum(X86_REGISTER_STATE.get(name, 0) for name in variant.features)]


def _embedded(symbol: str, file: str, blob: np.ndarray) -> str:
    """The assembler copies a file in far faster than the compiler would parse it as a list of numbers."""
    assembly = f'.pushsection .rodata\n.balign 64\n{symbol}:\n.incbin "{file}"\n.popsection'
    kind = "uint8_t" if blob.dtype == np.uint8 else "float"
    declaration = f'__attribute__((visibility("hidden"))) extern const {kind} {symbol}[{blob.size}];'
    return f"__asm__({_string(assembly)});\n{declaration}\n"


def _defines(**values: object) -> list[str]:
    return [f"#define {name} {value}" for name, value in values.items()]


def _list(items: Iterable[object]) -> str:
    return "{" + ", ".join(map(str, items)) + "}"


def _string(text: str) -> str:
    """A C literal with everything but letters and digits in octal, so that no name can be read as code."""
    encoded = text.encode(errors="replace")
    return '"' + "".join(chr(byte) if bytes([byte]).isalnum() else f"\\{byte:03o}" for byte in encoded) + '"'
