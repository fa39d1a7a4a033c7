import numpy as np
import pytest

from cloud_samples import XYZ, pcd_header, ply_header, written
from poem_models import data
from poem_models.data.surveys import find_survey
from poem_runtime import PoemError, read_cloud
from poem_runtime.clouds import cloud, las, read_blocks
from scene_files import las_file, town

CODES = np.arange(50) % 7


@pytest.fixture
def small_blocks(monkeypatch):
    for module in (cloud, las):
        monkeypatch.setattr(module, "POINTS_AT_ONCE", 16)


@pytest.mark.parametrize(("name", "point_format"), [("a.las", 1), ("a.laz", 6)])
def test_las_blocks_hold_classes_and_returns(tmp_path, small_blocks, name, point_format):
    points, codes = town(50)
    withheld, numbers = (np.arange(50) // 16 == 1) | (np.arange(50) == 40), 1 + np.arange(50) % 3
    fields = {"withheld": withheld, "return_number": numbers, "number_of_returns": numbers + 1, "synthetic": codes == 6}
    path = las_file(tmp_path / name, points, codes, point_format, **fields)
    assert [(len(block), block.rows) for block in read_blocks(path)] == [(16, 16), (0, 16), (15, 16), (2, 2)]
    for found in (find_survey(tmp_path).scans[0].read(), read_cloud(path)):
        np.testing.assert_allclose(found.points, points[~withheld], rtol=0, atol=1e-6)
        assert found.classes.tolist() == codes[~withheld].tolist()
        assert found.returns.tolist() == np.c_[numbers, numbers + 1][~withheld].tolist()
        assert (found.withheld, found.kept.tolist()) == (17, (~withheld).tolist())


def test_ply_and_pcd_labels_under_their_usual_names(tmp_path, small_blocks):
    records = np.c_[XYZ, CODES].astype("<f4")
    written(
        tmp_path, "a.ply", ply_header("binary_little_endian", 50, "property float scalar_Label") + records.tobytes()
    )
    text = "".join(f"{x} {y} {z} {code:.0f}\n" for x, y, z, code in records).encode()
    written(tmp_path, "b.pcd", pcd_header(50, "ascii", "x y z class", "4 4 4 4", "F F F U", "1 1 1 1") + text)
    scans = find_survey(tmp_path).scans
    assert [len(list(scan.blocks())) for scan in scans] == [4, 4]
    assert [scan.read().classes.tolist() for scan in scans] == [CODES.tolist()] * 2


@pytest.mark.parametrize(("field", "cause"), [("range", "no class for each point"), ("label", "whole numbers")])
def test_a_scan_without_codes_is_refused(tmp_path, field, cause):
    records = np.c_[XYZ, CODES / 2].astype("<f4")
    written(tmp_path, "a.ply", ply_header("binary_little_endian", 50, f"property float {field}") + records.tobytes())
    with pytest.raises(PoemError, match=cause):
        find_survey(tmp_path).scans[0].read()


def test_places_and_splits_come_from_names(tmp_path):
    for name in ("train/00_0.las", "train/00_1.las", "train/01_0.las", "Test/tile_1.las", "Test/tile_2.las"):
        las_file(tmp_path / name, *town(5))
    found = [(scan.split, scan.place.rpartition("/")[2]) for scan in find_survey(tmp_path).scans]
    assert found == [("test", "tile_1"), ("test", "tile_2"), ("train", "00"), ("train", "00"), ("train", "01")]
    las_file(tmp_path / "stray.las", *town(5))
    with pytest.raises(PoemError, match="in no train, val or test folder"):
        find_survey(tmp_path)


def test_semantickitti(tmp_path):
    for sequence in ("00", "08", "11"):
        for folder in ("velodyne", "labels"):
            (tmp_path / "sequences" / sequence / folder).mkdir(parents=True)
        np.c_[XYZ, CODES / 7].astype("<f4").tofile(tmp_path / f"sequences/{sequence}/velodyne/0.bin")
        if sequence != "11":
            (CODES + (3 << 16)).astype("<u4").tofile(tmp_path / f"sequences/{sequence}/labels/0.label")
    survey = find_survey(tmp_path)
    assert [scan.split for scan in survey.scans] == ["train", "test"]
    assert survey.scans[0].read().classes.tolist() == CODES.tolist()
    assert survey.names[survey.merged[252]] == "car"
    CODES[:49].astype("<u4").tofile(tmp_path / "sequences/00/labels/0.label")
    with pytest.raises(PoemError, match=r"49 labels, but 0\.bin has 50 points"):
        survey.scans[0].read()


def test_s3dis_rooms(tmp_path):
    for area in ("Area_1", "Area_5"):
        (folder := tmp_path / area / "office_1" / "Annotations").mkdir(parents=True)
        for name in ("../office_1.txt", "floor_1.txt", "stairs_12.txt"):
            np.savetxt(folder / name, np.c_[XYZ[:4], np.full((4, 3), 200)])
    survey = find_survey(tmp_path)
    assert [(scan.place, scan.split) for scan in survey.scans] == [("Area_1", "train"), ("Area_5", "test")]
    room = survey.scans[0].read()
    assert [survey.names[code] for code in room.classes] == ["floor"] * 4 + ["clutter"] * 4
    assert (room.colors == 200).all()


@pytest.mark.parametrize(
    ("folder", "layout", "scans", "points", "places"),
    [
        ("cases/indoor3d_sem_seg_hdf5_data", "s3dis-blocks", 12, 32, 2),
        ("cases/s3dis", "s3dis", 4, 96, 2),
        ("cases/semantickitti", "semantickitti", 12, 32, 2),
        ("scenes/native/rellis3d", "files", 1, 131_072, 1),
        ("scenes/driving/train", "files", 40, 124_668, 8),
    ],
)
def test_published_layouts(shared, folder, layout, scans, points, places):
    survey = find_survey(shared / folder)
    found = survey.layout, len(survey.scans), len(survey.scans[0].read().classes)
    assert (*found, len({scan.place for scan in survey.scans})) == (layout, scans, points, places)


@pytest.mark.parametrize(("scale", "side"), [([20, 20, 5], 20), ([1, 1, 1], None), ([20, 5, 5], None)])
def test_square_tiles_of_real_size_make_a_model_cover_scans_in_blocks(tmp_path, scale, side):
    points = np.random.default_rng(0).random((9, 500, 3)) * scale
    np.savez(tmp_path / "tiles.npz", points=points, parts=np.arange(4500).reshape(9, 500) % 3)
    scene = data.load(tmp_path / "tiles.npz", task="segment", points=64).description.scene
    assert (scene and (scene.frame, scene.grid, scene.codes)) == (side and ("blocks", side, (0, 1, 2)))
