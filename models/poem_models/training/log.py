"""A run's metrics, one row for each epoch, as CHECKPOINT.csv and for TensorBoard when that is installed."""

import csv
import io
from importlib.util import find_spec
from pathlib import Path

from poem_runtime import kinds
from poem_runtime.files import write_atomically


def record(checkpoint: Path, history: list[dict[str, float]]) -> None:
    """The table is written whole, so a resumed run neither repeats nor loses a row."""
    text = io.StringIO()
    table = csv.DictWriter(text, list(history[-1]))
    table.writeheader()
    table.writerows(history)
    write_atomically(f"{checkpoint}.csv", text.getvalue().encode(), kinds.TRAINING_LOG)
    if find_spec("tensorboard"):
        from torch.utils.tensorboard import SummaryWriter

        epoch = int(history[-1]["epoch"])
        with SummaryWriter(f"{checkpoint}.tensorboard", purge_step=epoch) as board:
            for name, value in history[-1].items():
                board.add_scalar(name, value, epoch)
