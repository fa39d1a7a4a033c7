"""poemnet against the cheapest real-valued networks, in time for one cloud and in accuracy.

The rivals that `rivals.json` lists were trained with poemnet's recipe. Their time does not depend on their weights.
"""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import arm_costs
import poem_models
from poem_models.networks.poemnet import Shape
from poem_models.pretrained import cards
from poem_runtime.artifact import read
from speed import peers, small_networks
from speed.artifacts import SUBJECTS, compiled, of_module, ours, source
from speed.clouds import clouds
from speed.timing import Contender, Rival

RIVALS = json.loads(Path(__file__).with_name("rivals.json").read_text())
SIZES = ("poemnet-tiny", "poemnet", "poemnet-large")
NARROW, RESIDUAL_32, RESIDUAL_64 = "narrow PointNet", "residual, width 32", "residual, width 64"
LEADS = {"poemnet-tiny": (NARROW, 3), "poemnet": (RESIDUAL_32, 5), "poemnet-large": (RESIDUAL_64, 3)}


def fastest_engine(name, create, inputs):
    """The quickest of ONNX Runtime and OpenVINO, in float and in int8."""
    name = "".join(filter(str.isalnum, name))
    real = peers.exported(name, create, inputs[0], Path(small_networks.__file__))
    models = [real, *(peers.quantised(name, real, inputs, operators) for operators in peers.QUANTISED)]
    engine = peers.fastest(run(model, inputs) for model in models for run in (peers.in_onnx_runtime, peers.in_openvino))
    expected = peers.in_pytorch(peers.seeded(create), inputs).first_answer()
    assert np.abs(engine.first_answer() - expected).max() <= 0.2 * np.abs(expected).max()  # loose enough for int8
    return engine


def narrow_pointnet(name, body, head):
    inputs = [[np.ascontiguousarray(cloud[None, :256].mT)] for cloud in clouds()[: peers.CLOUDS]]
    return fastest_engine(name, partial(small_networks.NarrowPointNet, body, head), inputs)


def with_free_indices(name, create):
    batches = torch.from_numpy(clouds()[: peers.CLOUDS, None])
    return fastest_engine(name, create, [[x.numpy() for x in create().given(cloud)] for cloud in batches])


def trained_rival(name, rival):
    """Its contenders: in the fastest engine with its indices free, their search by libraries, and in our compiler."""
    network = poem_models.create(rival["network"], binary=False, **rival["options"])
    if rival["network"] == "pointnet-lite":
        width = rival["options"]["width"]
        found = {name: narrow_pointnet(name, (width, 2 * width, 16 * width), (8 * width, 4 * width))}
    else:
        shape = Shape(**network.spec.options)
        found = {
            name: with_free_indices(name, partial(small_networks.Twin, shape)),
            f"{name}, searches": peers.fastest(Rival(way, clouds()) for way in small_networks.library_searches(shape)),
        }
    inputs = clouds()[:, : rival["points"]].copy()
    return found | {f"{name}, compiled": ours(of_module(name, network), inputs)}


def test_accuracy_against_time(timed):
    contenders: dict[str, Contender] = {size: ours(source(size), clouds()) for size in SIZES}
    contenders["poemnet-scans"] = ours(source("poemnet", "poemnet-scans"), clouds())
    contenders[NARROW] = narrow_pointnet(NARROW, (32, 64, 256), (256, 128))
    for name, width in ((RESIDUAL_32, 32), (RESIDUAL_64, 64)):
        contenders[name] = with_free_indices(name, partial(small_networks.Residual, width))
    for name, rival in RIVALS.items():
        contenders |= trained_rival(name, rival)
    assert {contenders[size].first_answer().shape for size in SIZES} == {(small_networks.CLASSES,)}
    scores = {size: cards()[f"{size}-modelnet40"]["score"] for size in SIZES}
    result = timed(contenders, 4, accuracy=scores | {name: rival["score"] for name, rival in RIVALS.items()})
    times = result.milliseconds
    for size, (rival, goal) in LEADS.items():
        result.at_least(goal, f"{size} over the {rival}", result.speed_up([rival], of=size))
        as_accurate = [name for name, other in RIVALS.items() if other["score"] >= scores[size]]
        for name in as_accurate:
            result.at_least(3, f"{size} over {name}", (times[name] + times.get(f"{name}, searches", 0)) / times[size])
    result.at_most(2, "poemnet-scans over poemnet", times["poemnet-scans"] / times["poemnet"])
    result.conclude()


def test_parts(timed):
    inputs = SUBJECTS["poemnet-parts"].clouds(1024)
    contenders = {name: ours(source(name), inputs) for name in ("poemnet-parts", "pointnet-parts")}
    assert {each.first_answer().shape for each in contenders.values()} == {(1024, 50)}
    result = timed(contenders)
    result.at_least(4, "over our PointNet", result.speed_up(["pointnet-parts"], of="poemnet-parts"))
    result.conclude()


@pytest.mark.parametrize("name", [*SIZES, "poemnet-parts"])
def test_instructions_on_aarch64(name, result):
    artifact = read(compiled(source(name), "pi4"))
    category = 0 if artifact.manifest.takes_category else None
    executed = [arm_costs.executed_blocks(artifact, cloud, category) for cloud in SUBJECTS[name].clouds(1024)[::7]]
    counts = sorted(map(arm_costs.instructions, executed))
    assert counts[0] > sum(layer.multiply_adds.at(1024) for layer in artifact.manifest.layers if layer.packed) / 128
    result.about |= {"fewest": counts[0], "most": counts[-1]}
    result.at_most(1.5 if name == "poemnet" else np.inf, "million instructions", np.median(counts) / 1e6)
    result.conclude()
