import json
import struct
from dataclasses import replace

import pytest

import poem_runtime
import tiny_models
from poem_runtime import PoemError, artifact
from poem_runtime.execution import cpu, engine
from poem_runtime.format.manifest import Manifest, Variant


@pytest.fixture
def no_loading(monkeypatch):
    tiny_models.compiled()
    monkeypatch.setattr(engine, "open_library", lambda image: pytest.fail("code was loaded"))


def flipped(data, at):
    changed = bytearray(data)
    changed[at] ^= 1
    return bytes(changed)


def test_a_saved_artifact_reads_back_unchanged(tmp_path):
    made = tiny_models.compiled()
    made.save(tmp_path / "new folder" / "model.poem")
    found = artifact.read(tmp_path / "new folder" / "model.poem")
    assert (found.manifest, found.image) == (made.manifest, made.image)
    assert found.manifest.description == tiny_models.CLASSIFIER
    assert [layer.packed for layer in found.manifest.layers] == [False, True, True, False]


def test_keys_from_a_later_release_are_skipped():
    manifest = tiny_models.compiled().manifest
    stored = json.loads(json.dumps(manifest.to_json()))
    stored["later"] = stored["arena"]["later"] = stored["layers"][0]["later"] = 1
    assert Manifest.from_json(stored) == manifest


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda data: b"", "empty"),
        (lambda data: b"PK\x03\x04" + data, "not a .poem artifact"),
        (lambda data: data[:5], "truncated"),
        (lambda data: data[:-1], r"truncated: expected \d+ bytes, found \d+"),
        (lambda data: data + b"\0", "altered"),
        (lambda data: flipped(data, 200), "checksum of its manifest"),
        (lambda data: flipped(data, -200), "checksum of its code"),
        (lambda data: data[:8] + struct.pack("<I", 3) + data[12:], "version 3 is newer than this release's 2"),
    ],
)
def test_a_damaged_file_is_refused_before_its_code_is_loaded(tmp_path, no_loading, damage, reason):
    (tmp_path / "bad.poem").write_bytes(damage(tiny_models.compiled().to_bytes()))
    with pytest.raises(PoemError, match=f"bad.poem: .*{reason}"):
        poem_runtime.load(tmp_path / "bad.poem")


def test_every_byte_of_the_header_is_checked(tmp_path):
    data = tiny_models.compiled().to_bytes()
    for at in range(artifact.HEADER.size):
        (tmp_path / "bad.poem").write_bytes(flipped(data, at))
        with pytest.raises(PoemError):
            artifact.read(tmp_path / "bad.poem")


@pytest.mark.parametrize("name", ["missing.poem", "."])
def test_an_unreadable_path_is_named(tmp_path, name):
    with pytest.raises(PoemError, match="cannot read"):
        poem_runtime.load(tmp_path / name)


def relabelled(**changes):
    made = tiny_models.compiled()
    return artifact.Artifact(replace(made.manifest, **changes), made.image)


@pytest.mark.parametrize(
    ("machine", "is_64_bit", "advice"),
    [("x86_64", True, "x86-64"), ("aarch64", False, "armv7"), ("armv7l", False, "armv7")],
)
def test_the_wrong_machine_is_told_its_target(monkeypatch, no_loading, machine, is_64_bit, advice):
    monkeypatch.setattr(cpu, "architecture", lambda: cpu.architecture_of(machine, is_64_bit))
    with pytest.raises(PoemError, match=f"is for pi4 .* compile with --target {advice}$"):
        poem_runtime.load(relabelled(target="pi4", architecture="aarch64"))


def test_a_missing_cpu_feature_is_named(monkeypatch, no_loading):
    monkeypatch.setattr(cpu, "architecture", lambda: "x86_64")
    monkeypatch.setattr(cpu, "features", lambda: frozenset({"avx"}))
    variants = (Variant("avx2", ("avx", "avx2")),)
    with pytest.raises(PoemError, match=r"lacks avx2; compile with --target x86-64$"):
        poem_runtime.load(relabelled(target="x86-64-avx2", architecture="x86_64", variants=variants))
