"""Running `poem-run` on a board through the system's `ssh`, in one connection so that a password is asked once."""

import io
import re
import shlex
import subprocess
import tarfile
from collections.abc import Mapping, Sequence

from poem_runtime.devices.runner import PROGRAM, last_message
from poem_runtime.errors import PoemError
from poem_runtime.execution import cpu
from poem_runtime.format.manifest import Manifest

# ssh may itself put the name into a ProxyCommand, so quoting it here would not be enough.
HOST = re.compile(r"[\w\[:][\w.@:%+/\[\]-]*")
OPTIONS = (
    *("-oConnectTimeout=10", "-oServerAliveInterval=5", "-oServerAliveCountMax=3"),
    # What a user's configuration sets up for logging in would replace our command, garble its output or fail it.
    *("-T", "-x", "-oRemoteCommand=none", "-oPermitLocalCommand=no", "-oClearAllForwardings=yes"),
)
# The kernels that can start each architecture's static program, as `uname -m` names them.
KERNELS = {"x86_64": "x86_64", "aarch64": "aarch64", "armv7": "armv7l|armv8l|aarch64"}
SSH_FAILED, WRONG_MACHINE = 255, 97

# The first line marks where our output begins, after whatever the login scripts print.
SCRIPT = (
    'echo; echo "poem-board $(uname -m) $(getconf LONG_BIT 2>/dev/null)"',
    "case $(uname -m) in {kernels}) ;; *) exit {wrong_machine} ;; esac",
    "folder=$(mktemp -d) || exit 1",
    'clean() {{ cd /; rm -rf "$folder"; }}',
    "trap clean EXIT",
    'trap "exit 1" HUP INT PIPE TERM',
    'cd "$folder" && tar -xmf - && ./{program} verify >&2 && ./{program} "$@"',
)
GREETING = re.compile(rb"^poem-board (\S*) (\d*)\n", re.MULTILINE)


def execute_on(host: str, manifest: Manifest, files: Mapping[str, bytes], arguments: Sequence[str]) -> bytes:
    """Copy `files` to a temporary folder, run the self-test and then `poem-run ARGUMENTS`, and remove the folder."""
    if not HOST.fullmatch(host):
        raise PoemError(f"{host!r} is not a host; give [user@]name, an alias, or ssh://[user@]name:port")
    script = "; ".join(SCRIPT).format(
        kernels=KERNELS[manifest.architecture], wrong_machine=WRONG_MACHINE, program=PROGRAM
    )
    command = ["ssh", *OPTIONS, "--", host, shlex.join(["sh", "-c", script, "poem", *arguments])]
    try:
        done = subprocess.run(command, input=_tar(files), capture_output=True)
    except FileNotFoundError as error:
        raise PoemError("--ssh needs the ssh program; install an OpenSSH client") from error

    greeting = GREETING.search(done.stdout)
    cause = last_message(done.stderr) or f"exit status {done.returncode}"
    if greeting is None:
        raise PoemError(
            f"cannot {'connect to' if done.returncode == SSH_FAILED else 'start a shell on'} {host}: {cause}"
        )
    if done.returncode == WRONG_MACHINE:
        found = cpu.architecture_of(greeting[1].decode(errors="replace"), is_64_bit=greeting[2] != b"32")
        raise PoemError(cpu.mismatch(manifest, found, host))
    if done.returncode == SSH_FAILED:
        raise PoemError(f"the connection to {host} was lost before the benchmark finished")
    if done.returncode:
        raise PoemError(f"on {host}: {cause}")
    return done.stdout[greeting.end() :]


def _tar(files: Mapping[str, bytes]) -> bytes:
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w", format=tarfile.USTAR_FORMAT) as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(content), 0o700
            archive.addfile(entry, io.BytesIO(content))
    return packed.getvalue()
