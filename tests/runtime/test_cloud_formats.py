"""Scanners' formats, and the liberties that exporters take with the common ones."""

import json
import struct

import laspy
import numpy as np
import pye57
import pytest
import trimesh
from pye57 import libe57
from pypcd4 import Encoding, PointCloud

from cloud_samples import INTENSITY, NORMALS, RGB, SQUARE, SQUARE_FACES, XYZ, pcd_header, ply_header, written
from poem_runtime import PoemError, read_cloud

QUARTER_TURN = np.array([[0, -1, 0], [1, 0, 0], [0, 0, 1]])
FAR = np.array([4e6, 5e6, 10])
PTX_HEADER = "1\n3\n0 0 0\n1 0 0\n0 1 0\n0 0 1\n1 0 0 0\n0 1 0 0\n0 0 1 0\n0 0 0 1\n"
TEXT_FORMATS = {
    "a.ply": (ply_header("ascii", 3).decode(), ""),
    "a.pcd": (pcd_header(3, "ascii").decode(), ""),
    "a.ptx": (PTX_HEADER, ""),
    "a.off": ("OFF\n3 0 0\n", ""),
    "a.obj": ("", "v "),
    "a.asc": ("", ""),
}


@pytest.mark.parametrize("name", TEXT_FORMATS)
@pytest.mark.parametrize("point", [".", ","])
def test_decimal_commas_and_the_nans_of_windows(tmp_path, name, point):
    header, prefix = TEXT_FORMATS[name]
    for spelling in ("-1.#IND", "-1.#IND00", "1.#QNAN0", "1.#INF", "-1.#J", "-nan(ind)", "-1.#IND00e+000"):
        rows = ["1.5 2 -3", f"7 8 {spelling}", "4 5.25 6"]
        cloud = read_cloud(
            written(tmp_path, name, header + "".join(f"{prefix}{r}\n" for r in rows).replace(".", point))
        )
        assert (cloud.points.tolist(), cloud.kept.tolist()) == ([[1.5, 2, -3], [4, 5.25, 6]], [True, False, True])


def test_odd_ply_properties(tmp_path):
    odd = ["property bool seen", "property half a", "property uchar a", "property uchar Scan Angle", "property int64 t"]
    records = np.zeros(50, [("xyz", "<f4", 3), ("odd", "u1", 13), ("intensity", "<f4")])
    records["xyz"], records["intensity"] = XYZ, INTENSITY
    header = ply_header("binary_little_endian", 50, *odd, "property float intensity")
    cloud = read_cloud(written(tmp_path, "a.ply", header + records.tobytes()))
    np.testing.assert_array_equal(np.column_stack([cloud.points, cloud.intensity]), np.column_stack([XYZ, INTENSITY]))


@pytest.mark.parametrize(
    "kind, printed, color",
    [
        ("F", "4.2108e+06", [128, 128, 224]),
        ("F", "2.3418052e-38", [255, 0, 0]),
        ("F", "4278255360", [0, 255, 0]),
        ("U", "66051", [1, 2, 3]),
        ("I", "-16777215", [0, 0, 1]),
    ],
)
def test_packed_colours_in_a_text_pcd(tmp_path, kind, printed, color):
    header = pcd_header(1, "ascii", "x y z rgb", "4 4 4 4", f"F F F {kind}", "1 1 1 1")
    assert read_cloud(written(tmp_path, "a.pcd", header + f"1 2 3 {printed}\n".encode())).colors.tolist() == [color]


@pytest.mark.parametrize("encoding", [Encoding.BINARY, Encoding.BINARY_COMPRESSED])
def test_pcd_fields_as_cloudcompare_names_them(tmp_path, encoding):
    table = np.tile(np.column_stack([INTENSITY, INTENSITY, XYZ]), (4, 1))
    PointCloud.from_points(table, ("aa", "bb", *"xyz"), [np.float32] * 5).save(tmp_path / "a.pcd", encoding)
    content = (tmp_path / "a.pcd").read_bytes().replace(b"aa bb", b"Roughness_(0.5) Roughness_(0.5)", 1)
    np.testing.assert_array_equal(read_cloud(written(tmp_path, "a.pcd", content)).points, table[:, 2:])


