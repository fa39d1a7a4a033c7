import csv
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import poem_models
from poem_cli.main import main
from poem_models import checkpoint, data
from poem_models.training import averaging
from poem_models.training.run import Run
from poem_runtime.errors import PoemError

QUICK = {"epochs": 3, "points": 32, "first_points": 16, "batch": 16, "epoch_clouds": 48, "calibration": 32}


def train(network, out=None, **changes):
    return poem_models.train(network, "shapes", out, device="cpu", progress=False, **{**QUICK, **changes})


def same_weights(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def accuracy(net):
    split = data.load("shapes", "test", net.description.preprocessing.points)
    return (net(torch.from_numpy(split.points)).argmax(1).numpy() == split.labels).mean()


def sabotage(monkeypatch, at_step, action):
    """Call `action` with the run just before one of its steps."""
    step, calls = Run._step, []

    def counted(run, batch):
        calls.append(None)
        if len(calls) == at_step:
            action(run)
        return step(run, batch)

    monkeypatch.setattr(Run, "_step", counted)


def interrupt(_run):
    raise KeyboardInterrupt


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    path = tmp_path_factory.mktemp("training") / "shapes.safetensors"
    command = f"train pointnet-lite --data shapes --epochs 4 --points 64 --batch 32 --device cpu --quiet -o {path}"
    assert main(command.split()) == 0
    return path


def test_the_command_learns_and_logs(trained):
    assert accuracy(poem_models.load(trained)) > 0.7  # chance is 1 in 6
    with open(f"{trained}.csv", newline="") as table:
        rows = list(csv.DictReader(table))
    assert [row["epoch"] for row in rows] == ["1", "2", "3", "4"]
    assert float(rows[-1]["loss"]) < float(rows[0]["loss"])
    assert not checkpoint.read(trained).optimizer


@pytest.mark.parametrize(
    ("network", "changes"),
    [
        ("pointnet", {"transforms_from": 0.5, "rotate": "z"}),
        ("pointnet-lite", {"binary": False}),
        ("poemnet-tiny", {"average": 0.9, "scans": 0.5, "fewest_points": 8, "epoch_clouds": 48}),
    ],
    ids=["late T-Nets", "dropout", "averaged scans"],
)
def test_a_resumed_run_ends_on_the_same_weights(network, changes, tmp_path, monkeypatch):
    unbroken, path = train(network, **changes), tmp_path / "run"
    for step in (5, 5):  # in the second epoch, then in the third
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            sabotage(patch, step, interrupt)
            train(network, path, resume=True, **changes)
    with pytest.raises(PoemError, match="unfinished run"):
        train(network, path, **changes)
    with pytest.raises(PoemError, match="seed 0, not 1"):
        train(network, path, resume=True, seed=1, **changes)
    assert same_weights(train(network, path, resume=True, **changes).state_dict(), unbroken.state_dict())
    assert same_weights(poem_models.load(path).state_dict(), unbroken.state_dict())


@pytest.mark.parametrize("tensor", ["head.logits.weight", "embed.linear.weight"])
def test_a_run_that_stops_being_finite_keeps_its_last_good_epoch(tensor, tmp_path, monkeypatch):
    sabotage(monkeypatch, 5, lambda run: run.network.get_parameter(tensor).data.fill_(torch.nan))
    with pytest.raises(PoemError, match=r"not finite in epoch 2; .* holds epoch 1"):
        train("pointnet-lite", tmp_path / "run")
    assert len(checkpoint.read(tmp_path / "run").training["history"]) == 1


def test_starting_from_a_model_keeps_its_layers_and_renews_the_last_for_new_classes(trained, tmp_path):
    source = poem_models.load(trained)
    assert torch.equal(
        train("pointnet-lite", start_from=trained, learning_rate=0).head.logits.weight, source.head.logits.weight
    )
    source.description = None
    poem_models.save(source, tmp_path / "other", packed=True)
    tuned = train("pointnet-lite", start_from=tmp_path / "other", learning_rate=0)
    assert torch.equal(tuned.encode[1].linear.weight > 0, source.encode[1].linear.weight > 0)
    assert not torch.equal(tuned.head.logits.weight, source.head.logits.weight)


def test_resuming_refuses_other_labels_and_names_even_when_the_run_has_finished(tmp_path):
    rng = np.random.default_rng(0)
    arrays = {"points": rng.random((40, 32, 3)), "parts": rng.integers(2, size=(40, 32)), "class_names": ["a", "b"]}

    def resume(**changes):
        np.savez(tmp_path / "set.npz", **(arrays | changes))
        settings = {**QUICK, "epochs": 1, "task": "segment", "resume": True, "progress": False}
        return poem_models.train("pointnet-lite", tmp_path / "set.npz", tmp_path / "run", **settings)

    assert same_weights(resume().state_dict(), resume().state_dict())
    with pytest.raises(PoemError, match="other labels"):
        resume(parts=1 - arrays["parts"])
    with pytest.raises(PoemError, match="other class names"):
        resume(class_names=["b", "a"])


def test_a_finished_run_is_never_replaced(trained):
    before = trained.read_bytes()
    with pytest.raises(PoemError, match="finished checkpoint"):
        train("pointnet-lite", trained)
    assert trained.read_bytes() == before


def test_the_average_is_the_mean_of_the_last_weights(monkeypatch):
    seen = []
    monkeypatch.setattr(averaging, "EVERY", 2)
    step = Run._step

    def recorded(run, batch):
        loss = step(run, batch)
        seen.append(run.network.logits.weight.detach().clone())
        return loss

    monkeypatch.setattr(Run, "_step", recorded)
    net = train("poemnet-tiny", average=0.6)
    torch.testing.assert_close(net.logits.weight, torch.stack(seen[4::2]).mean(0))


def test_a_model_of_another_size_is_no_starting_point(tmp_path):
    poem_models.save(poem_models.create("poemnet-tiny", 6, width=32), tmp_path / "narrow")
    assert train("poemnet-tiny", start_from=tmp_path / "narrow", epochs=1).spec.options["width"] == 32
    with pytest.raises(PoemError, match="another form"):
        train("poemnet", start_from=tmp_path / "narrow")


WITHOUT_TVM = """
import sys
sys.modules["tvm"] = None
import poem_models
settings = dict(epochs=2, points=64, batch=32, calibration=256, progress=False, device="cpu")
net = poem_models.train("poemnet-tiny", "shapes", sys.argv[1], **settings)
assert poem_models.to_onnx(net).graph.node
assert not any(name.startswith("poem_compile") or name.endswith("eager.steps") for name in sys.modules)
"""


def test_training_and_export_need_pytorch_alone(tmp_path):
    subprocess.run([sys.executable, "-c", WITHOUT_TVM, tmp_path / "run"], check=True)
    assert accuracy(poem_models.load(tmp_path / "run")) > 0.4


def test_a_student_learns_from_its_teacher_alone(trained, tmp_path):
    contrary = poem_models.load(trained)
    for tensor in contrary.head.logits.parameters():
        tensor.data = tensor.data.roll(1, 0)
    poem_models.save(contrary, tmp_path / "teacher")
    student = train(
        "pointnet-lite", teacher=tmp_path / "teacher", distillation=1, points=64, first_points=64, epoch_clouds=320
    )
    split = data.load("shapes", "test", 64)
    predicted = student(torch.from_numpy(split.points)).argmax(1).numpy()
    assert (predicted == (split.labels + 1) % student.spec.classes).mean() > 0.5


def test_part_segmentation_reports_its_own_scores(tmp_path):
    net = train("pointnet-lite", tmp_path / "run", task="segment", epochs=1)
    assert net.spec.categories == len(net.description.categories) > 0
    assert 0 < checkpoint.read(tmp_path / "run").training["history"][0]["val_instance_miou"] <= 1


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"epochs": 0}, "epochs must be at least 1"),
        ({"rotate": "y"}, "unknown rotate"),
        ({"em": float("nan")}, "em must"),
    ],
)
def test_bad_settings_are_named(changes, cause):
    with pytest.raises(PoemError, match=cause):
        train("pointnet-lite", **changes)


