import sys
from types import ModuleType

import pytest
import torch
from torch import nn

import poem_models
import usual_code
from poem_models import geometry, usual_geometry
from poem_runtime.errors import PoemError

CLOUD = torch.rand(2, 50, 3, generator=torch.Generator().manual_seed(0))


def test_the_usual_functions_are_swapped_and_listed(capsys):
    code = usual_code.fresh_copy()
    net, own_knn = code.PointNet2().eval(), code.knn
    assert poem_models.replace_geometry(net) is net
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines] == ["farthest_point_sample", "index_points", "query_ball_point"]
    assert f"(usual_code.py:{usual_code.index_points.__code__.co_firstlineno}) is now" in lines[1]
    assert code.knn is own_knn
    assert torch.equal(code.farthest_point_sample(wanted=7, cloud=CLOUD), geometry.farthest_points(CLOUD, 7))
    poem_models.replace_geometry(net)
    assert "calls none" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda k, cloud, centres: usual_code.square_distance(centres, cloud).topk(k)[1], "other results"),
        (lambda cloud, centres, k: usual_code.knn_point(k, cloud, centres), "usual arguments"),
    ],
)
def test_a_function_that_only_shares_the_name_stays(capsys, function, reason):
    code = usual_code.fresh_copy()
    code.knn_point = function
    poem_models.replace_geometry(code.PointMLP())
    assert code.knn_point is function
    assert reason in next(line for line in capsys.readouterr().out.splitlines() if line.startswith("knn_point"))


def test_export_refuses_sampling_code_at_once_and_names_the_remedy():
    code = usual_code.fresh_copy()
    own = code.farthest_point_sample
    with pytest.raises(
        PoemError, match=r"^farthest_point_sample \(usual_code.py:\d+\), called at usual_code.py:\d+.*replace_geo"
    ):
        poem_models.to_onnx(code.PointNet2())
    assert code.farthest_point_sample is own

    class Subsampled(nn.Module):
        def forward(self, x):
            return x[:, torch.randperm(x.shape[1])[:9]].amax(1)

    with pytest.raises(PoemError, match=r"random numbers in eval mode, at test_replacing.py:\d+.*farthest_points"):
        poem_models.to_onnx(Subsampled())


def farthest_point_sample(cloud, count):
    return geometry.farthest_points(cloud, count)


def test_a_function_that_already_compiles_needs_no_swap():
    class Sampled(nn.Module):
        def forward(self, xyz):
            return geometry.group(xyz, farthest_point_sample(xyz, 5)).amax(1)

    assert "FarthestPoints" in {node.op_type for node in poem_models.to_onnx(Sampled()).graph.node}


class OnlyOnCuda(torch.autograd.Function):
    @staticmethod
    def forward(context, *arguments):
        raise RuntimeError("CPU not supported")


pointnet2_utils = None


def test_cuda_operators_are_swapped_in_their_own_package(monkeypatch):
    class Sampled(nn.Module):
        def forward(self, xyz):
            return pointnet2_utils.gather_operation(xyz.mT, pointnet2_utils.furthest_point_sample(xyz, 5))

    package = ModuleType("pointnet2_utils")
    package.furthest_point_sample = package.gather_operation = OnlyOnCuda.apply
    monkeypatch.setattr(sys.modules[__name__], "pointnet2_utils", package)
    found = poem_models.replace_geometry(Sampled(), quiet=True)(CLOUD)
    assert torch.equal(found.mT, usual_code.index_points(CLOUD, geometry.farthest_points(CLOUD, 5)))


def test_the_operators_of_pointnet2_ops():
    centres, features = CLOUD[:, :6] + 0.01, torch.randn(2, 4, 50, generator=torch.Generator().manual_seed(1))
    distances, index = usual_geometry.three_nn(centres, CLOUD)
    expected = torch.cdist(centres.double(), CLOUD.double()).topk(3, largest=False)
    assert torch.equal(index, expected.indices)
    torch.testing.assert_close(distances, expected.values.float())
    mixing = torch.zeros(2, 6, 50).scatter(2, index, distances)
    torch.testing.assert_close(usual_geometry.three_interpolate(features, index, distances), features @ mixing.mT)
    members = usual_code.query_ball_point(0.3, 5, CLOUD, centres)
    groups = usual_geometry.QueryAndGroup(0.3, 5)(CLOUD, centres, features).permute(0, 2, 3, 1)
    assert torch.equal(groups[..., :3], usual_code.index_points(CLOUD, members) - centres[:, :, None])
    assert torch.equal(groups[..., 3:], usual_code.index_points(features.mT, members))
    assert torch.equal(usual_geometry.GroupAll()(CLOUD, None, features)[:, :, 0], torch.cat([CLOUD.mT, features], 1))
