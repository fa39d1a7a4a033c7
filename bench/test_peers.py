"""Each network against the real-valued peers: one thread, varied clouds, through `model(points)`."""

import numpy as np
import pytest
import torch
from scipy.spatial import cKDTree

from poem_models.eager import search
from poem_runtime.artifact import read
from poem_runtime.execution import cpu
from speed import peers, usual_networks
from speed.artifacts import SUBJECTS, calibrated, compiled, ours, source, untrained, weights_of
from speed.clouds import clouds, source_of
from speed.peers import ONNX_RUNTIME, PYTORCH
from speed.timing import OURS, Contender, Rival

MEGABYTE = 1e6
OVER_THE_FASTEST = {"pointnet": (6, 12), "pointnet2": (10, 16), "pointnet2-msg": (10, 16), "dgcnn": (6, 10)}
OVER_THE_FASTEST |= {"pointnet-parts": (8,), "pointnet-lite": ()}
WORKING_MEGABYTES = {"pointnet": 2, "pointnet-lite": 2, "tetrasphere": 32, "implicit": 32}
AVX2, FLOAT = f"{OURS}, x86-64-avx2", f"{OURS}, float form"


def about(name):
    subject = SUBJECTS[name]
    size = compiled(source(name)).stat().st_size
    facts = {"network": name, "weights": weights_of(name), "clouds": source_of(subject.data)}
    return facts | {"points": subject.points, "bytes": size}


def check_memory(result, name):
    arena = read(compiled(source(name))).manifest.arena.size(SUBJECTS[name].points, 1)
    result.at_most(WORKING_MEGABYTES.get(name, 16), "working memory, MB", arena / MEGABYTE)


def assert_alike(found, expected, tolerance):
    error = np.abs(np.ravel(found) - np.ravel(expected)).max()
    assert error <= tolerance * np.abs(expected).max()


@pytest.mark.parametrize("name", OVER_THE_FASTEST)
def test_against_peers(name, timed):
    inputs = SUBJECTS[name].clouds()
    others = peers.all_peers(name, inputs)
    for peer in others.values():
        assert_alike(peer.first_answer(), others[PYTORCH].first_answer(), 0.2)  # loose enough for int8
    contenders = {OURS: ours(source(name), inputs)}
    if name == "pointnet" and "avx2" in cpu.features():
        contenders[AVX2] = ours(source(name), inputs, target="x86-64-avx2")
    result = timed(contenders | others, **about(name))
    for goal in OVER_THE_FASTEST[name]:
        result.at_least(goal, "speed-up over the fastest peer", result.speed_up())
    if name == "pointnet":
        result.at_least(30, "speed-up over ONNX Runtime float32", result.speed_up([ONNX_RUNTIME]))
        result.at_most(1, "artifact, MB", result.about["bytes"] / MEGABYTE)
    if AVX2 in contenders:
        result.at_least(12, "AVX2 speed-up over ONNX Runtime float32", result.speed_up([ONNX_RUNTIME], of=AVX2))
    check_memory(result, name)
    result.conclude()


def test_tetrasphere(timed):
    inputs = clouds()
    batches = [[cloud[None]] for cloud in inputs]
    contenders = {
        OURS: ours(source("tetrasphere"), inputs),
        FLOAT: ours(source("tetrasphere", "float"), inputs),
        ONNX_RUNTIME: peers.in_onnx_runtime(source("tetrasphere", "float"), batches),
        PYTORCH: peers.in_pytorch(untrained("tetrasphere", binary=False), batches),
    }
    # Near ties in the feature-space search change a few neighbours.
    assert_alike(contenders[FLOAT].first_answer(), contenders[ONNX_RUNTIME].first_answer(), 0.05)
    result = timed(contenders, **about("tetrasphere"))
    result.at_least(10, "speed-up over the fastest peer", result.speed_up())
    result.at_least(1, "float form's speed-up over ONNX Runtime", result.speed_up([ONNX_RUNTIME], of=FLOAT))
    check_memory(result, "tetrasphere")
    result.conclude()


def test_implicit(timed):
    inputs, network = clouds(), untrained("implicit", binary=False)
    offsets = network.embedding.offsets.numpy()

    def by_tree(cloud):
        return cKDTree(cloud).query(cloud[:, None] + offsets)[0].astype(np.float32)

    example = [inputs[:1], by_tree(inputs[0])[None]]
    session = peers.in_onnx_runtime(peers.exported("implicit", lambda: usual_networks.GivenField(network), example), [])
    whole, field, tree = f"cKDTree and {ONNX_RUNTIME}", f"{OURS}, the field alone", "cKDTree, the field alone"
    contenders = {
        OURS: ours(source("implicit"), inputs),
        FLOAT: ours(source("implicit", "float"), inputs),
        whole: Rival(lambda cloud: session.function([cloud[None], by_tree(cloud)[None]]), inputs),
        field: Contender(lambda cloud: search.distance_field(cloud[None], offsets), inputs),
        tree: Rival(by_tree, inputs),
    }
    assert_alike(contenders[field].first_answer(), example[1], 1e-5)
    assert_alike(contenders[FLOAT].first_answer(), session.function(example), 0.01)
    result = timed(contenders, **about("implicit"))
    result.at_least(8, "speed-up over the fastest peer", result.speed_up([whole]))
    result.at_least(1, "float form's speed-up over ONNX Runtime", result.speed_up([whole], of=FLOAT))
    result.at_least(5, "the field's speed-up over cKDTree", result.speed_up([tree], of=field))
    check_memory(result, "implicit")
    result.conclude()


def test_imported_float_pointnet(timed):
    inputs = peers.PEERS["pointnet"].inputs(clouds())
    model = peers.exported("pointnet", usual_networks.pointnet, inputs[0])
    contenders = {OURS: ours(model, [cloud for (cloud,) in inputs]), ONNX_RUNTIME: peers.in_onnx_runtime(model, inputs)}
    assert_alike(*(each.first_answer() for each in contenders.values()), 1e-4)
    result = timed(contenders, 0.5, clouds=source_of("modelnet40"))
    result.at_least(1, "speed-up over ONNX Runtime float32", result.speed_up())
    result.conclude()


def test_imported_bipointnet(timed):
    """Shortcuts depend on the weights, so the untrained import is held against our own network untrained."""
    inputs = np.ascontiguousarray(clouds().transpose(0, 2, 1))

    def create():
        return calibrated(usual_networks.pointnet(usual_networks.binary_stack), torch.from_numpy(inputs[::8]))

    model = peers.exported("bipointnet", create, [inputs[:1]])
    assert sum(layer.packed for layer in read(compiled(model)).manifest.layers) == 15
    contenders = {
        "BiPointNet, untrained": ours(model, inputs),
        "ours, untrained": ours(source("pointnet", "untrained"), clouds()),
        f"ours, {weights_of('pointnet')}": ours(source("pointnet"), clouds()),
    }
    result = timed(contenders, 0.5, clouds=source_of("modelnet40"))
    result.at_most(
        1.5, "time over our own PointNet's", 1 / result.speed_up(["ours, untrained"], "BiPointNet, untrained")
    )
    result.conclude()
