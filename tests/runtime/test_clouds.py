import json
import os
import struct
import subprocess
import sys

import laspy
import numpy as np
import pytest
import trimesh
from pypcd4 import Encoding, PointCloud

from cloud_samples import (
    INTENSITY,
    NORMALS,
    RANDOM,
    RGB,
    SQUARE,
    SQUARE_FACES,
    SQUARE_LINES,
    XYZ,
    pcd_header,
    ply_header,
    written,
)
from poem_runtime import PoemError, read_cloud
from poem_runtime.clouds import MAX_FILE_BYTES, MAX_POINTS, cloud_files
from poem_runtime.clouds.raw import SYDNEY_RECORD


def las_file(path, point_format=3):
    scan = laspy.create(point_format=point_format)
    scan.header.scales, scan.header.offsets = [0.125] * 3, [4e6, 5e6, 0]
    scan.x, scan.y, scan.z = (XYZ + scan.header.offsets).T
    scan.red, scan.green, scan.blue = RGB.T.astype(np.uint16) * 257
    scan.intensity = INTENSITY.astype(np.uint16)
    scan.write(path)
    return path


def test_public_samples_give_their_expected_figures(shared):
    expectations = json.loads((shared / "clouds" / "expected.json").read_text())
    assert len(expectations) >= 18
    for name, expected in expectations.items():
        cloud = read_cloud(shared / "clouds" / name)
        assert (len(cloud), cloud.non_finite) == (expected["points"], expected["non_finite"]), name
        assert cloud.points.dtype == np.float64
        bounds = [cloud.points.min(0), cloud.points.max(0)]
        np.testing.assert_allclose(bounds, [expected["min"], expected["max"]], rtol=1e-7, err_msg=name)
        if "zero_points" in expected:
            assert (~cloud.points.any(1)).sum() == expected["zero_points"]
        if "faces" in expected and not name.endswith(".ply"):
            assert len(cloud.faces) == expected["faces"], name


@pytest.mark.parametrize("encoding", ["ascii", "binary"])
def test_ply_as_trimesh_writes_it(tmp_path, encoding):
    faces = RANDOM.integers(0, 50, (20, 3))
    mesh = trimesh.Trimesh(XYZ, faces, vertex_normals=NORMALS, vertex_colors=RGB, process=False)
    cloud = read_cloud(written(tmp_path, "a.PLY", mesh.export(file_type="ply", encoding=encoding, vertex_normal=True)))
    for found, expected in ((cloud.points, XYZ), (cloud.colors, RGB), (cloud.normals, NORMALS), (cloud.faces, faces)):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("order, encoding", [(">", "binary_big_endian"), ("<", "binary_little_endian")])
def test_binary_ply_with_faces_of_mixed_size(tmp_path, order, encoding):
    header = ply_header(encoding, 5, "element face 2", "property list ushort int vertex_indices", "property uchar tag")
    faces = struct.pack(f"{order}H4iB", 4, 0, 1, 2, 3, 9) + struct.pack(f"{order}H3iB", 3, 0, 1, 4, 9)
    cloud = read_cloud(written(tmp_path, "a.ply", header + SQUARE.astype(f"{order}f4").tobytes() + faces))
    assert cloud.points.tolist() == SQUARE.tolist()
    assert cloud.faces.tolist() == SQUARE_FACES


@pytest.mark.parametrize("encoding", [Encoding.ASCII, Encoding.BINARY, Encoding.BINARY_COMPRESSED])
def test_pcd_in_every_encoding(tmp_path, encoding):
    packed = RGB.astype(np.uint32) @ np.array([65536, 256, 1], np.uint32)
    columns = [np.tile(column, 4) for column in (*XYZ.T, *NORMALS.T, INTENSITY, packed)]
    names = ("x", "y", "z", "normal_x", "normal_y", "normal_z", "intensity", "rgb")
    PointCloud.from_points(columns, names, [np.float32] * 7 + [np.uint32]).save(tmp_path / "a.pcd", encoding)
    cloud = read_cloud(tmp_path / "a.pcd")
    found = (cloud.points, cloud.colors, cloud.normals, cloud.intensity)
    for array, expected in zip(found, (XYZ, RGB, NORMALS, INTENSITY), strict=True):
        np.testing.assert_array_equal(array[:50], expected)