@pytest.mark.parametrize("name, point_format", [("a.las", 1), ("a.laz", 6)])
def test_withheld_las_points_are_left_out(tmp_path, name, point_format):
    scan = laspy.create(point_format=point_format)
    scan.header.scales = [0.125] * 3
    scan.x, scan.y, scan.z = XYZ.T
    scan.intensity = INTENSITY.astype(np.uint16)
    scan.withheld, scan.key_point = np.arange(50) == 7, np.arange(50) == 8
    scan.write(tmp_path / name)
    cloud = read_cloud(tmp_path / name)
    np.testing.assert_array_equal(cloud.points, np.delete(XYZ, 7, 0))
    np.testing.assert_array_equal(cloud.per_row(cloud.intensity, 0), INTENSITY * (np.arange(50) != 7))
    assert (cloud.withheld, cloud.non_finite, cloud.up) == (1, 0, "z")


def test_off_polygons_of_mixed_size_with_colours(tmp_path):
    text = "OFF\n5 2 0\n" + "".join(f"{x} {y} {z}\n" for x, y, z in SQUARE) + "5 0 1 2 3 4 255 0 0\n3 0 1 4\n"
    assert read_cloud(written(tmp_path, "a.off", text)).faces.tolist() == [[0, 1, 2], [0, 2, 3], [0, 3, 4], [0, 1, 4]]


def test_stl_whose_size_and_count_differ(tmp_path):
    whole = trimesh.Trimesh(SQUARE, SQUARE_FACES).export(file_type="stl")
    for content in (whole + b"\r\n", whole + bytes(100), whole + b"a note" * 20, whole[:80] + bytes(4) + whole[84:]):
        cloud = read_cloud(written(tmp_path, "a.stl", content))
        np.testing.assert_array_equal(cloud.points[cloud.faces], SQUARE[SQUARE_FACES])
    with pytest.raises(PoemError, match="claims 2 triangles but the file holds 3"):
        read_cloud(written(tmp_path, "a.stl", whole[:80] + struct.pack("<I", 2) + whole[84:]))


def test_ptx_scans_are_registered_without_their_gaps(tmp_path):
    moved = "2\n1\n9 9 9\n0 1 0\n-1 0 0\n0 0 1\n0 1 0 0\n-1 0 0 0\n0 0 1 0\n9 9 9 1\n0 0 0 .5\n1 2 3 .2 4 5 6\n"
    text = PTX_HEADER + "1 2 3 .1 1 2 3\n" * 3 + moved
    cloud = read_cloud(written(tmp_path, "a.ptx", text))
    assert (cloud.points[2:].tolist(), cloud.colors[2:].tolist()) == ([[1, 2, 3], [7, 10, 12]], [[1, 2, 3], [4, 5, 6]])
    assert cloud.kept.tolist() == [True, True, True, False, True]
    with pytest.raises(PoemError, match="claims 2 points but the file holds 1"):
        read_cloud(written(tmp_path, "a.ptx", text.rpartition("1 2 3 .2")[0]))


def test_e57_scans_are_registered_without_their_invalid_points(tmp_path):
    fields = dict(zip(("cartesianX", "cartesianY", "cartesianZ"), XYZ.T.astype(float), strict=True))
    fields |= dict(zip(("colorRed", "colorGreen", "colorBlue"), RGB.T, strict=True)) | {"intensity": INTENSITY}
    with pye57.E57(str(tmp_path / "a.e57"), "w") as file:
        file.write_scan_raw(fields | {"cartesianInvalidState": 2 * np.int8(np.arange(50) == 0)})
        file.write_scan_raw(fields, rotation=np.array([0.5**0.5, 0, 0, 0.5**0.5]), translation=FAR)
    cloud = read_cloud(tmp_path / "a.e57")
    np.testing.assert_allclose(cloud.points, np.vstack([XYZ[1:], XYZ @ QUARTER_TURN.T + FAR]), rtol=0, atol=1e-6)
    np.testing.assert_array_equal(cloud.colors, np.vstack([RGB[1:], RGB]))
    assert (cloud.withheld, cloud.intensity[49:].tolist()) == (1, INTENSITY.tolist())
    with pytest.raises(PoemError, match="damaged"):
        read_cloud(written(tmp_path, "cut.e57", (tmp_path / "a.e57").read_bytes()[:2048]))


