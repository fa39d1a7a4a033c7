"""Tables, arrays and raw files: the coordinates are found for certain, or the file is refused until they are named."""

import numpy as np
import pytest

from cloud_samples import INTENSITY, NORMALS, RGB, XYZ, written
from poem_runtime import PoemError, read_cloud

RANDOM = np.random.default_rng(1)
COUNTER = np.arange(1001, 1051)
LABELS = RANDOM.integers(0, 13, 50)


def table_file(folder, name, columns, header=""):
    table = np.column_stack(columns)
    if name.endswith(".npy"):
        np.save(folder / name, table)
    else:
        np.savetxt(folder / name, table, "%.15g", "," if name.endswith(".csv") else " ", header=header, comments="")
    return folder / name


@pytest.mark.parametrize(
    "header",
    [
        "# frame num: 0\n# TIMESTAMP (ns), X1 (m), Y1 (m), Z1 (m)",
        '"Result","Points:0","Points:1","Points:2"',
        "Point ID,Points_0,Points_1,Points_2",
        "PointID,E,N,Z",
        "Nr,East,North,H",
        "x_err,x,y,z",
        "normal_x,pose.position.x,pose.position.y,pose.position.z",
        "height,X_UTM,Y_UTM,z",
    ],
)
def test_headers_that_name_the_axes(tmp_path, header):
    np.testing.assert_array_equal(read_cloud(table_file(tmp_path, "a.csv", [INTENSITY, XYZ], header)).points, XYZ)


@pytest.mark.parametrize("header", ["V1,V2,V3,V4", "Scan of the yard,,,"])
def test_headers_that_say_nothing(tmp_path, header):
    np.testing.assert_array_equal(read_cloud(table_file(tmp_path, "a.csv", [XYZ, INTENSITY], header)).points, XYZ)


@pytest.mark.parametrize(
    "header, after", [("GPS time X Y Z", []), ("# Columns: time x y z", []), ("# range x y z", [LABELS])]
)
def test_headers_with_more_or_fewer_words_than_columns(tmp_path, header, after):
    np.testing.assert_array_equal(
        read_cloud(table_file(tmp_path, "a.txt", [INTENSITY / 7, XYZ, *after], header)).points, XYZ
    )


def test_titles_that_mention_the_axes(tmp_path):
    np.testing.assert_array_equal(
        read_cloud(table_file(tmp_path, "a.txt", [XYZ, LABELS], "# format: x y z")).points, XYZ
    )
    path = table_file(tmp_path, "a.txt", [XYZ, LABELS], "Point cloud x y z")
    with pytest.raises(PoemError, match="a title or a header"):
        read_cloud(path)
    np.testing.assert_array_equal(read_cloud(path, "x,y,z").points, XYZ)


def test_a_title_with_a_word_for_each_column_is_no_header(tmp_path):
    assert len(read_cloud(table_file(tmp_path, "a.txt", [XYZ, INTENSITY], "Scan of the yard"))) == 50


@pytest.mark.parametrize(
    "header, cause, names",
    [
        ("Zeit,Rechts,Hoch,Oben", "no column x among zeit, rechts", "Rechts,Hoch,Oben"),
        ("time,roll,pitch,yaw", "no column x", "t,x,y,z"),
        ("time,range,azimuth,elevation", "no column x", "t,x,y,z"),
        ("time,lat,lon,alt,", "degrees", "lat,lon,alt"),
        ("X2,X1,Y1,Z1", "more than one column for x: x2, x1", "X1,Y1,Z1"),
    ],
)
def test_headers_that_do_not_name_the_axes(tmp_path, header, cause, names):
    path = table_file(tmp_path, "a.csv", [INTENSITY, XYZ], header)
    with pytest.raises(PoemError, match=f"{cause}.*--columns"):
        read_cloud(path)
    np.testing.assert_array_equal(read_cloud(path, names).points, XYZ)


LEADING = {
    "counts the rows": (COUNTER, "id,x,y,z"),
    "point numbers": (RANDOM.permutation(COUNTER), "id,x,y,z"),
    "looks like a time": (1.7e9 + RANDOM.random(50), "t,x,y,z"),
    "only rises": (COUNTER / 100, "t,x,y,z"),
    "colours": (RGB, "r,g,b,x,y,z"),
    "normals": (NORMALS * 0.999, "nx,ny,nz,x,y,z"),
}