def test_pcd_with_a_lidar_drivers_padding(tmp_path):
    header = pcd_header(50, "binary", "x y z _ intensity _ _", "4 4 4 1 4 1 1", "F F F U F U U", "1 1 1 4 1 0 8")
    records = np.column_stack([XYZ, -INTENSITY, INTENSITY, XYZ[:, :2]])
    cloud = read_cloud(written(tmp_path, "a.pcd", header + records.tobytes()))
    np.testing.assert_array_equal(np.column_stack([cloud.points, cloud.intensity]), records[:, [0, 1, 2, 4]])


@pytest.mark.parametrize("name, point_format", [("a.las", 3), ("a.laz", 3), ("b.las", 7), ("b.laz", 7)])
def test_las_keeps_map_coordinates(tmp_path, name, point_format):
    cloud = read_cloud(las_file(tmp_path / name, point_format))
    np.testing.assert_array_equal(cloud.points, XYZ + np.array([4e6, 5e6, 0]))
    np.testing.assert_array_equal(cloud.colors, RGB)
    np.testing.assert_array_equal(cloud.intensity, INTENSITY)


@pytest.mark.parametrize("start", ["OFF\n5 2 0\n", "OFF5 2 0\n", "\ufeff# a comment\r\nOFF\r\n\r\n5 2 0 # counts\r\n"])
def test_off_headers(tmp_path, start):
    cloud = read_cloud(written(tmp_path, "a.off", start + "\n".join([*SQUARE_LINES, "4 0 1 2 3", "3 0 1 4"])))
    assert cloud.points.tolist() == SQUARE.tolist()
    assert sorted(map(sorted, cloud.faces.tolist())) == sorted(SQUARE_FACES)


def test_off_with_normals_and_colours(tmp_path):
    cloud = read_cloud(written(tmp_path, "a.off", "CNOFF\n2 0 0\n1 2 3 0 0 1 255 0 9 255\n4 5 6 1 0 0 7 8 9 255\n"))
    assert (cloud.normals.tolist(), cloud.colors.tolist()) == ([[0, 0, 1], [1, 0, 0]], [[255, 0, 9], [7, 8, 9]])


def test_obj_keeps_its_vertices_across_materials_seams_and_relative_indices(tmp_path):
    vertices = [f"v\t{line}" for line in SQUARE_LINES]
    lines = ["mtllib gone.mtl", *vertices[:4], "vt 0 0", "vt 1 1", "vn 0 0 1", "usemtl a"]
    lines += ["f -4/1/1 -3/1/1 -2/1/1 -1/1/1", vertices[4], "v 7 7 7", "usemtl b", "f 1/2 2/2 5/2"]
    cloud = read_cloud(written(tmp_path, "a.obj", "\r\n".join(lines)))
    assert cloud.points.tolist() == [*SQUARE.tolist(), [7, 7, 7]]
    assert sorted(map(sorted, cloud.faces.tolist())) == sorted(SQUARE_FACES)
    assert cloud.normals[:4].tolist() == [[0, 0, 1]] * 4


def test_obj_without_faces_is_a_cloud(tmp_path):
    cloud = read_cloud(written(tmp_path, "a.obj", "v 1 2 3 1 0 0\nv 4 5 6 0 0 1\n"))
    assert (cloud.points.tolist(), cloud.colors.tolist()) == ([[1, 2, 3], [4, 5, 6]], [[255, 0, 0], [0, 0, 255]])


@pytest.mark.parametrize("kind", ["stl", "stl_ascii"])
def test_stl_joins_repeated_corners(tmp_path, kind, caplog):
    content = trimesh.Trimesh(SQUARE, SQUARE_FACES).export(file_type=kind)
    content = b"solid" + content[5:] if kind == "stl" else content.replace("normal 0.0", "normal -1.#IND00")
    cloud = read_cloud(written(tmp_path, "a.stl", content))
    assert len(cloud) == 5
    np.testing.assert_array_equal(cloud.points[cloud.faces], SQUARE[SQUARE_FACES])
    assert not caplog.records


