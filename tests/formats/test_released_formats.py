"""Files of each released format version must keep opening, whole. Add files for a new version; never remake these.

All hold one pointnet-lite, trained briefly on the generated shapes: its packed checkpoint, its artifacts, and some
clouds with the logits that PyTorch gave at the time.
"""

from pathlib import Path

import numpy as np
import pytest
import torch

import poem_models
from poem_runtime import artifact, report
from poem_runtime.devices.runner import load_anywhere

FOLDER = Path(__file__).parent
ANSWERS = FOLDER / "version-1.npz"


@pytest.mark.parametrize("version", [1])
def test_a_released_checkpoint_gives_its_answers(version):
    stored, net = (
        np.load(ANSWERS),
        poem_models.load(FOLDER / f"version-{version}.safetensors"),
    )
    assert list(net.description.labels) == stored["labels"].tolist()
    with torch.no_grad():
        np.testing.assert_allclose(net(torch.from_numpy(stored["points"])), stored["logits"], atol=1e-4)


@pytest.mark.parametrize("version", [1, 2])
def test_a_released_artifact_runs_predicts_and_reports(version, tmp_path):
    stored, compiled = np.load(ANSWERS), artifact.read(FOLDER / f"version-{version}.poem")
    model = load_anywhere(compiled)
    assert model.self_test().passed
    np.testing.assert_allclose(model(stored["points"]), stored["logits"], atol=1e-4)
    assert model.predict(stored["points"][0]).label == stored["labels"][stored["logits"][0].argmax()]
    report.write(report.build(compiled), tmp_path / "report.md")
    assert compiled.manifest.layers[0].name in (tmp_path / "report.md").read_text()
