"""Every target, under QEMU with the CPU that its board has."""

from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import poem_compile
from poem_compile.cpu import targets
from poem_compile.link import elf_checks, toolchain
from poem_runtime import PoemError, load
from poem_runtime.devices.runner import QEMU, load_anywhere
from tiny_models import CLASSIFIER, SEGMENTER, clouds, compiled, expected, require

# QEMU has no Carmel or Cortex-A78. Their code must be ARMv8.0, so an older core stands in.
BOARDS = [
    ("aarch64", "cortex-a53", "neon"),
    ("pi-zero2", "cortex-a53", "neon"),
    ("pi3", "cortex-a53", "neon"),
    ("pi4", "cortex-a72", "neon"),
    ("pi5", "cortex-a76", "neon-lookup"),
    ("jetson-nano", "cortex-a57", "neon"),
    ("jetson-tx2", "cortex-a57", "neon"),
    ("jetson-xavier", "cortex-a57", "neon"),
    ("jetson-orin", "cortex-a76", "neon-lookup"),
    ("armv7", "cortex-a7", "neon32"),
    ("x86-64", "Nehalem", "sse42"),
    ("x86-64", "Haswell", "avx2"),
    ("x86-64-avx2", "Haswell", "avx2"),
]
ONE_FOR_EACH_SCHEDULE = [("pi4", "cortex-a72"), ("pi5", "cortex-a76"), ("armv7", "cortex-a7"), ("x86-64", "Nehalem")]


def emulated(artifact, qemu_cpu, threads=1):
    require(QEMU[artifact.manifest.architecture][0])
    return load_anywhere(artifact, threads, qemu_cpu)


@pytest.fixture(scope="module")
def real_clouds(shared):
    from poem_models.data import load as load_data

    return load_data(shared / "data" / "modelnet40_test.npz").points[::400]


@cache
def pointnet(target=None):
    return poem_compile.compile(pointnet(), target) if target else poem_compile.to_onnx("pointnet-modelnet40")


def test_every_target_but_avx512_has_a_board_here():
    assert {target for target, _, _ in BOARDS} == set(targets.TARGETS) - {"x86-64-avx512"}


@pytest.mark.parametrize(("target", "qemu_cpu", "schedule"), BOARDS)
def test_a_board_gives_numpy_s_answer(target, qemu_cpu, schedule):
    model, batch = emulated(compiled(CLASSIFIER, target), qemu_cpu, threads=3), clouds(2, 333)
    assert model.self_test() == (True, 0, schedule)
    assert_array_equal(model(batch), expected(batch)[0])


@pytest.mark.parametrize(("target", "qemu_cpu"), [board[:2] for board in BOARDS])
def test_a_board_agrees_with_the_host_on_real_clouds(real_clouds, target, qemu_cpu):
    # On a grid this fine the first layer is still exact, so no rounding can excuse a difference.
    batch = np.round(real_clouds * 4096) / 4096
    assert_array_equal(emulated(compiled(CLASSIFIER, target), qemu_cpu)(batch), load(compiled())(batch))


@pytest.mark.parametrize(("target", "qemu_cpu"), ONE_FOR_EACH_SCHEDULE)
def test_the_pretrained_pointnet_agrees_with_the_host(real_clouds, target, qemu_cpu):
    artifact = pointnet(target)
    model = emulated(artifact, qemu_cpu, threads=2)
    found, on_host = model(real_clouds), load(pointnet("host"))(real_clouds)
    assert model.self_test().passed
    assert len(artifact.to_bytes()) < 1e6
    assert_array_equal(found.argmax(1), on_host.argmax(1))
    # Where a CPU has no fused multiply-add, rounding flips a bit in an occasional cloud.
    assert np.median(np.abs(found - on_host).max(1)) < 1e-4


@pytest.mark.parametrize(("target", "qemu_cpu"), ONE_FOR_EACH_SCHEDULE[::2])
def test_segmentation_and_traces_work_under_emulation(target, qemu_cpu):
    model, batch = emulated(compiled(SEGMENTER, target), qemu_cpu, threads=2), clouds(3, 130)
    assert_array_equal(model(batch, [1, 0, 1]), expected(batch, [1, 0, 1])[0])
    output, taps = model.trace(batch[0], "mug")
    logits, signs = expected(batch[0], 0)
    assert_array_equal(output, logits)
    assert_array_equal(np.unpackbits(taps[max(taps)][0], axis=1, count=128, bitorder="little"), signs > 0)


def test_the_fat_artifact_stores_its_weights_once():
    fat, single = compiled(CLASSIFIER, "x86-64"), compiled(CLASSIFIER, "x86-64-avx2")
    assert [variant.schedule for variant in fat.manifest.variants] == ["avx512", "avx2", "sse42"]
    assert fat.manifest.constant_bytes < 1.1 * single.manifest.constant_bytes


@pytest.mark.parametrize(
    ("target", "qemu_cpu"), [("x86-64-avx2", "Nehalem"), ("x86-64-avx512", "Haswell"), ("x86-64", "core2duo")]
)
def test_the_c_code_refuses_an_older_cpu(target, qemu_cpu):
    with pytest.raises(PoemError, match="this CPU lacks instructions"):
        emulated(compiled(CLASSIFIER, target), qemu_cpu).self_test()


def test_an_unknown_target_lists_the_known_ones():
    with pytest.raises(PoemError, match=r"unknown target 'pi6'; choose from x86-64, .*pi5"):
        poem_compile.compile("never-read.onnx", "pi6")


def arm_library(body, *flags):
    source = f"void outside(void); void f(void) {{ {body}; }}".encode()
    objects = toolchain.compile_c({"f.c": source}, ["f.c"], targets.AARCH64)
    return toolchain.link(objects, *toolchain.SHARED, "-z", "undefs", *flags)


@pytest.mark.parametrize(
    ("instruction", "fault"),
    [
        ("ldadd w0, w1, [x2]", "LSE"),
        ("casal x0, x1, [x2]", "LSE"),
        ("ldapr x0, [x1]", "RCpc"),
        ("aese v0.16b, v1.16b", "crypto"),
        ("pmull v0.1q, v1.1d, v2.1d", "crypto"),
        ("eor3 v0.16b, v1.16b, v2.16b, v3.16b", "SHA-3"),
        ("udot v0.4s, v1.16b, v2.16b", "dot product"),
        ("sdot v0.4s, v1.16b, v2.4b[1]", "dot product"),
        ("fadd v0.8h, v1.8h, v2.8h", "half-precision"),
    ],
)
def test_an_instruction_beyond_armv8_0_is_caught(instruction, fault):
    library = arm_library(f'__asm__(".arch armv8.4-a+crypto+sha3+fp16\\n{instruction}")')
    with pytest.raises(PoemError, match=fault):
        elf_checks.check(library, "aarch64")


def test_small_pages_dependencies_and_another_machine_are_caught():
    assert elf_checks.faults_of(arm_library(""), "aarch64") == []
    assert "16 KB" in elf_checks.faults_of(arm_library("", "-z", "max-page-size=4096"), "aarch64")[0]
    assert elf_checks.faults_of(arm_library("outside()"), "aarch64") == ["it needs outside"]
    assert elf_checks.faults_of(arm_library(""), "armv7") == ["it is built for EM_AARCH64"]
