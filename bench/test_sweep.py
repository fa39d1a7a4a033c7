"""A LiDAR sweep with poemnet-driving, from its raw points to every label."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest

import arm_costs
import poem_models
import poem_runtime
from poem_runtime.artifact import read
from speed import artifacts, peers, sweeps
from speed.clouds import FOLDER
from speed.timing import OURS, Contender, Rival

MODEL = "poemnet-driving"


@pytest.fixture(scope="module")
def scans():
    """One sweep of each training sequence, as KITTI's files hold it: float32 x, y, z and a remission from 0 to 1."""
    if FOLDER is None:
        pytest.skip("set POEM_DATA to the folder that holds scenes/")
    clouds = map(poem_runtime.read_cloud, sorted((FOLDER / "scenes/driving/train").glob("*_000000.laz")))
    return [np.column_stack([cloud.points, cloud.intensity / 100]).astype(np.float32) for cloud in clouds]


def weights():
    return artifacts.CHECKPOINTS.get(MODEL, MODEL)


def compiled(target="host"):
    return artifacts.compiled(artifacts.source(MODEL, weights()), target)


def labelling(scans):
    model = poem_runtime.load(compiled(), threads=1)
    return Contender(lambda sweep: model.predict(sweep).labels, scans)


def test_beside_patchwork(scans, timed):
    """Patchwork++ has its default settings, and finds only the ground."""
    patchwork = pytest.importorskip("pypatchworkpp")
    finder = patchwork.patchworkpp(patchwork.Parameters())

    def ground(sweep):
        finder.estimateGround(sweep)
        return finder.getGroundIndices()

    answer, ours = np.zeros(len(scans[0]), bool), labelling(scans).first_answer()
    answer[ground(scans[0])] = True
    road = ours == poem_models.load(weights()).description.labels.index("road")
    assert answer[road].mean() > 0.9  # both do their job: the road is ground
    result = timed({OURS: labelling(scans), "Patchwork++": Rival(ground, scans)}, points=len(scans[0]))
    result.at_least(1, "speed-up over Patchwork++", result.speed_up())
    result.conclude()


def test_beside_the_float_twin(scans, timed):
    network = poem_models.load(weights())
    given, forms = sweeps.free_inputs(network, scans[0]), []
    for by_column in (False, True):
        create = partial(sweeps.SceneTwin, network, by_column)
        path = peers.exported(f"scene-{by_column}", create, given, Path(sweeps.__file__))
        forms.append(peers.in_onnx_runtime(path, [given]))
    assert all(form.first_answer().shape[-1] == network.spec.classes for form in forms)
    result = timed({OURS: labelling(scans[:1]), peers.ONNX_RUNTIME: peers.fastest(forms)}, points=len(scans[0]))
    result.at_least(10, "speed-up over the float twin", result.speed_up())
    result.conclude()


def test_time_grows_with_the_points(scans, timed):
    """Copies of a sweep side by side, shuffled, so that no run of points shares a cell."""
    steps = [np.float32([200 * (copy % 4), 200 * (copy // 4), 0, 0]) for copy in range(10)]
    contenders = {}
    for copies in (1, 10):
        cloud = np.random.default_rng(0).permutation(np.concatenate([scans[0] + step for step in steps[:copies]]))
        contenders[f"{len(cloud):,} shuffled points"] = Rival(poem_runtime.load(compiled(), threads=1), [cloud])
    assert all(len(each.first_answer()) == len(each.inputs[0]) for each in contenders.values())
    result = timed(contenders)
    one, ten = result.milliseconds.values()
    result.at_most(12, "time for ten times the points", ten / one)
    result.conclude()


def test_instructions_on_a_pi5(scans, result):
    """Of the whole of `poem-run run` on a sweep, counted under QEMU."""
    executed = arm_costs.executed_blocks(read(compiled("pi5")), scans[0], None, command="run")
    assert arm_costs.instructions(executed) > 100 * len(scans[0])  # it did not stop early
    result.about["points"] = len(scans[0])
    result.at_most(350, "million instructions", arm_costs.instructions(executed) / 1e6)
    result.conclude()
