import json

import pytest
import safetensors.torch
import torch

import poem_models
from poem_models import pretrained
from poem_runtime.errors import PoemError
from poem_runtime.format.description import Description


@pytest.fixture(scope="module")
def net():
    torch.manual_seed(0)
    net = poem_models.create("pointnet-lite", 2)
    net.description = Description("mine", labels=("tasse à café", "b"))
    net(torch.randn(8, 30, 3))
    return net.eval()


@pytest.mark.parametrize("packed", [False, True])
def test_a_saved_network_gives_the_same_bytes(net, packed, tmp_path):
    poem_models.save(net, tmp_path / "net", packed=packed)
    loaded, points = poem_models.load(tmp_path / "net"), torch.randn(4, 30, 3)
    assert torch.equal(loaded(points), net(points))
    assert (loaded.training, loaded.description, loaded.spec) == (False, net.description, net.spec)
    assert ((tmp_path / "net").stat().st_size < 200_000) == packed


def rewritten(change):
    def damage(path):
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads(file.metadata()["poem"])
        tensors = safetensors.torch.load(path.read_bytes())
        change(header, tensors)
        safetensors.torch.save_file(tensors, path, {"poem": json.dumps(header)})

    return damage


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.write_bytes(b""), "not a checkpoint"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "truncated"),
        (lambda path: torch.save({"weight": torch.ones(3)}, path), "expected safetensors"),
        (lambda path: safetensors.torch.save_file({"a": torch.ones(1)}, path), "not a poem-edge checkpoint"),
        (lambda path: path.unlink(), "no such file"),
        (rewritten(lambda header, _: header.update(format=2)), "format 2"),
        (rewritten(lambda header, _: header["spec"].update(classes=10**12)), "larger network"),
        (rewritten(lambda header, _: header["spec"].update(classes=3)), "has shape"),
        (rewritten(lambda _, tensors: tensors.pop("head.logits.bias")), "no 'head.logits.bias'"),
        (rewritten(lambda _, tensors: tensors["head.logits.bias"].fill_(torch.nan)), "not finite"),
    ],
)
def test_a_bad_file_gets_one_line_with_its_name_and_the_cause(net, damage, cause, tmp_path):
    path = tmp_path / "net.safetensors"
    poem_models.save(net, path, packed=True)
    damage(path)
    with pytest.raises(PoemError, match=cause) as caught:
        poem_models.load(path)
    assert str(path) in str(caught.value)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("name", pretrained.cards())
def test_pretrained_models_open_and_match_their_cards(name):
    net, card = poem_models.load(name), pretrained.cards()[name]
    assert (net.description.name, net.spec.binary) == (name, True)
    assert net.description.preprocessing.scan_up == "z"
    assert card["command"].startswith(f"poem train {net.spec.network} ")
    assert card["limits"]
    assert card["bytes"] < 1_000_000 or name in ("pointnet-shapenetpart", "implicit-modelnet40")
