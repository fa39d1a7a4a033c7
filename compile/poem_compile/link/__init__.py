"""From object files and the C shim to an artifact, or to the files of `--standalone`."""
