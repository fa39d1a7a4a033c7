"""Classify or segment cloud files with an artifact."""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from poem_runtime.errors import PoemError
from poem_runtime.files import replacing, write_atomically
from poem_runtime.format.description import UP_AXES

if TYPE_CHECKING:
    from poem_runtime.clouds import Cloud
    from poem_runtime.execution.predict import Prediction

FOR_ALL_CLOUDS = (".json", ".csv")
FOR_ONE_CLOUD = (".ply", ".npy")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("artifact", metavar="ARTIFACT")
    parser.add_argument("clouds", metavar="CLOUD", nargs="+", help="a cloud or mesh file, or a folder of them")
    parser.add_argument("--json", action="store_true", help="print a list with one object for each file")
    parser.add_argument(
        "-o",
        "--out",
        metavar="FILE",
        type=Path,
        help=".json or .csv; for one cloud, .ply coloured by label or .npy; with no suffix, a folder of .ply files",
    )
    parser.add_argument("--category", help="the object's category, for part segmentation")
    parser.add_argument("--up", choices=UP_AXES, help="the scans' upright axis, if not the model's (write --up=-z)")
    parser.add_argument("--columns", type=int, metavar="N", help="floats for each point of a raw .bin file")
    parser.add_argument("--threads", type=int, default=1, metavar="N")


def run(args: argparse.Namespace) -> int:
    from poem_runtime import load, read_cloud, results

    model = load(args.artifact, threads=args.threads)
    names = model.description.labels if model.description else ()
    files, problems = _expand(args.clouds)
    suffix = args.out.suffix.lower() if args.out and not args.out.is_dir() else ""
    outputs = _cloud_outputs(args.out, suffix, files) if args.out else {}
    records: list[dict[str, Any]] = []
    rows: list[dict[str, Any]] = []

    def fail(file: str, message: str) -> None:
        print(f"poem: {message}", file=sys.stderr)
        records.append({"file": file, "error": message})

    for folder in problems:
        fail(folder, f"{folder}: the folder holds no cloud files")
    for file in files:
        try:
            cloud = read_cloud(file, args.columns)
            try:
                prediction = model.predict(cloud, args.category, up=args.up)
            except (PoemError, MemoryError) as error:
                raise PoemError(f"{file}: {error}") from error
            if file in outputs:
                _write_cloud(outputs[file], cloud, prediction)
        except PoemError as error:
            fail(file, str(error))
            continue
        records.append(results.to_record(file, prediction) if args.json or suffix == ".json" else {})
        if suffix == ".csv":
            rows += results.to_rows(file, prediction, names)
        if not args.json:
            print(results.to_line(file, prediction, names), flush=True)

    failed = sum("error" in record for record in records)
    if args.json:
        print(json.dumps(records))
    if suffix in FOR_ALL_CLOUDS and failed < len(records):
        text = json.dumps(records) if suffix == ".json" else results.to_csv(rows)
        write_atomically(args.out, text.encode(errors="backslashreplace"))
    return 1 if failed else 0


def _expand(arguments: list[str]) -> tuple[list[str], list[str]]:
    """The files to read, and the folders that hold none."""
    from poem_runtime.clouds import cloud_files

    found = [(name, list(map(str, cloud_files(Path(name)))) if Path(name).is_dir() else [name]) for name in arguments]
    return [file for _, files in found for file in files], [name for name, files in found if not files]


def _cloud_outputs(out: Path, suffix: str, files: list[str]) -> dict[str, Path]:
    """Where each labelled cloud goes. Checked before anything runs, so that no scan is overwritten."""
    if suffix not in ("", *FOR_ALL_CLOUDS, *FOR_ONE_CLOUD):
        raise PoemError(f"cannot write {out}: use {', '.join(FOR_ALL_CLOUDS + FOR_ONE_CLOUD)} or a folder")
    if suffix in FOR_ONE_CLOUD and len(files) > 1:
        raise PoemError(f"{out} can hold one cloud, not {len(files)}; give -o a folder")
    outputs = {file: out if suffix else out / f"{Path(file).stem}.ply" for file in files}
    inputs = {Path(file).resolve() for file in files}
    taken: set[Path] = set()
    for output in outputs.values():
        if output.resolve() in inputs:
            raise PoemError(f"{output} is one of the inputs; give -o another name")
        if not suffix and output in taken:
            raise PoemError(f"two of the clouds would both be written to {output}; run them separately")
        taken.add(output)
    return {} if suffix in FOR_ALL_CLOUDS else outputs


def _write_cloud(path: Path, cloud: Cloud, prediction: Prediction) -> None:
    import numpy as np

    from poem_runtime.clouds.ply import write_ply
    from poem_runtime.results import label_colors

    if path.suffix.lower() == ".npy":
        with replacing(path) as temporary, temporary.open("wb") as file:
            np.save(file, prediction.logits if prediction.labels is None else prediction.labels)
        return
    labels = np.full(len(cloud), prediction.index) if prediction.labels is None else prediction.labels
    write_ply(path, cloud.points, label_colors(labels), labels)
