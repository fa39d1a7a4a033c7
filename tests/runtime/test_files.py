import io
import json
import os
import stat
import struct
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

from poem_runtime import PoemError, kinds
from poem_runtime.files import check_output, check_outputs, replacing, write_atomically

FORMATS = Path(__file__).parents[1] / "formats"
ARTIFACT = (FORMATS / "version-1.poem").read_bytes()


def npy(array):
    np.save(saved := io.BytesIO(), array)
    return saved.getvalue()


def checkpoint(training, *tensors):
    header = json.dumps(
        {"__metadata__": {"poem": json.dumps({"training": training})}} | dict.fromkeys(tensors)
    ).encode()
    return struct.pack("<Q", len(header)) + header


SAMPLES = {
    "ARTIFACT": ARTIFACT,
    "ONNX_MODEL": (FORMATS.parent / "compile/samples/brevitas.onnx").read_bytes(),
    "UNFINISHED_RUN": checkpoint({"history": [1]}, "optimizer/a/step"),
    "FINISHED_CHECKPOINT": checkpoint({"history": [1]}, "a"),
    "SAVED_NETWORK": checkpoint({}, "a"),
    "PROGRAM": Path(sys.executable).read_bytes()[:64],
    "PREDICTIONS_JSON": b'[{"file": "a.ply"}]',
    "PREDICTIONS_CSV": b"file,label,confidence\r\n",
    "PREDICTIONS_NPY": npy(np.arange(9)),
    "LABELLED_PLY": b"ply\nformat binary_little_endian 1.0\ncomment poem-edge\nelement vertex 0\n",
    "LABELLED_LAS": b"LASF" + bytes(54) + b"poem-edge",
    "a PLY scan": b"ply\nformat binary_little_endian 1.0\nelement vertex 0\nproperty int label\n",
    "a LAS scan": b"LASF" + bytes(54) + b"laspy",
    "an array of points": npy(np.zeros((9, 3))),
    "an array of records": npy(np.zeros(9, [(axis, "f4") for axis in "xyz"])),
    "a table of points": b"x,y,z\n1,2,3\n",
    "a table of true labels": b"file,label\na.ply,chair\n",
}


@pytest.mark.parametrize("name", [name for name, kind in vars(kinds).items() if isinstance(kind, kinds.Kind)])
def test_a_result_replaces_its_own_kind_and_no_other(name, tmp_path):
    path, kind = tmp_path / "out", getattr(kinds, name)
    for found, content in SAMPLES.items():
        path.write_bytes(content)
        if found == name:
            check_output(path, kind)
            write_atomically(path, b"new", kind)
        else:
            with pytest.raises(PoemError, match="will not be replaced"):
                check_output(path, kind)
            with pytest.raises(PoemError, match="will not be replaced"):
                write_atomically(path, b"new", kind)
        assert path.read_bytes() == (b"new" if found == name else content)
    assert list(tmp_path.iterdir()) == [path]


def test_an_empty_file_and_the_same_bytes_are_no_loss(tmp_path):
    path = tmp_path / "out"
    path.touch()
    write_atomically(path, b"same", kinds.NOTHING)
    write_atomically(path, b"same", kinds.NOTHING)
    with pytest.raises(PoemError, match="exists"):
        write_atomically(path, b"else", kinds.NOTHING)
    assert path.read_bytes() == b"same"


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_an_input_is_known_under_another_name(link, tmp_path):
    (tmp_path / "in").write_bytes(ARTIFACT)
    link(tmp_path / "in", tmp_path / "out")
    with pytest.raises(PoemError, match="one of the inputs"):
        check_output(tmp_path / "out", kinds.ARTIFACT, [None, "a-pretrained-name", object(), tmp_path / "in"])


def test_what_cannot_be_written_is_refused_beforehand(tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "loop").symlink_to("loop")
    for name, cause in {".": "a folder", "file/out": "not a writable folder", "loop": "symbolic links"}.items():
        with pytest.raises(PoemError, match=cause):
            check_output(tmp_path / name, kinds.ARTIFACT)
    with pytest.raises(PoemError, match="two results"):
        check_outputs([(tmp_path / "a", kinds.ARTIFACT), (tmp_path / "b/../a", kinds.PROGRAM)])


def test_links_and_permissions_survive(tmp_path):
    link, real = tmp_path / "latest", tmp_path / "models/first"
    link.symlink_to("models/first")
    write_atomically(link, ARTIFACT, kinds.ARTIFACT)
    real.chmod(0o640)
    os.utime(real, (0, 0))
    with replacing(link, kinds.ARTIFACT) as temporary:
        assert stat.S_IMODE(temporary.stat().st_mode) == 0o640
        temporary.write_bytes(b"new")
    assert link.is_symlink() and real.read_bytes() == b"new"
    assert stat.S_IMODE(real.stat().st_mode) == 0o640 and real.stat().st_mtime > 0


def test_a_failure_keeps_the_old_file(tmp_path):
    (path := tmp_path / "out").write_bytes(ARTIFACT)
    with pytest.raises(KeyboardInterrupt), replacing(path, kinds.ARTIFACT) as temporary:
        temporary.write_bytes(b"half")
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == ARTIFACT


def test_a_fifo_and_a_device_are_written_through(tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    check_output(fifo, kinds.ARTIFACT)
    received = []
    reader = threading.Thread(target=lambda: received.append(fifo.read_bytes()), daemon=True)
    reader.start()
    write_atomically(fifo, ARTIFACT, kinds.ARTIFACT)
    reader.join(10)
    assert received == [ARTIFACT] and fifo.is_fifo()

    master, terminal = os.openpty()
    write_atomically(os.ttyname(terminal), b"hello", kinds.ARTIFACT)
    assert os.read(master, 5) == b"hello"
    os.close(master), os.close(terminal)


def test_redirected_standard_output_is_added_to(tmp_path):
    (log := tmp_path / "log").write_text("before ")
    (tmp_path / "stdout").symlink_to("/proc/self/fd/1")
    program = "from poem_runtime import files, kinds; files.write_atomically('stdout', b'result', kinds.ARTIFACT)"
    with log.open("a") as file:
        subprocess.run([sys.executable, "-c", program], stdout=file, cwd=tmp_path, check=True)
    assert log.read_text() == "before result"


def test_writing_needs_no_owners(tmp_path, monkeypatch):
    """Windows has no chown."""
    monkeypatch.delattr(os, "chown")
    (path := tmp_path / "out").write_bytes(ARTIFACT)
    write_atomically(path, b"new", kinds.ARTIFACT)
    assert path.read_bytes() == b"new"
