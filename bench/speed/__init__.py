"""What the speed suite is made of: clouds, artifacts, the real-valued peers, and the interleaved timer."""

import os
import sys

# Neither peer may report its use over the network. OpenVINO falls back to a stub if it cannot import its reporter.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
