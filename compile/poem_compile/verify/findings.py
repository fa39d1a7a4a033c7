"""What a comparison found, as data and as text."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

# Of a layer's typical magnitude. A float32 sum of a few thousand terms is good to about 1e-6 of it, and a batch norm
# can magnify that. One count in a 1-bit layer is at least 1e-2.
ROUNDING = 1e-4
OUTPUT_ROUNDING = 1e-3
LIKELY_ROUNDING = 1e-6

Verdict = Literal["same", "rounding", "fault"]


@dataclass(frozen=True)
class Finding:
    """The differences at one tensor."""

    layer: str
    tensor: str
    unit: Literal["bits", "signs", "neighbours", "outputs"]  # "signs" are those that no kernel reports
    allowed: float | None  # the largest relative distance that rounding explains; None where nothing is rounded
    compared: int = 0
    different: int = 0
    distance: float = 0.0  # the largest, from a flipped bit's threshold or from the expected value
    relative_distance: float = 0.0

    def measured(self, compared: int, distances: NDArray[Any], scale: NDArray[Any] | float) -> "Finding":
        """This finding with more differences added, each given by its distance."""
        distances = np.nan_to_num(distances, nan=np.inf, posinf=np.inf)
        largest, relative = float(distances.max(initial=0)), float((distances / scale).max(initial=0))
        return self + replace(
            self, compared=compared, different=distances.size, distance=largest, relative_distance=relative
        )

    def __add__(self, other: "Finding") -> "Finding":
        return replace(
            self,
            compared=self.compared + other.compared,
            different=self.different + other.different,
            distance=max(self.distance, other.distance),
            relative_distance=max(self.relative_distance, other.relative_distance),
        )

    @property
    def verdict(self) -> Verdict:
        if not self.different:
            return "same"
        return "rounding" if self.allowed is not None and self.relative_distance <= self.allowed else "fault"

    def sentence(self) -> str:
        what = {
            "bits": "bits flipped, at most {} from their thresholds",
            "signs": "signs were taken from NumPy, at most {} from their thresholds",
            "neighbours": "neighbours differ, by at most {} in squared distance",
            "outputs": "outputs differ, by at most {}",
        }[self.unit].format(f"{self.distance:.2g}")
        share = f"{self.relative_distance:.1g} of the layer's scale"
        return f"{self.layer}: {self.different:,} of {self.compared:,} {what} ({share})"

    def to_json(self) -> dict[str, Any]:
        fields = {**asdict(self), "verdict": self.verdict}
        return {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in fields.items()}


@dataclass(frozen=True)
class Comparison:
    clouds: int
    points: int  # in each
    findings: tuple[Finding, ...]  # in the network's order, ending with its output
    set_aside: int = 0  # further clouds, on which a sign that no kernel reports may have flipped by rounding
    model_points: int = 0  # unless 0, the model makes use of this many points, and the artifact takes only `points`

    @property
    def fault(self) -> bool:
        return bool(self.model_points) or any(finding.verdict == "fault" for finding in self.findings)

    @property
    def first_difference(self) -> Finding | None:
        """The first layer whose signs or neighbours differ, or else a faulty output."""
        *layers, output = self.findings
        faulty_output = output if output.verdict == "fault" else None
        return next((finding for finding in layers if finding.different), faulty_output)

    @property
    def first_fault(self) -> Finding | None:
        return next((finding for finding in self.findings if finding.verdict == "fault"), None)

    def summary(self) -> str:
        *layers, output = self.findings
        bits, neighbours = (sum(one.compared for one in layers if one.unit == unit) for unit in ("bits", "neighbours"))
        counts = {"bits": bits, "neighbours": neighbours, "outputs": output.compared}
        compared = ", ".join(f"{count:,} {unit}" for unit, count in counts.items() if count)
        lines = [f"compared {compared} with ONNX Runtime on {self.clouds} clouds of {self.points:,} points"]
        lines += [f"  {finding.verdict:8}  {finding.sentence()}" for finding in layers if finding.different]
        lines += [f"  {output.verdict:8}  {output.sentence()}"] if output.different else []
        if self.set_aside:
            lines.append(f"  set aside {self.set_aside} more: a sign that no kernel reports was within rounding of 0")
        if fault := self.first_fault:
            lines.append(f"FAULT, first in {fault.layer}: rounding cannot explain the difference")
        elif self.model_points:
            lines.append(
                f"FAULT: the artifact takes only {self.points:,} points, but the model uses {self.model_points:,}"
            )
        elif first := self.first_difference:
            lines.append(
                f"no fault: {first.layer} is the first layer to differ, and rounding explains every difference"
            )
        elif bits:
            lines.append("no fault: every bit is the same")
        else:
            agreement = "agrees to rounding" if output.different else "is the same"
            lines.append(f"no fault: the output {agreement}; no kernel reports bits, so none were compared")
        return "\n".join(lines)

    def to_json(self) -> dict[str, Any]:
        first, fault = self.first_difference, self.first_fault
        return {
            "fault": self.fault,
            "clouds": self.clouds,
            "points": self.points,
            "model_points": self.model_points or None,
            "set_aside": self.set_aside,
            "first_difference": first and first.layer,
            "first_fault": fault and fault.layer,
            "layers": [finding.to_json() for finding in self.findings],
        }
