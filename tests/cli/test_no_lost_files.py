"""Every command that writes, aimed by mistake at a file that matters."""

import os
import shutil
import stat
import threading
from pathlib import Path

import numpy as np
import onnx
import pytest

import poem_compile
import poem_models
from poem_cli.main import main
from poem_runtime import PoemError
from poem_runtime.artifact import is_artifact
from tiny_models import CLASSIFIER, clouds, compiled, onnx_model

TRAIN = "train pointnet-lite --data shapes --epochs 1 --points 32 --epoch-clouds 8 --calibration 8 --batch 4 --quiet"


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("work")
    compiled().save(folder / "m.poem")
    onnx.save(onnx_model(CLASSIFIER), folder / "m.onnx")
    assert main([*TRAIN.split(), "-o", str(folder / "finished.safetensors")]) == 0
    shutil.copy(folder / "finished.safetensors", folder / "other.safetensors")
    (folder / "scans").mkdir()
    for name, cloud in zip("abc", clouds(3, 200), strict=True):
        rows = [" ".join(map(str, point)) + "\n" for point in cloud]
        header = "ply\nformat ascii 1.0\nelement vertex 200\n" + "".join(f"property float {axis}\n" for axis in "xyz")
        (folder / f"scans/{name}.ply").write_text(header + "end_header\n" + "".join(rows))
    (folder / "scans/a.xyz").write_text("".join(rows))
    (folder / "scans/d.csv").write_text("x,y,z\n" + "".join(rows).replace(" ", ","))
    np.save(folder / "scans/e.npy", cloud)
    for name in ("notes.md", "notes.txt", "paper.tex", "index.html", "settings.json", "poem_m.h", "memory.svg"):
        (folder / name).write_text("my own work\n")
    return folder


@pytest.fixture(autouse=True)
def folder(prepared, tmp_path, monkeypatch):
    shutil.copytree(prepared, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "command",
    [
        f"{TRAIN} -o finished.safetensors",
        f"{TRAIN} --from finished.safetensors -o finished.safetensors",
        f"{TRAIN} -o m.poem",
        f"{TRAIN} -o scans/d",  # its log would be scans/d.csv
        "compile m.onnx -o finished.safetensors",
        "compile m.onnx -o m.onnx",
        "compile m.onnx -o scans/a.ply",
        "compile m.onnx -o m.poem --standalone .",
        "export finished.safetensors -o other.safetensors",
        "export finished.safetensors -o other.safetensors --packed",
        "export finished.safetensors -o finished.safetensors --packed",
        "export finished.safetensors -o m.poem",
        "run m.poem -o scans/a.ply scans/b.ply",
        "run m.poem -o scans/a.ply scans/b.ply scans/c.ply",
        "run m.poem scans/a.xyz -o scans",
        "run m.poem scans/a.ply -o scans/a.ply",
        "run m.poem scans/a.ply -o scans/d.csv",
        "run m.poem scans/a.ply -o scans/e.npy",
        "run m.poem scans/a.ply -o settings.json",
        *(f"report m.onnx -o new.md -o {name}" for name in ("notes.md", "notes.txt", "paper.tex", "index.html")),
        "report m.onnx -o scans/d.csv",
        "report m.onnx -o settings.json",
        "report m.onnx --figures .",
        "report --paper-table -o notes.md",
    ],
)
def test_a_slip_is_refused_before_the_work_and_loses_nothing(command, capsys, monkeypatch):
    for work in ("poem_compile.cpu.backend.build", "torch.onnx.export", "torch.Tensor.backward"):
        monkeypatch.setattr(work, lambda *args, **options: pytest.fail("the work was begun"))
    before = contents()
    assert main(command.split()) == 1
    printed = capsys.readouterr()
    assert (printed.out, printed.err.count("\n")) == ("", 1)
    assert contents() == before


def test_python_saves_refuse_too():
    before, net = contents(), poem_models.create("pointnet-lite", classes=3)
    for path in ("finished.safetensors", "scans/a.ply"):
        for save in (compiled().save, lambda path: poem_models.save(net, path)):
            with pytest.raises(PoemError, match="will not be replaced"):
                save(path)
    assert contents() == before
    for classes in (3, 4):
        poem_models.save(poem_models.create("pointnet-lite", classes=classes), "mine.safetensors")
    assert poem_models.load("mine.safetensors").spec.classes == 4


@pytest.mark.parametrize(
    ("first", "second", "out"),
    [
        *(
            ("run m.poem scans/a.ply", "run m.poem scans/b.ply", f"out.{suffix}")
            for suffix in ("ply", "npy", "csv", "json")
        ),
        *(
            ("report m.poem", "report m.poem m.poem", f"out.{suffix}")
            for suffix in ("html", "md", "txt", "tex", "csv", "json")
        ),
        *(
            ("report m.poem m.poem", "report m.poem", f"out.{suffix}")
            for suffix in ("html", "md", "txt", "csv", "json")
        ),
        ("report m.poem", "report m.poem --points 7", "out.svg"),
    ],
)
def test_a_result_replaces_an_earlier_one_through_a_link_and_keeps_its_permissions(first, second, out):
    Path(out).symlink_to(real := Path("scans", out))
    assert main([*first.split(), "-o", out]) == 0
    earlier = real.read_bytes()
    real.chmod(0o600)
    assert main([*second.split(), "-o", out]) == 0
    assert Path(out).is_symlink() and real.read_bytes() != earlier and stat.S_IMODE(real.stat().st_mode) == 0o600


def test_compiling_and_packing_again_is_easy():
    compiled(CLASSIFIER, "pi4").save("tiny.poem")
    poem_compile.compile("m.onnx", name="tiny", target="x86-64-avx2").save_standalone("c")
    earlier = contents()
    assert main(["compile", "m.onnx", "-o", "tiny.poem", "--standalone", "c"]) == 0
    assert all(Path(name).read_bytes() != earlier[Path(name)] for name in ("tiny.poem", "c/poem-run"))
    for _ in range(2):
        assert main(["export", "finished.safetensors", "--packed", "-o", "small.safetensors"]) == 0


def test_an_artifact_goes_through_a_fifo():
    os.mkfifo("pipe")
    reader = threading.Thread(target=lambda: Path("received").write_bytes(Path("pipe").read_bytes()), daemon=True)
    reader.start()
    assert main(["compile", "m.onnx", "-o", "pipe"]) == 0
    reader.join(10)
    assert Path("pipe").is_fifo() and is_artifact("received")
