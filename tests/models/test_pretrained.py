"""Every shipped model of objects, compiled and held to its card."""

import math

import numpy as np
import pytest
import torch

import poem_compile
import poem_models
import poem_runtime
from poem_models import pretrained
from poem_models.evaluation import Runnable, evaluate

CARDS = {
    name: card for name, card in pretrained.cards().items() if card["data"]["name"] in ("ModelNet40", "ShapeNetPart")
}
SAMPLE = 500


@pytest.mark.parametrize("name", CARDS)
def test_a_shipped_model_scores_what_its_card_says(name, shared, tmp_path):
    card, stem = CARDS[name], CARDS[name]["data"]["name"].lower()
    with np.load(shared / f"data/{stem}_test.npz") as whole:
        count = len(whole["labels"])
        sample = {key: array[:SAMPLE] if len(array) == count else array for key, array in whole.items()}
    np.savez(path := tmp_path / f"{stem}_test.npz", **sample)
    net = poem_models.load(name)
    model = poem_runtime.load(poem_compile.compile(net, strict=True))
    scores = evaluate(Runnable.of_model(model), path, rotate=card.get("rotate", "none"))
    # Three standard errors of a sample drawn from the test file. A shape's IoU varies less than a right or wrong label.
    spread = 3 * math.sqrt(card["score"] * (1 - card["score"]) * (1 / SAMPLE - 1 / count))
    assert scores.get("instance_miou", scores["accuracy"]) == pytest.approx(card["score"], abs=spread)
    assert scores["unknown"] <= 0.07

    clouds = sample["points"][:4].astype(np.float32) / 127
    categories = sample["labels"][:4] if net.spec.categories else None
    with torch.no_grad():
        expected = net(torch.from_numpy(clouds), None if categories is None else torch.from_numpy(categories))
    assert (model(clouds, categories).argmax(-1) == expected.argmax(-1).numpy()).mean() > 0.99

    if net.spec.task == "classify":
        few = [model.predict(cloud[:256]).index for cloud in sample["points"]]
        assert np.mean(few == sample["labels"]) > scores["accuracy"] - 0.1
        assert model.predict(sample["points"][0, :16]).unknown
    if net.description.calibration.least_confidence:
        noise = np.random.default_rng(0).normal(size=(50, 1024, 3))
        assert np.mean([model.predict(cloud).unknown for cloud in noise]) >= 0.9
