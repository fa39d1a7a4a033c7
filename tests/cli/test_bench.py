import getpass
import json
import os
import shlex
import socket
import subprocess
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from poem_cli.main import main
from poem_runtime import PoemError
from poem_runtime.devices import runner, ssh
from poem_runtime.devices.bench import benchmark
from tiny_models import CLASSIFIER, clouds, compiled, miscompiled, require


def saved(folder, target="host"):
    compiled(CLASSIFIER, target).save(folder / f"{target}.poem")
    return str(folder / f"{target}.poem")


def test_bench_prints_one_document(tmp_path, capsys):
    assert (
        main(["bench", saved(tmp_path), "--json", "--threads", "2", "--points", "300", "--runs", "50", "--profile"])
        == 0
    )
    result, manifest = json.loads(capsys.readouterr().out), compiled().manifest
    assert [result[key] for key in ("artifact", "threads", "points", "runs", "emulated")] == [
        manifest.id,
        2,
        300,
        50,
        False,
    ]
    assert 0 < result["latency_ms"]["min"] <= result["latency_ms"]["median"] <= result["latency_ms"]["p99"]
    assert 0 < result["peak_memory_bytes"] < 8e6
    assert result["workspace_bytes"] > manifest.arena.size(300, 2)
    assert [(row["kernel"], row["layer"]) for row in result["profile"]] == [(k.name, k.layer) for k in manifest.kernels]
    assert sum(row["ms"] for row in result["profile"]) > 0


def test_bench_takes_given_clouds_and_prints_text(tmp_path, capsys):
    np.save(tmp_path / "batch.npy", clouds(3, 70).astype(float))
    assert main(["bench", saved(tmp_path), "--data", str(tmp_path / "batch.npy"), "--runs", "4"]) == 0
    assert "4 runs on given clouds of 70 points" in capsys.readouterr().out


@pytest.mark.parametrize(("option", "value"), [("--points", "0"), ("--points", str(10**12)), ("--threads", "-1")])
def test_a_bad_count_is_one_line(tmp_path, capsys, option, value):
    assert main(["bench", saved(tmp_path), option, value]) == 1
    assert capsys.readouterr().err.startswith(f"poem: {option} must be from 1 to ")


def test_a_foreign_artifact_is_emulated_and_says_so(tmp_path, capsys, monkeypatch):
    require("qemu-aarch64")
    path = saved(tmp_path, "pi4")
    assert main(["bench", path, "--runs", "3"]) == 0
    assert capsys.readouterr().out.startswith("EMULATED")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert main(["bench", path]) == 1
    assert "install qemu-user" in capsys.readouterr().err


PI_FLAGS = "devices/platform/soc/soc:firmware/get_throttled"
PI_5_FLAGS = "devices/platform/soc@107c000000/soc@107c000000:firmware/get_throttled"
INTEL_COUNT = "devices/system/cpu/cpu0/thermal_throttle/core_throttle_count"


def zones(*readings):
    return {
        f"class/thermal/thermal_zone{number}/{name}": f"{value}\n"
        for number, reading in enumerate(readings)
        for name, value in zip(("type", "temp"), reading, strict=True)
    }


@pytest.fixture
def device_with(tmp_path, monkeypatch):
    """The facts that `bench` finds in a mock /sys. QEMU looks for absolute paths under QEMU_LD_PREFIX first."""
    require("qemu-aarch64")
    monkeypatch.setenv("QEMU_LD_PREFIX", str(tmp_path))

    def device(files):
        clock = {"devices/system/cpu/cpu0/cpufreq/scaling_cur_freq": "1500000\n"}
        for name, text in (zones(*[("unused", 0)] * 10) | clock | files).items():
            (path := tmp_path / "sys" / name).parent.mkdir(parents=True, exist_ok=True)
            if not path.is_fifo():
                path.write_text(text)
        return benchmark(compiled(CLASSIFIER, "pi4"), runs=3)["device"]

    return device


def test_a_board_s_facts_are_read_from_its_files(device_with):
    files = {
        "firmware/devicetree/base/model": 'Raspberry Pi 4 "B"\0',
        "devices/system/cpu/cpu0/cpufreq/scaling_governor": "ondemand\n",
        PI_FLAGS: "0\n",
    }
    device = device_with(files | zones(("cpu-thermal", 61322)))
    facts = [device[key] for key in ("board", "governor", "clock_mhz", "temperature_c", "throttled")]
    assert facts == ['Raspberry Pi 4 "B"', "ondemand", 1500, 61.3, False]


@pytest.mark.parametrize(
    ("readings", "temperature"),
    [
        ([("AO-therm", 50000), ("CPU-therm", 41500), ("GPU-therm", 43000), ("PMIC-Die", 100000)], 41.5),
        ([("BCPU-therm", 40000), ("MCPU-therm", 44000)], 44),
        ([("acpitz", 27800), ("iwlwifi_1", 60000), ("x86_pkg_temp", 55000)], 55),
        ([("acpitz", 27800)], None),
    ],
)
def test_the_temperature_is_the_processor_s(device_with, readings, temperature):
    assert device_with(zones(*readings))["temperature_c"] == temperature


