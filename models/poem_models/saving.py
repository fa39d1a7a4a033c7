"""`poem export` as a function."""

from poem_models import checkpoint, pretrained
from poem_runtime import kinds
from poem_runtime.errors import PoemError
from poem_runtime.files import FileName, check_output, write_atomically


def export_file(model: FileName, out: FileName, *, packed: bool = False) -> None:
    """Write a checkpoint or a pretrained model as ONNX or, if `packed`, with one bit for each 1-bit weight."""
    source = pretrained.locate(model)
    if source.suffix.lower() == ".onnx":
        raise PoemError(f"{source} is ONNX already; export takes a checkpoint or a pretrained name")
    check_output(out, None if packed else kinds.ONNX_MODEL, [source])
    stored = checkpoint.read(source)
    if packed:
        # A packed file may be the only copy of its model, so only the same bytes may take its place.
        training = None if stored.optimizer else stored.training
        checkpoint.save(stored.network, out, packed=True, training=training, replaces=kinds.NOTHING)
    else:
        from poem_models.export import to_onnx

        write_atomically(out, to_onnx(stored.network).SerializeToString(), kinds.ONNX_MODEL)
