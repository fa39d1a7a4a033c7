"""The `.poem` file: a header, a JSON manifest and one ELF image. Reading one runs none of its code."""

import hashlib
import json
import os
import struct
from dataclasses import dataclass, field

from poem_runtime.errors import PoemError
from poem_runtime.format.manifest import Manifest

MAGIC = b"\x89POEM\r\n\x1a"
FORMAT_VERSION = 2
# Magic, format version, manifest size, image size, and the SHA-256 digests of the manifest and of the image.
HEADER = struct.Struct("<8sIIQ32s32s")


@dataclass(frozen=True)
class Artifact:
    """A compiled network. The image is both a shared library and the static program `poem-run`."""

    manifest: Manifest
    image: bytes = field(repr=False)

    def to_bytes(self) -> bytes:
        manifest = json.dumps(self.manifest.to_json(), separators=(",", ":")).encode()
        sizes = len(manifest), len(self.image)
        return (
            HEADER.pack(MAGIC, FORMAT_VERSION, *sizes, _digest(manifest), _digest(self.image)) + manifest + self.image
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        from poem_runtime import files, kinds  # they bring pathlib, which would slow every load

        files.write_atomically(path, self.to_bytes(), kinds.ARTIFACT)


def is_artifact(path: str | os.PathLike[str]) -> bool:
    """Whether `path` is a file that begins as artifacts do."""
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def read(path: str | os.PathLike[str]) -> Artifact:
    """Check and parse an artifact for any target."""
    try:
        with open(os.fspath(path), "rb") as file:
            manifest_size, manifest_digest, image_digest = _check_header(
                file.read(HEADER.size), os.fstat(file.fileno()).st_size
            )
            manifest, image = file.read(manifest_size), file.read()
        for part, content, digest in (("manifest", manifest, manifest_digest), ("code", image, image_digest)):
            if _digest(content) != digest:
                raise PoemError(f"damaged or altered: the checksum of its {part} does not match")
        return Artifact(Manifest.from_json(json.loads(manifest)), image)
    except OSError as error:
        raise PoemError(f"cannot read {path}: {error.strerror}") from error
    except PoemError as error:
        raise PoemError(f"{path}: {error}") from None
    except (KeyError, TypeError, ValueError) as error:
        raise PoemError(f"{path}: its manifest is malformed ({error!r})") from error


def _check_header(header: bytes, file_size: int) -> tuple[int, bytes, bytes]:
    if not header:
        raise PoemError("the file is empty")
    if not MAGIC.startswith(header[: len(MAGIC)]):
        raise PoemError("not a .poem artifact; `poem compile` makes one")
    if len(header) < HEADER.size:
        raise PoemError(f"truncated: {file_size} bytes, and the header alone has {HEADER.size}")
    _, version, manifest_size, image_size, manifest_digest, image_digest = HEADER.unpack(header)
    if version > FORMAT_VERSION:
        raise PoemError(f"format version {version} is newer than this release's {FORMAT_VERSION}; upgrade poem-edge")
    if version < 1:
        raise PoemError("damaged or altered: its format version is 0")
    expected = HEADER.size + manifest_size + image_size
    if file_size != expected:
        problem = "truncated" if file_size < expected else "damaged or altered"
        raise PoemError(f"{problem}: expected {expected} bytes, found {file_size}")
    return manifest_size, manifest_digest, image_digest


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()