def test_a_pi_s_late_and_passing_flags_count_and_void_the_clock(device_with, tmp_path):
    """The flags appear when the timed calls are over, and are cleared before the program ends."""
    flags = tmp_path / "sys" / PI_5_FLAGS

    def kernel():
        temperature.write_text("80000\n")  # a FIFO, so this returns when the timed calls have ended
        for text in ("e0008\n", "0\n"):
            flags.with_suffix(".new").write_text(text)
            flags.with_suffix(".new").replace(flags)
            time.sleep(1.2)

    temperature = tmp_path / "sys/class/thermal/thermal_zone0/temp"
    temperature.parent.mkdir(parents=True)
    os.mkfifo(temperature)
    threading.Thread(target=kernel, daemon=True).start()
    device = device_with(zones(("cpu-thermal", 0)) | {PI_5_FLAGS: "0\n"})
    assert [device[key] for key in ("temperature_c", "throttled", "clock_mhz")] == [80, True, None]


def test_throttling_before_the_benchmark_does_not_count(device_with):
    assert device_with({INTEL_COUNT: "17\n"})["throttled"] is False


@pytest.fixture
def board(tmp_path, monkeypatch):
    """A real sshd on loopback under the alias "board", and a closed port under "absent". Gives the board's TMPDIR.

    The `ssh` on the path is the system's, told to read this test's configuration and no one's own.
    """
    client, server = require("ssh"), require("sshd")
    for key in ("host", "user"):
        subprocess.run([require("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / key], check=True)
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)
    scratch = tmp_path / "board tmp"
    scratch.mkdir()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    closed = socket.socket()
    closed.bind(("127.0.0.1", 0))
    (tmp_path / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {tmp_path}/host\nAuthorizedKeysFile {tmp_path}/user.pub\n"
        f'StrictModes no\nUsePAM no\nPasswordAuthentication no\nPidFile none\nSetEnv "TMPDIR={scratch}"\n'
        "ForceCommand printf 'Welcome {'; eval \"$SSH_ORIGINAL_COMMAND\"\n"
    )
    (tmp_path / "known").write_text(f"[127.0.0.1]:{port} {(tmp_path / 'host.pub').read_text()}")
    (tmp_path / "ssh_config").write_text(
        f"Host absent\nPort {closed.getsockname()[1]}\n"
        f"Host *\nHostName 127.0.0.1\nPort {port}\nUser {getpass.getuser()}\n"
        f"IdentityFile {tmp_path}/user\nIdentitiesOnly yes\nIdentityAgent none\nUserKnownHostsFile {tmp_path}/known\n"
        "BatchMode yes\nRemoteCommand echo login\nRequestTTY force\nPermitLocalCommand yes\nLocalCommand false\n"
    )
    (tmp_path / "ssh").write_text(f'#!/bin/sh\nexec {shlex.join([client, "-F", f"{tmp_path}/ssh_config"])} "$@"\n')
    (tmp_path / "ssh").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    log = tmp_path / "sshd.log"
    with closed, subprocess.Popen([server, "-D", "-f", tmp_path / "sshd_config", "-E", log]) as daemon:
        try:
            wait_until(lambda: log.exists() and "listening" in log.read_text())
            yield scratch
        finally:
            daemon.terminate()


def wait_until(condition):
    assert any(condition() or time.sleep(0.02) for _ in range(1500))


def test_ssh_benchmarks_on_the_board_and_cleans_up(board, tmp_path, capsys):
    assert main(["bench", saved(tmp_path), "--ssh", "board", "--data", "shapes", "--runs", "5", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["artifact"], result["runs"], result["clouds"]) == (compiled().manifest.id, 5, "given")
    assert not list(board.iterdir())


def test_ssh_names_the_target_for_the_board(board):
    with pytest.raises(PoemError, match=r"for pi4 \(aarch64\) but board is x86_64; compile with --target x86-64"):
        benchmark(compiled(CLASSIFIER, "pi4"), ssh="board")


def test_ssh_stops_at_a_failed_self_test(board):
    made = miscompiled()
    files = runner.files_for(made, None)
    with pytest.raises(PoemError, match="on board: self-test FAILED"):
        ssh.execute_on("board", made.manifest, files, ["bench"])
    assert not list(board.iterdir())


def test_ssh_passes_arguments_as_text(board):
    with pytest.raises(PoemError) as error:
        ssh.execute_on("board", compiled().manifest, runner.files_for(compiled(), None), ["bench", "a b'; $(echo c)"])
    assert str(error.value) == "on board: a b'; $(echo c): no such file"


def test_an_unreachable_host_is_a_clear_error(board):
    with pytest.raises(PoemError, match=r"cannot connect to absent: .*refused"):
        benchmark(compiled(), ssh="absent")


def test_a_dropped_connection_is_a_clear_error_and_still_cleans_up(board):
    """The board's program ends the sshd process that serves it, as a pulled cable would, and then tries to print."""
    program = b"""#!/bin/sh
        [ "$1" = verify ] && exit 0
        session=$PPID
        until grep -q ^sshd /proc/$session/comm; do session=$(awk '/^PPid/ {print $2}' /proc/$session/status); done
        sleep 0.3; kill -KILL $session; sleep 0.1; echo results
    """
    with pytest.raises(PoemError, match="connection to board was lost"):
        ssh.execute_on("board", compiled().manifest, {runner.PROGRAM: program}, ["bench"])
    wait_until(lambda: not list(board.iterdir()))


@pytest.mark.parametrize("host", ["", "-oProxyCommand=true", "pi; true", "$(true)", "pi\n", "a b"])
def test_a_host_that_is_not_a_name_never_reaches_ssh(monkeypatch, host):
    artifact = compiled()
    monkeypatch.setattr(subprocess, "run", lambda *args, **options: pytest.fail("ssh was started"))
    with pytest.raises(PoemError, match="is not a host"):
        benchmark(artifact, ssh=host)