def test_e57_with_spherical_coordinates_and_16_bit_colours(tmp_path):
    values = {"sphericalRange": 2, "sphericalAzimuth": np.pi / 2, "sphericalElevation": np.pi / 6}
    values |= {"colorRed": 65535, "colorGreen": 257, "colorBlue": 0}
    with pye57.E57(str(tmp_path / "a.e57"), "w") as file:
        image, buffers = file.image_file, libe57.VectorSourceDestBuffer()
        prototype, scan = libe57.StructureNode(image), libe57.StructureNode(image)
        arrays = {name: np.array([value], float) for name, value in values.items()}
        for name, array in arrays.items():
            prototype.set(name, libe57.IntegerNode(image, 0, 0, 65535) if "color" in name else libe57.FloatNode(image))
            buffers.append(libe57.SourceDestBuffer(image, name, array, 1, True, True))
        scan.set("points", points := libe57.CompressedVectorNode(image, prototype, libe57.VectorNode(image, True)))
        file.data3d.append(scan)
        writer = points.writer(buffers)
        writer.write(1)
        writer.close()
    cloud = read_cloud(tmp_path / "a.e57")
    np.testing.assert_allclose(cloud.points, [[0, 3**0.5, 1]], atol=1e-12)
    assert cloud.colors.tolist() == [[255, 1, 0]]


def test_gltf_nodes_place_their_meshes(tmp_path):
    turned, lifted = np.eye(4), trimesh.transformations.translation_matrix([0, 7, 0])
    turned[:3, :3] = QUARTER_TURN
    scene = trimesh.Scene()
    mesh = trimesh.Trimesh(SQUARE, SQUARE_FACES, vertex_normals=NORMALS[:5], process=False)
    scene.add_geometry(mesh, "parent", transform=lifted)
    scene.add_geometry(mesh.copy(include_cache=True), "child", parent_node_name="parent", transform=turned)
    for name, content in trimesh.exchange.gltf.export_gltf(scene, include_normals=True).items():
        written(tmp_path, name, content)
    written(tmp_path, "a.glb", scene.export(file_type="glb", include_normals=True))
    expected = np.vstack([SQUARE[SQUARE_FACES], (SQUARE @ QUARTER_TURN.T)[SQUARE_FACES]]) + np.array([0, 7, 0])
    for name in ("model.gltf", "a.glb"):
        cloud = read_cloud(tmp_path / name)
        np.testing.assert_allclose(cloud.points[cloud.faces], expected, atol=1e-6)
        np.testing.assert_allclose(cloud.normals, np.vstack([NORMALS[:5], NORMALS[:5] @ QUARTER_TURN.T]), atol=1e-6)
        assert cloud.up == "y"
    next(tmp_path.glob("*.bin")).unlink()
    with pytest.raises(PoemError, match=r"buffer .* is missing"):
        read_cloud(tmp_path / "model.gltf")


def test_glb_of_coloured_points(tmp_path):
    cloud = read_cloud(written(tmp_path, "a.glb", trimesh.PointCloud(XYZ, RGB).export(file_type="glb")))
    np.testing.assert_array_equal(np.hstack([cloud.points, cloud.colors]), np.hstack([XYZ, RGB]))


@pytest.mark.parametrize(
    "name, content, cause",
    [
        ("a.gltf", json.dumps({"asset": {}, "extensionsRequired": ["KHR_draco_mesh_compression"]}), "needs.*draco"),
        ("a.asc", "ncols 4\nnrows 1\n1 2 3 4\n", "gdal_translate"),
        ("a.ply", ply_header("ascii", 1, "property float x") + b"1 2 3 4\n", "more than one property x"),
        ("a.rcp", "?", "export it as E57"),
        ("a.pcap", "?", "record a ROS bag"),
        ("a.bpf", "?", "pdal translate"),
    ],
)
def test_refusals_say_what_to_do(tmp_path, name, content, cause):
    with pytest.raises(PoemError, match=cause):
        read_cloud(written(tmp_path, name, content))
