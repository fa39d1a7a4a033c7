"""Files that other programs write, or that imitate those in public bug reports, against their known values."""

import json

import numpy as np
import pytest

from poem_runtime import PoemError, read_cloud

REFUSALS = {
    "lat_lon.csv": "degrees, not lengths",
    "survey_pnez.csv": "counts the rows.*--columns",
    "xyz_3_columns.bin": "--columns 3 or",
    "xyzrgb_6_columns.bin": "--columns 3 or 4 or 5 or 6",
    "apps_simple-laszip-compressor-version-1.2r0.laz": "old LASzip 1.2",
}
SETTLED_BY = {"xyz_3_columns.bin": 3, "xyzrgb_6_columns.bin": 6}


def test_every_case_gives_its_right_values(shared):
    cases = json.loads((shared / "cases" / "expected.json").read_text())
    expectations = {name: case["right"] for name, case in cases.items() if "min" in case["right"]}
    assert len(expectations) >= 24
    for name, expected in expectations.items():
        cloud = read_cloud(shared / "cases" / name, SETTLED_BY.get(name))
        assert len(cloud) == expected["points"], name
        bounds = [cloud.points.min(0), cloud.points.max(0)]
        np.testing.assert_allclose(bounds, [expected["min"], expected["max"]], rtol=1e-7, atol=1e-6, err_msg=name)
        if "mean_colour" in expected:
            np.testing.assert_allclose(cloud.colors.mean(0), expected["mean_colour"], atol=0.05)


@pytest.mark.parametrize("name", REFUSALS)
def test_doubtful_cases_are_refused_with_their_cause(shared, name):
    with pytest.raises(PoemError, match=REFUSALS[name]):
        read_cloud(shared / "cases" / name)


def test_real_sweeps_are_recognised_as_kitti(shared):
    sweeps = list((shared / "scenes" / "native").rglob("*.bin"))
    assert sweeps
    for path in sweeps:
        np.testing.assert_array_equal(read_cloud(path).points, np.fromfile(path, "<f4").reshape(-1, 4)[:, :3])