TWICE = np.tile(XYZ, (2, 1))


@pytest.mark.parametrize(
    "array",
    [
        TWICE,
        TWICE.astype(">f8"),
        np.asfortranarray(TWICE),
        TWICE[None],
        TWICE.T,
        np.rec.fromarrays(TWICE.T, names="X,Y,Z"),
    ],
)
def test_npy_layouts(tmp_path, array):
    np.save(tmp_path / "a.npy", array)
    np.testing.assert_array_equal(read_cloud(tmp_path / "a.npy").points, TWICE)


@pytest.mark.parametrize(
    "names", ["intensity", "colors", "normals", "intensity colors", "colors normals", "normals colors"]
)
def test_unnamed_columns_are_recognised(tmp_path, names):
    channels = {name: {"intensity": INTENSITY, "colors": RGB, "normals": NORMALS}[name] for name in names.split()}
    np.save(tmp_path / "a.npy", np.column_stack([XYZ, *channels.values()]))
    cloud = read_cloud(tmp_path / "a.npy")
    for name in ("intensity", "colors", "normals"):
        np.testing.assert_array_equal(getattr(cloud, name), channels.get(name))


def test_kitti_and_nuscenes_scans_whose_size_fits_both(tmp_path):
    kitti = np.column_stack([XYZ, INTENSITY / 100])[:40]
    nuscenes = np.column_stack([XYZ, INTENSITY, INTENSITY % 32])[:40]
    for name, table in (("a.bin", kitti), ("b.bin", nuscenes), ("c.pcd.bin", nuscenes)):
        cloud = read_cloud(written(tmp_path, name, table.tobytes()))
        np.testing.assert_array_equal(np.column_stack([cloud.points, cloud.intensity]), table[:, :4])


def test_three_column_bin_is_not_misread_as_kitti(tmp_path):
    path = written(tmp_path, "a.bin", XYZ[:48].tobytes())
    with pytest.raises(PoemError, match="--columns 3 or"):
        read_cloud(path)
    np.testing.assert_array_equal(read_cloud(path, columns=3).points, XYZ[:48])


def test_sydney_records_say_that_z_points_down(tmp_path):
    records = np.zeros(48, SYDNEY_RECORD)
    records["t"], records["x"], records["y"], records["z"] = 1320370489295271, *XYZ[:48].T
    cloud = read_cloud(written(tmp_path, "car.0.1.bin", records.tobytes()))
    assert (cloud.points.tolist(), cloud.up) == (XYZ[:48].tolist(), "-z")


def test_non_finite_vertices_take_their_faces_and_colours_with_them(tmp_path):
    header = ply_header(
        "ascii", 5, "property float intensity", "element face 2", "property list uchar int vertex_index"
    )
    body = "0 0 0 1\nnan 0 0 2\n1 0 0 3\n0 1 0 4\n0 inf 0 5\n3 0 1 2\n3 0 2 3\n"
    cloud = read_cloud(written(tmp_path, "a.ply", header + body.encode()))
    assert (cloud.non_finite, cloud.intensity.tolist(), cloud.faces.tolist()) == (2, [1, 3, 4], [[0, 1, 2]])
    assert cloud.points.tolist() == [[0, 0, 0], [1, 0, 0], [0, 1, 0]]


TABLES = [
    "1.5 2 -3\n4 5.25 6\n",
    "  1.5   2\t-3  \r\n\r\n4 5.25 6",
    "\ufeffX,Y,Z\r\n1.5,2,-3\r\n,,\r\n4,5.25,6\r\n",
    "Scan 3 of 12, 2024 05 01\n\nx;y;z\n1,5;2;-3\n4;5,25;6\n",
    "1,5 2 -3\n4 5,25 6\n",
    "1.5, 2, -3,\n4, 5.25, 6,\n",
    '"x","y","z"\n"1,5","2","-3"\n"4","5,25","6"\n',
    "# made by a scanner\n//X Y Z\n1.5 2 -3\n# a remark\n4 5.25 6\n",
    ",z,name,x,y\n0,-3,oak,1.5,2\n1,6,elm,4,5.25\nTotal,3,,5.5,7.25\n",
    "0,1,2\n1.5,2,-3\n4,5.25,6\n",
    ",0,1,2\n0,1.5,2,-3\n1,4,5.25,6\n",
    "Point\tEasting (m)\tNorthing (m)\tElevation [m]\n7\t1.5\t2\t-3\n8\t4\t5.25\t6\n",
    "x|y|z\nm|m|m\n1.5|2|-3\n4|5.25|6\n",
    "P1 1.5 2 -3\nP2 4 5.25 6\n",
    "20111104T013449.295271,56,0,1.5,2,-3,0.1,23.6,0\n20111104T013449.295281,1,14,4,5.25,6,0.1,24.7,21\n",
]


