"""The networks that use geometry, from PyTorch through ONNX to an artifact.

Each case takes several seconds to export and compile, so by default a selection runs that has every family, task and
operator. Set POEM_EVERY_NETWORK=1 for all combinations, 1-bit and float, which take about ten minutes.
"""

import itertools
import os
from functools import cache
from typing import NamedTuple

import numpy as np
import onnx
import pytest
import torch
from scipy.stats import ortho_group

import poem_compile
import poem_models
import poem_runtime
from plans import GuardedProgram, dry_run, plan_of
from poem_compile.compare import compare
from poem_compile.cpu import backend
from poem_compile.frontend import import_onnx
from poem_compile.verify.twin import open_session
from poem_kernels.instruction_sets import this_machine
from poem_runtime.devices.runner import load_anywhere
from settled_networks import CATEGORIES, blobs, degenerate_clouds, settled
from tiny_models import require

POINTS = 100
NUDGES = 4


class Case(NamedTuple):
    name: str
    task: str = "classify"
    binary: bool = True
    options: tuple = ()

    def __str__(self):
        return "-".join([self.name, self.task, "1bit" if self.binary else "float", *dict(self.options)])


HAMMING = Case("dgcnn", options=(("hamming", True),))
ON_ARM = [Case("pointnet2", "parts"), HAMMING, Case("poemnet")]
CASES = [
    *ON_ARM,
    Case("dgcnn", "scenes"),
    Case("tetrasphere"),
    Case("implicit", "parts"),
    Case("poemnet-tiny", "parts"),
]
if os.environ.get("POEM_EVERY_NETWORK"):
    names = ["pointnet2", "pointnet2-msg", "dgcnn", "tetrasphere", "implicit", "poemnet"]
    every = itertools.product(names, ["classify", "parts", "scenes"], [True, False])
    CASES += [Case(*case) for case in every if Case(*case) not in CASES]
    CASES.append(Case("pointnet2-msg", options=(("real_coordinates", False),)))
    ON_ARM += [Case("pointnet2"), Case("dgcnn"), Case("tetrasphere"), Case("implicit")]


@cache
def built(case):
    net = settled(case.name, case.task, case.binary, points=POINTS, **dict(case.options))
    exported = poem_models.to_onnx(net)
    return net, exported, poem_runtime.load(poem_compile.compile(exported, strict=True))


@torch.no_grad()
def in_pytorch(net, clouds, category):
    return net(torch.from_numpy(clouds), None if category is None else torch.from_numpy(category)).numpy()


@cache
def examples(case):
    net = built(case)[0]
    clouds = blobs(4, POINTS, net.spec.channels)
    category = np.arange(len(clouds)) % CATEGORIES if net.spec.categories else None
    return clouds, category, in_pytorch(net, clouds, category)


def assert_agrees_with_pytorch(run, net, clouds, category):
    """On every cloud. PyTorch cannot be steered layer by layer, and a rounding difference that flips one bit or one
    neighbour gives an untrained network another answer. Such a flip goes when the cloud is nudged; a fault stays."""
    random = np.random.default_rng(0)
    for _ in range(NUDGES):
        found, expected = run(clouds, category), in_pytorch(net, clouds, category)
        assert found.shape == expected.shape
        errors = np.abs(found - expected).reshape(len(found), -1).max(axis=1) / expected.std()
        if not (wrong := ~(errors < 2e-3)).any():
            return
        clouds, category = clouds[wrong], None if category is None else category[wrong]
        clouds = clouds + random.normal(0, 1e-4, clouds.shape).astype(np.float32)
    pytest.fail(f"{len(clouds)} clouds differ however they are nudged, by {errors[wrong]} deviations")


def assert_no_layer_differs(model, case, clouds, category):
    comparison = compare(model, built(case)[1], clouds, category)
    assert not comparison.fault and not comparison.set_aside, comparison.summary()
    assert not case.binary or sum(finding.compared for finding in comparison.findings if finding.unit == "bits")


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_artifact_agrees_with_pytorch(case):
    clouds, category, expected = examples(case)
    assert np.abs(expected[0] - expected[1]).max() > 0.1 * expected.std()
    assert_agrees_with_pytorch(built(case)[2], built(case)[0], clouds, category)


