"""`poem compile`, `verify` and `targets`, and how the command reports trouble."""

import json
import sys

import onnx
import pytest
from onnx import numpy_helper

import poem_compile
from poem_cli.main import main
from poem_compile.cpu.targets import TARGETS
from poem_runtime import PoemError, artifact
from tiny_models import CLASSIFIER, SEGMENTER, compiled, miscompiled, onnx_model, require


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(onnx_model(CLASSIFIER), "tiny.onnx")
    return tmp_path


def test_compile_needs_no_system_tools_and_writes_every_file(folder, capsys, monkeypatch):
    monkeypatch.setenv("PATH", str(folder))
    assert (
        main(["compile", "tiny.onnx", "--target", "PI4", "-o", "My net.poem", "--standalone", "out", "--strict"]) == 0
    )
    printed = capsys.readouterr().out
    assert all(layer.name in printed for layer in artifact.read("My net.poem").manifest.layers)
    names = {
        "poem-run",
        "libpoem_my_net.so",
        "libpoem_my_net.a",
        *(f"poem_my_net{end}" for end in (".h", ".pc", "-config.cmake")),
    }
    assert {file.name for file in (folder / "out").iterdir()} == names


def test_compiling_twice_gives_the_same_file():
    assert poem_compile.compile(onnx_model(CLASSIFIER)).to_bytes() == compiled().to_bytes()


def test_strict_names_a_layer_that_looks_binary():
    model = onnx_model(CLASSIFIER)
    (third,) = (tensor for tensor in model.graph.initializer if tensor.name == "third")
    weights = numpy_helper.to_array(third).copy()
    weights[5, 7] = 0.9
    third.CopyFrom(numpy_helper.from_array(weights, "third"))
    with pytest.raises(PoemError, match=r"strict mode: .*MatMul8 \(.+\)"):
        poem_compile.compile(model, strict=True)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ("compile missing.onnx -o old.poem", "missing.onnx"),
        ("compile tiny.onnx -o old.poem --target pi6", "unknown target"),
        ("compile old.poem -o new.poem", "already compiled"),
        ("compile tiny.onnx -o ./tiny.onnx", "one of the inputs"),
        ("verify tiny.onnx", "not a .poem artifact"),
        ("verify old.poem --data missing.npy", "missing.npy"),
        ("verify old.poem --data shapes --clouds 0", "at least 1"),
    ],
)
def test_bad_input_is_one_line_and_loses_nothing(folder, capsys, arguments, reason):
    compiled().save("old.poem")
    before = {file: file.read_bytes() for file in folder.iterdir()}
    assert main(arguments.split()) == 1
    printed = capsys.readouterr()
    assert (printed.out, printed.err.count("\n")) == ("", 1)
    assert reason in printed.err
    assert {file: file.read_bytes() for file in folder.iterdir()} == before


def test_a_missing_extra_is_named(folder, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert main(["compile", "tiny.onnx", "-o", "tiny.poem"]) == 1
    assert "pip install '.[compile]'" in capsys.readouterr().err


@pytest.mark.parametrize(("description", "target"), [(CLASSIFIER, "host"), (SEGMENTER, "host"), (CLASSIFIER, "pi4")])
def test_verify_passes_a_sound_artifact(folder, capsys, description, target):
    if target != "host":
        require("qemu-aarch64")
    compiled(description, target).save("tiny.poem")
    onnx.save(onnx_model(description), "tiny.onnx")
    assert main(["verify", "tiny.poem", "--against", "tiny.onnx", "--clouds", "2", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["ok"], result["repeatable"], result["emulated"]) == (True, True, target != "host")


def test_verify_fails_miscompiled_code(folder, capsys):
    miscompiled().save("bad.poem")
    assert main(["verify", "bad.poem"]) == 1
    assert "self-test FAILED" in capsys.readouterr().out


def test_targets_lists_the_table(capsys):
    assert main(["targets"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()[1:]] == ["host", *TARGETS]