@pytest.mark.parametrize("text", TABLES)
def test_untidy_tables_read_like_clean_ones(tmp_path, text):
    assert read_cloud(written(tmp_path, "A.CSV", text)).points.tolist() == [[1.5, 2, -3], [4, 5.25, 6]]


def test_pts_with_two_scans_and_a_long_table_with_a_gap(tmp_path):
    assert len(read_cloud(written(tmp_path, "a.pts", "2\n1 2 3\n4 5 6\n1\n7 8 9\n"))) == 3
    cloud = read_cloud(written(tmp_path, "a.csv", "x,y,z\n,2,3\n" + "1,2,3\n" * 20_000 + "1,NA,3\n4,5,6\n"))
    assert (len(cloud), cloud.non_finite, cloud.points[-1].tolist()) == (20_001, 2, [4, 5, 6])


BAD_FILES = [
    ("a.ply", b"", "empty"),
    ("a.abc", b"1 2 3", "unknown kind"),
    ("a.xyz", ply_header("ascii", 1) + b"1 2 3\n", "is a PLY file"),
    ("a.npy", b"PK\x03\x04....", "zip archive"),
    ("a.ply", b"1 2 3\n", "not a PLY file"),
    ("a.ply", b"ply\nformat ascii 1.0\n", "no end_header"),
    ("a.ply", ply_header("ascii", 3) + b"1 2 3\n", "claims 3 vertices but the file holds 1"),
    ("a.ply", ply_header("ascii", 1) + b"nan 0 0\n", "none of the 1 points is finite"),
    ("a.ply", ply_header("ascii", 0), "no points"),
    ("a.pcd", pcd_header(9, "binary") + bytes(24), "claims 9 points but the file holds 2"),
    ("a.pcd", pcd_header(9, "ascii"), "claims 9 points but the file holds 0"),
    ("a.pcd", pcd_header(1, "ascii", "a b c") + b"1 2 3\n", "no field x"),
    ("a.pcd", pcd_header(1, "binary_compressed") + struct.pack("<II", 4, 12) + b"\xff" * 4, "not a valid PCD"),
    ("a.las", b"1 2 3\n", "not a LAS"),
    ("a.off", b"OFF\n3 1 0\n0 0 0\n1 0 0\n0 1 0\n", "claims 1 faces"),
    ("a.obj", b"v 0 0 0\nv 1 0 0\nv 0 1 0\nf 1 2 9\n", "not among the 3"),
    ("a.obj", b"v 0 0 0\nv 1 0", "line 2 is cut short"),
    ("a.stl", b"solid a\nfacet normal 0 0 1\nouter loop\nvertex 0 0 0\n", "endsolid"),
    ("a.npy", b"\x93NUMPY\x01\x00\x04\x00{((\n", "NPY"),
    ("a.bin", bytes(28), "--columns 7 would fit"),
    ("a.bin", b"1.0 2.0 3.0 4.0\n", "not float32"),
    ("a.pts", b"5\n1 2 3\n", "claims 5 points"),
    ("a.xyz", b"1 2 3\n4 5\n", "line 2 has 2 values"),
    ("a.txt", "1 2 3\n".encode("utf-16"), "UTF-16"),
    ("a.csv", b"x,y,z\n", "no line with three numbers"),
    ("a.csv", b"x,y,z\n#DIV/0!,2,3\n4,5,6\n", "line 2: '#DIV/0!'"),
    ("a.csv", b"x,y,z\n1,5,2,5,3,5\n", "names 3 columns"),
    ("a.csv", b'"1,200.5",2,3,4\n', "'1,200.5' is not a plain number"),
    ("a.csv", b"1,234;567;12,000\n", "decimals or thousands"),
    ("a.csv", b"1,7,8,9\n2,7,8,9\n3,7,8,9\n4,7,8,9\n", "counts the rows"),
]