def test_one_wrong_cloud_does_not_agree():
    (net, _, model), (clouds, category, _) = built(HAMMING), examples(HAMMING)

    def spoiled(batch, category):
        return model(batch, category) + (np.abs(batch - clouds[2]).max(axis=(1, 2)) < 0.01)[:, None]

    with pytest.raises(pytest.fail.Exception, match="1 clouds differ"):
        assert_agrees_with_pytorch(spoiled, net, clouds, category)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_export_is_valid_and_runs_in_onnx_runtime(case):
    exported = built(case)[1]
    onnx.checker.check_model(exported)
    session = open_session(exported)

    def run(clouds, category):
        return session.run(None, {"points": clouds} | ({} if category is None else {"category": category}))[0]

    assert_agrees_with_pytorch(run, built(case)[0], *examples(case)[:2])


@pytest.mark.parametrize("case", CASES, ids=str)
def test_no_layer_differs_from_onnx_runtime_by_more_than_rounding(case):
    clouds, category, _ = examples(case)
    assert_no_layer_differs(built(case)[2], case, clouds[:3], category)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_no_buffers_overlap_and_no_kernel_touches_a_guard_page(case):
    net, exported, model = built(case)
    graph = import_onnx(exported).graph
    plan = plan_of(graph.clone(allow_outer_scope_values=True))
    assert all(dry_run(plan, points) for points in (1, 1024, 100_000))
    program, category = (
        GuardedProgram(backend.build(graph, [this_machine()], "poem_test")),
        1 if net.spec.categories else None,
    )
    for points, parts in ((2, 1), (192, 1), (205, 3)):
        cloud = blobs(1, points, net.spec.channels)[0]
        np.testing.assert_array_equal(program(cloud, category or 0, parts), np.atleast_2d(model(cloud, category)))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_degenerate_clouds_give_finite_repeatable_answers(case):
    net, _, model = built(case)
    category = np.array([1]) if net.spec.categories else None
    clouds = degenerate_clouds(net.spec.channels)
    for name, cloud in clouds.items():
        found = model(cloud[None], category)
        assert np.isfinite(found).all(), name
        assert model(cloud[None], category).tobytes() == found.tobytes(), name
    few = blobs(2, 5, net.spec.channels)
    category = None if category is None else np.array([0, 1])
    assert_agrees_with_pytorch(model, net, few, category)


@pytest.mark.parametrize("case", [case for case in CASES if case.binary], ids=str)
def test_working_memory_is_small(case):
    assert built(case)[2].manifest.arena.size(1024, threads=1) < 16e6


@pytest.mark.parametrize(("target", "qemu"), [("aarch64", "qemu-aarch64"), ("armv7", "qemu-arm")])
@pytest.mark.parametrize("case", ON_ARM, ids=str)
def test_no_layer_of_an_arm_artifact_differs_by_more_than_rounding(case, target, qemu):
    require(qemu)
    clouds, category, _ = examples(case)
    assert_no_layer_differs(load_anywhere(poem_compile.compile(built(case)[1], target)), case, clouds[:2], category)


def test_the_tetrasphere_artifact_ignores_rotations_and_reflections_even_where_distances_tie():
    model = built(Case("tetrasphere"))[2]
    clouds = np.round(blobs(60, 256) * 24) / 24
    turned = clouds @ ortho_group.rvs(3, len(clouds), random_state=0)
    labels = model(clouds).argmax(axis=1)
    assert len(set(labels)) > 2
    assert (model(turned).argmax(axis=1) == labels).mean() >= 0.97


def test_three_quarters_of_tetrasphere_is_packed():
    layers = built(Case("tetrasphere"))[2].manifest.layers
    work = [(layer.packed, layer.multiply_adds.at(1024)) for layer in layers]
    assert sum(count for packed, count in work if packed) >= 0.75 * sum(count for _, count in work)
