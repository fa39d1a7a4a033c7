"""Table 1 of the POEM paper's supplement, worked out again from this package's networks."""

from typing import Any

from poem_models.layers import BinaryLinear
from poem_models.registry import create
from poem_runtime.report.counts import paper_model
from poem_runtime.report.tables import ReportTable

COLUMNS = {"float_params": "Real", "binary_params": "1-bit", "computation": "Computation", "memory_bits": "Memory"}
# In millions, as printed: the real-valued network, then POEM.
PRINTED = {
    "pointnet": ((3.47, 0, 222.08, 111.04), (0.06, 3.45, 7.29, 5.07)),
    "pointnet2-msg": ((1.75, 0, 111.84, 55.92), (0.04, 1.73, 4.29, 3.01)),
    "dgcnn": ((1.81, 0, 115.84, 57.92), (0.02, 1.80, 2.73, 2.44)),
}


def paper_rows() -> list[dict[str, Any]]:
    """For each network and form, the `printed` figures and `ours`, with 40 classes."""
    rows = []
    for network, forms in PRINTED.items():
        for binary, printed in zip((False, True), forms, strict=True):
            net = create(network, classes=40, binary=binary)
            one_bit = sum(layer.weight.numel() for layer in net.modules() if isinstance(layer, BinaryLinear))
            ours = paper_model(sum(parameter.numel() for parameter in net.parameters()) - one_bit, one_bit)
            rows.append(
                {
                    "network": network,
                    "binary": binary,
                    "printed": {key: round(1e6 * value) for key, value in zip(COLUMNS, printed, strict=True)},
                    "ours": {key: ours[key] for key in COLUMNS},
                }
            )
    return rows


def paper_table(rows: list[dict[str, Any]]) -> ReportTable:
    cells = [
        [row["network"], "1-bit" if row["binary"] else "float"]
        + [f"{row['printed'][key] / 1e6:.2f} / {row['ours'][key] / 1e6:.3f}" for key in COLUMNS]
        for row in rows
    ]
    note = "Millions, as printed / ours. The paper's FLOPs and BOPs repeat its real and 1-bit parameter counts."
    return ReportTable("The paper's Table 1", ["Network", "Form", *COLUMNS.values()], cells, note, 2)
