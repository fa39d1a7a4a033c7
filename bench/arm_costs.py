"""Count the instructions that a 64-bit ARM artifact executes under QEMU, and estimate its cycles with llvm-mca.

    python bench/arm_costs.py pointnet.poem --data modelnet40_test.npz

The counts are exact, and include the few thousand instructions that start the process. The cycles are estimates:
each block is costed as a loop in a steady state, with every load hitting L1 and every branch predicted.
"""

import argparse
import re
import shutil
import statistics
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np

from poem_cli.samples import sample_clouds
from poem_runtime.artifact import Artifact, read
from poem_runtime.devices import runner

# The LLVM scheduling model for each core. LLVM costs the A72 as an A57. It would do so for the A76 too, so that one
# takes the model of its server twin, which LLVM has had since version 17.
CORES = {"cortex-a53": "cortex-a53", "cortex-a72": "cortex-a72", "cortex-a76": "neoverse-n1"}
ITERATIONS = 20
COSTED_SHARE = 0.99

Block = tuple[str, ...]

TRANSLATED = re.compile(r"0x([0-9a-f]+):\s+[0-9a-f]{8}\s+(.*)")
EXECUTED = re.compile(r"Trace \d+: \S+ \[[0-9a-f]+/([0-9a-f]+)/")
ADDRESS = re.compile(r"^((?:b|bl|b\.\w+|cbn?z|tbn?z|adrp?)\s.*?)#0x[0-9a-f]+$")


def executed_blocks(
    artifact: Artifact, cloud: np.ndarray, category: int | None, command: str = "network"
) -> Counter[Block]:
    """How often each straight run of instructions was executed, from QEMU's log of what it translated and ran."""
    blocks: dict[int, list[str]] = {}
    runs: Counter[int] = Counter()
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "qemu.log")
        launcher = [*runner.emulator(artifact.manifest, "cortex-a53"), "-d", "in_asm,exec,nochain", "-D", str(log)]
        chosen = [] if category is None else ["--category", str(category)]
        runner.execute(artifact, [command, runner.CLOUDS, *chosen], cloud, launcher)
        current: list[str] = []
        with log.open() as lines:
            for line in lines:
                if found := EXECUTED.match(line):
                    runs[int(found[1], 16)] += 1
                elif line.startswith("IN:"):
                    current = []
                elif found := TRANSLATED.match(line):
                    if not current:
                        blocks[int(found[1], 16)] = current
                    current.append(ADDRESS.sub(r"\1.", " ".join(found[2].split())))
    if not blocks:
        raise SystemExit("this QEMU was built without a disassembler")
    executed: Counter[Block] = Counter()
    for address, count in runs.items():
        executed[tuple(blocks[address])] += count
    return executed


def instructions(executed: Counter[Block]) -> int:
    return sum(len(block) * count for block, count in executed.items())


def hottest(executed: Counter[Block]) -> list[Block]:
    """The blocks that hold COSTED_SHARE of the executed instructions, the heaviest first."""
    ranked = sorted(executed, key=lambda block: -len(block) * executed[block])
    running = np.cumsum([len(block) * executed[block] for block in ranked])
    return ranked[: np.searchsorted(running, COSTED_SHARE * running[-1]) + 1]


def cycles(blocks: list[Block], core: str, llvm_mca: str) -> list[float]:
    """Cycles for one pass of each block. llvm-mca would charge a flat 100 for a call, so calls become branches."""
    source = "".join("# LLVM-MCA-BEGIN\n" + "\n".join(block) + "\n# LLVM-MCA-END\n" for block in blocks)
    command = [
        llvm_mca,
        "-mtriple=aarch64",
        f"-mcpu={core}",
        f"-iterations={ITERATIONS}",
        "-all-views=0",
        "-summary-view",
    ]
    source = re.sub(r"^bl(r?) ", r"b\1 ", source, flags=re.MULTILINE)
    printed = subprocess.run(command, input=source, capture_output=True, text=True, check=True).stdout
    return [int(total) / ITERATIONS for total in re.findall(r"Total Cycles:\s+(\d+)", printed)]


def describe(block: Block) -> str:
    """For a 1-bit loop, where each `cnt` of 16 bytes is 128 multiply-adds, the vector arithmetic for each of them."""
    vector = [line for line in block if re.search(r"\b[vq]\d", line)]
    arithmetic = Counter(line.split()[0] for line in vector if not line.startswith(("ld", "st")))
    on_stack = sum("[sp" in line or "[x29" in line for line in vector)
    commonest = " ".join(f"{count} {name}" for name, count in arithmetic.most_common(4)) or "scalar"
    ratio = f"; {arithmetic.total() / arithmetic['cnt']:.2f} per 128 multiply-adds" if arithmetic["cnt"] else ""
    return f"{commonest}{ratio}; {on_stack} vector stack accesses"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("artifact")
    parser.add_argument("--data", help="a data set or a .npy batch (default: generated shapes)")
    parser.add_argument("--clouds", type=int, default=9)
    parser.add_argument("--points", type=int)
    parser.add_argument("--loops", type=int, default=12, help="how many of the hottest blocks to list")
    parser.add_argument("--listing", action="store_true", help="print their instructions too")
    parser.add_argument("--llvm-mca", default="llvm-mca", help="the program; use version 17 or later")
    args = parser.parse_args()
    artifact = read(args.artifact)
    if artifact.manifest.architecture != "aarch64":
        raise SystemExit(f"{args.artifact} is for {artifact.manifest.target}; compile for a 64-bit ARM target")

    clouds, categories = sample_clouds(artifact.manifest, args.data, args.clouds, args.points)
    each = [
        executed_blocks(artifact, cloud, None if categories is None else categories[index])
        for index, cloud in enumerate(clouds)
    ]
    counts = [instructions(executed) for executed in each]
    print(f"{artifact.manifest.target}, {len(clouds)} clouds of {clouds.shape[1]} points, counted under QEMU")
    print(f"instructions: median {statistics.median_low(counts):,}, min {min(counts):,}, max {max(counts):,}")
    if not shutil.which(args.llvm_mca):
        raise SystemExit(f"{args.llvm_mca} is not installed, so there are no cycle estimates")

    executed = sum(each, Counter())
    blocks = hottest(executed)
    costs = {core: cycles(blocks, model, args.llvm_mca) for core, model in CORES.items()}
    for core, cost in costs.items():
        total = sum(executed[block] * one for block, one in zip(blocks, cost, strict=True)) / COSTED_SHARE
        print(f"estimated cycles on {core}: {total / len(clouds) / 1e6:.2f} million")
    print("\nshare  length  estimated cycles a pass on A53, A72, A76")
    for index, block in enumerate(blocks[: args.loops]):
        estimates = "".join(f"{cost[index]:7.1f}" for cost in costs.values())
        print(f"{len(block) * executed[block] / sum(counts):5.1%}  {len(block):6}{estimates}  {describe(block)}")
        if args.listing:
            print("".join(f"        {line}\n" for line in block))


if __name__ == "__main__":
    main()