@pytest.mark.parametrize("name", ["a.txt", "a.npy"])
@pytest.mark.parametrize("cause", LEADING)
def test_unnamed_columns_before_the_coordinates(tmp_path, name, cause):
    leading, names = LEADING[cause]
    path = table_file(tmp_path, name, [leading, XYZ])
    with pytest.raises(PoemError, match=f"{cause}.*--columns"):
        read_cloud(path)
    np.testing.assert_array_equal(read_cloud(path, names).points, XYZ)


def test_clouds_sorted_by_x_or_in_whole_millimetres_are_not_doubted(tmp_path):
    for points in (XYZ[XYZ[:, 0].argsort()], XYZ * 8):
        for others in (INTENSITY, INTENSITY / 100, RGB, NORMALS):
            if (np.diff(points[:, 0]) >= 0).all() or others is not NORMALS:
                np.testing.assert_array_equal(
                    read_cloud(table_file(tmp_path, "a.npy", [points, others])).points, points
                )


def test_names_swap_axes_and_must_make_sense(tmp_path):
    path = table_file(tmp_path, "a.csv", [COUNTER, XYZ[:, [1, 0, 2]], RGB])
    cloud = read_cloud(path, ["point", "northing", "easting", "z", "r", "g", "b"])
    np.testing.assert_array_equal(np.column_stack([cloud.points, cloud.colors]), np.column_stack([XYZ, RGB]))
    for names, cause in (("id,x,y", "x, y and z once each"), ("x,y,z,a,b,c,d,e", "names 8 columns"), (2, "3 to 64")):
        with pytest.raises(PoemError, match=cause):
            read_cloud(path, names)


def test_colmap_tracks_of_any_length(tmp_path):
    header = (
        "# 3D point list\n#   POINT3D_ID, X, Y, Z, R, G, B, ERROR, TRACK[] as (IMAGE_ID, POINT2D_IDX)\n# Number: 2\n"
    )
    cloud = read_cloud(written(tmp_path, "points3D.txt", header + "9 1 2 3 7 8 9 .4 1 1\n2 4 5 6 0 1 2 .4 1 1 2 2\n"))
    assert (cloud.points.tolist(), cloud.colors.tolist()) == ([[1, 2, 3], [4, 5, 6]], [[7, 8, 9], [0, 1, 2]])


@pytest.mark.parametrize("name", ["a.txt", "a.npy"])
def test_points_in_columns(tmp_path, name):
    for points in (XYZ, np.tile(XYZ, (10, 1))):
        np.testing.assert_array_equal(read_cloud(table_file(tmp_path, name, [points.T])).points, points)
    either_way = table_file(tmp_path, name, [np.hstack([XYZ, NORMALS]).T])
    with pytest.raises(PoemError, match="--columns 6 or --columns 50"):
        read_cloud(either_way)
    for columns in (6, "x,y,z,nx,ny,nz"):
        np.testing.assert_array_equal(read_cloud(either_way, columns).normals, NORMALS)
    assert len(read_cloud(either_way, 50)) == 6


@pytest.mark.parametrize(
    "before, colors, after",
    [
        ([], RGB, [LABELS]),
        ([], RGB, [LABELS, COUNTER]),
        ([], RGB, [np.full(50, 255)]),
        ([], RGB / 255, [LABELS]),
        ([], RGB * 0.999, []),
        ([], RGB, [NORMALS, LABELS]),
        ([INTENSITY], RGB, [LABELS]),
        ([INTENSITY / 100], RGB, []),
        ([INTENSITY * 300], RGB, []),
        ([INTENSITY - 50], RGB, []),
    ],
)
def test_colours_among_labels_and_intensity(tmp_path, before, colors, after):
    cloud = read_cloud(table_file(tmp_path, "a.txt", [XYZ, *before, colors, *after]))
    np.testing.assert_array_equal(cloud.colors, RGB)
    assert (cloud.intensity is None) == (not before)


def test_suffixes_that_name_the_columns(tmp_path):
    np.testing.assert_array_equal(read_cloud(table_file(tmp_path, "a.xyzn", [XYZ, NORMALS * 3])).normals, NORMALS * 3)
    np.testing.assert_array_equal(read_cloud(table_file(tmp_path, "a.xyzrgb", [XYZ, NORMALS])).colors, NORMALS * 255)


