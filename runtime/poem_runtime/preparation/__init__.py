"""From a scan to a network's input."""
