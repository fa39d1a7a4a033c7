import os
from pathlib import Path

import pytest

# Some builds of ONNX Runtime send usage data unless this is set before they are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


@pytest.fixture(scope="session")
def shared():
    """The folder of real data sets and scans, which is not part of the repository."""
    folder = os.environ.get("POEM_DATA")
    if not folder:
        pytest.skip("set POEM_DATA to the folder that holds data/ and clouds/")
    return Path(folder)