def test_a_file_that_is_no_checkpoint_is_never_replaced(tmp_path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(PoemError, match="will not replace"):
        train("pointnet-lite", tmp_path / "notes")
    assert (tmp_path / "notes").read_text() == "mine"


REPLICA = """
import os, sys, poem_models
settings = dict(epochs=3, points=64, batch=32, transforms_from=0.9, calibration=256)
net = poem_models.train("pointnet", "shapes", sys.argv[1], device="cpu", **settings)
poem_models.save(net, sys.argv[1] + os.environ["RANK"])
"""


def test_two_processes_stay_identical_and_learn(tmp_path):
    (tmp_path / "replica.py").write_text(REPLICA)
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    subprocess.run(
        [sys.executable, *launcher, *meeting, tmp_path / "replica.py", tmp_path / "run"],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        check=True,
        timeout=300,
    )
    saved, *replicas = (poem_models.load(tmp_path / name) for name in ("run", "run0", "run1"))
    assert all(same_weights(replica.state_dict(), saved.state_dict()) for replica in replicas)
    assert accuracy(saved) > 0.5


def test_export_and_models_commands(trained, tmp_path, capsys):
    assert main(["export", str(trained), "--packed", "-o", str(tmp_path / "small")]) == 0
    assert accuracy(poem_models.load(tmp_path / "small")) == accuracy(poem_models.load(trained))
    assert main(["export", str(trained), "-o", str(trained)]) == 1
    assert main(["models"]) == 0
    listing = capsys.readouterr().out
    assert "poem train pointnet " in listing
    assert "research only" in listing
