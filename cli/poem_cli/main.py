"""The `poem` command."""

import argparse
import importlib
import os
import pkgutil
import sys
from collections.abc import Sequence

from poem_cli import commands
from poem_runtime.errors import PoemError, install_advice

# The extra that installs each third-party module.
EXTRAS = {
    "compile": ("tvm", "tvm_ffi", "onnx", "onnx_ir", "ziglang", "elftools"),
    "verify": ("onnxruntime",),
    "train": ("torch", "onnxscript", "safetensors", "h5py"),
    "clouds": ("trimesh", "pypcd4", "laspy", "lazrs", "scipy", "tqdm", "PIL"),
    "survey": ("dask", "distributed"),
    "e57": ("pye57", "pyquaternion"),
    "recordings": ("rosbags", "mcap", "apsw", "lz4", "zstandard", "ruamel"),
    "report": ("jinja2", "markupsafe"),
}


def build_parser(chosen: str | None) -> argparse.ArgumentParser:
    """A parser for the chosen subcommand alone, or for all of them when it is not one."""
    parser = argparse.ArgumentParser(prog="poem", description="Train, compile and run 1-bit point-cloud networks.")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    names = [module.name for module in pkgutil.iter_modules(commands.__path__)]
    for name in [chosen] if chosen in names else names:
        command = importlib.import_module(f"{commands.__name__}.{name}")
        summary = (command.__doc__ or "").strip()
        subparser = subparsers.add_parser(str(name), help=summary.split("\n")[0], description=summary)
        command.add_arguments(subparser)
        subparser.set_defaults(command=command.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    args = build_parser(arguments[0] if arguments else None).parse_args(arguments)
    try:
        status = args.command(args) or 0
        sys.stdout.flush()
        return status
    except PoemError as error:
        message = str(error)
    except ModuleNotFoundError as error:
        module = (error.name or "").partition(".")[0]
        extra = next((extra for extra, modules in EXTRAS.items() if module in modules), None)
        if extra is None:
            raise
        message = f"{module} is missing; {install_advice(extra)}"
    except BrokenPipeError:
        # The reader has gone, as `head` does. Python would complain again when it flushes on the way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    except MemoryError:
        message = "out of memory"
    except KeyboardInterrupt:
        print("poem: interrupted", file=sys.stderr)
        return 130
    print(f"poem: {message}", file=sys.stderr)
    return 1