@pytest.mark.parametrize("name, content, cause", BAD_FILES, ids=[f"{name}-{cause}" for name, _, cause in BAD_FILES])
def test_bad_files_get_one_line_naming_file_and_cause(tmp_path, name, content, cause):
    with pytest.raises(PoemError, match=cause) as caught:
        read_cloud(written(tmp_path, name, content))
    assert str(caught.value).startswith(str(tmp_path / name))
    assert "\n" not in str(caught.value)


def test_pickled_npy_is_refused_unopened(tmp_path):
    np.save(tmp_path / "a.npy", np.array([{}], object))
    with pytest.raises(PoemError, match="not real numbers"):
        read_cloud(tmp_path / "a.npy")


CAPPED = """
import resource, sys, laspy, pypcd4, trimesh, poem_runtime
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (600 << 20),) * 2)
for path in sys.argv[1:]:
    try:
        print(len(poem_runtime.read_cloud(path)))
    except poem_runtime.PoemError as error:
        print(error)
"""


def test_huge_claims_and_huge_files_are_refused_under_a_memory_cap(tmp_path):
    expected = {}
    for count, cause in ((MAX_POINTS, "truncated"), (MAX_POINTS + 1, "limit")):
        files = {
            "ply": ply_header("binary_little_endian", count) + bytes(99),
            "ascii.ply": ply_header("ascii", count) + b"1 2 3\n",
            "pcd": pcd_header(count, "binary") + bytes(99),
            "lzf.pcd": pcd_header(count, "binary_compressed") + struct.pack("<II", 9, 12 * count) + bytes(9),
            "off": f"OFF\n{count} 0 0\n1 2 3\n",
        }
        for suffix in ("las", "laz"):
            content = las_file(tmp_path / f"a.{suffix}").read_bytes()
            files[suffix] = content[:107] + struct.pack("<I", count) + content[111:]
        expected |= {written(tmp_path, f"{count}.{suffix}", content): cause for suffix, content in files.items()}
        with (tmp_path / f"{count}.npy").open("wb") as file:
            np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (count, 3)})
        expected[tmp_path / f"{count}.npy"] = cause
    expected[written(tmp_path, "a.stl", bytes(80) + b"\xff" * 54)] = "truncated"
    expected[written(tmp_path, "line.xyz", b"1 " * 100_000)] = "longer than"
    sparse = (
        ("a.bin", 16 * (MAX_POINTS + 2), "limit"),
        ("a.xyz", MAX_FILE_BYTES + 1, "limit"),
        ("b.bin", 1 << 30, "memory"),
    )
    for name, size, cause in sparse:
        os.truncate(written(tmp_path, name, np.float32([0.5] * 20).tobytes()), size)
        expected[tmp_path / name] = cause
    environment = os.environ | {"RAYON_NUM_THREADS": "1"}
    printed = subprocess.check_output(
        [sys.executable, "-c", CAPPED, *expected], text=True, env=environment, timeout=120
    )
    for line, (path, cause) in zip(printed.splitlines(), expected.items(), strict=True):
        assert cause in line.removeprefix(str(path)), line


def test_folders_are_searched_without_notes_hidden_files_or_loops(tmp_path):
    (tmp_path / "deep").mkdir()
    (tmp_path / "deep" / "loop").symlink_to(tmp_path)
    for name in ("b.PLY", "deep/a.xyz", "README.txt", "LICENSE.txt", "license_plate_0.txt", "._b.ply", "photo.jpg"):
        (tmp_path / name).touch()
    assert cloud_files(tmp_path) == [tmp_path / name for name in ("b.PLY", "deep/a.xyz", "license_plate_0.txt")]
