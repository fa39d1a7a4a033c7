import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def shared():
    """The folder of real data sets and scans, which is not part of the repository."""
    folder = os.environ.get("POEM_DATA")
    if not folder:
        pytest.skip("set POEM_DATA to the folder that holds data/ and clouds/")
    return Path(folder)