@pytest.mark.parametrize("width", [3, 5, 6, 7, 8, 9])
def test_indoor_bin_files_are_not_taken_for_kitti(tmp_path, width):
    table = RANDOM.random((404, width), np.float32) * np.float32([5, 4, 3, *[255] * 6][:width])
    path = written(tmp_path, "a.bin", table.tobytes())
    with pytest.raises(PoemError, match=f"--columns.* {width} "):
        read_cloud(path)
    np.testing.assert_array_equal(read_cloud(path, width).points, table[:, :3])


def test_bin_layouts_that_the_values_bear_out(tmp_path):
    count = np.float32([50])
    layouts = {
        "kitti": np.column_stack([abs(XYZ), INTENSITY / 100]),
        "waymo": np.column_stack([XYZ, INTENSITY / 100, INTENSITY / 50, np.full(50, 1.55e15)]),
        "flagged waymo": np.column_stack([XYZ, INTENSITY / 100, INTENSITY / 50, np.full(50, -1)]),
        "scan object": np.column_stack([XYZ, NORMALS, RGB, LABELS, LABELS]),
    }
    for name, table in layouts.items():
        start = count.tobytes() if name == "scan object" else b""
        cloud = read_cloud(written(tmp_path, "a.bin", start + table.astype("<f4").tobytes()))
        np.testing.assert_array_equal(cloud.points, table[:, :3], name)
    assert (cloud.up, cloud.colors.tolist()) == ("y", RGB.tolist())


def test_a_depth_cameras_grid(tmp_path):
    grid = np.dstack([XYZ.reshape(5, 10, 3), np.full((5, 10), -1e38)]).astype(np.float32)
    grid[0, 1] = np.nan
    vertices = np.ascontiguousarray(grid[..., :3]).view("f4,f4,f4")[..., 0]
    for array in (grid, grid[..., :3], np.asfortranarray(grid), vertices):
        np.save(tmp_path / "a.npy", array)
        cloud = read_cloud(tmp_path / "a.npy")
        np.testing.assert_array_equal(cloud.points, np.delete(XYZ, 1, 0))
        assert cloud.organised and cloud.intensity is None
        assert cloud.per_row(np.arange(49)).tolist() == [0, -1, *range(1, 49)]


def test_a_spinning_lidars_grid_is_read_and_a_batch_or_an_image_is_not(tmp_path):
    turn = np.linspace(0, 2 * np.pi, 512)
    np.save(tmp_path / "a.npy", [np.column_stack([np.cos(turn), np.sin(turn), 0 * turn + z]) for z in range(16)])
    assert len(read_cloud(tmp_path / "a.npy")) == 16 * 512
    refused = {
        "batch of 16": RANDOM.random((16, 512, 3)),
        "colour image": RGB.reshape(5, 10, 3),
        "depth image": np.ones((80, 90)),
    }
    for cause, array in refused.items():
        np.save(tmp_path / "a.npy", array)
        with pytest.raises(PoemError, match=cause):
            read_cloud(tmp_path / "a.npy")


@pytest.mark.parametrize(
    "arrays",
    [
        {"arr_0": np.hstack([XYZ, RGB])},
        {"points": XYZ, "colors": RGB / 255, "pose": np.eye(4), "labels": LABELS},
        {"X": XYZ[:, 0], "Y": XYZ[:, 1], "Z": XYZ[:, 2], "rgb": RGB},
        {"depth": XYZ.reshape(5, 10, 3), "color": RGB.reshape(5, 10, 3)},
    ],
)
def test_one_cloud_in_an_npz(tmp_path, arrays):
    np.savez_compressed(tmp_path / "a.npz", **arrays)
    cloud = read_cloud(tmp_path / "a.npz")
    np.testing.assert_array_equal(np.hstack([cloud.points, cloud.colors]), np.hstack([XYZ, RGB]))


def test_an_npz_of_several_clouds(tmp_path):
    np.savez(tmp_path / "a.npz", before=-XYZ, after=XYZ)
    with pytest.raises(PoemError, match=r"before, after.*--columns NAME"):
        read_cloud(tmp_path / "a.npz")
    np.testing.assert_array_equal(read_cloud(tmp_path / "a.npz", "after").points, XYZ)
    np.savez(tmp_path / "a.npz", points=[XYZ, XYZ], labels=[0, 1])
    with pytest.raises(PoemError, match="data set of 2 clouds"):
        read_cloud(tmp_path / "a.npz")
