"""Cutting the graph into stages.

A stage streams tiles of one kind of row (the points, a set of centres, or the cloud's single row) through its kernels.
It ends where a kernel needs every row of something: a pool over the rows, a search, or a grouping. Edges never outlive
their tile: each loop over them recomputes what its pools need.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import onnx_ir as ir

from poem_compile.ir.graph import (
    inputs_of,
    operand_types,
    operator_of,
    rows_of,
    type_of,
)
from poem_compile.ir.operators import (
    Pool,
)
from poem_compile.ir.rewriting import made_by
from poem_compile.ir.types import CLOUD, INDEX, POINTS, Rows
from poem_kernels.builder import CACHE_LINE
from poem_kernels.schedules.tiling import ROW_GRANULE, Tiling
from poem_kernels.vectors import round_up


@dataclass(eq=False)
class EdgeLoop:
    """Pools over one set of edges, after the nodes that they need."""

    nodes: list[ir.Node]
    indices: list[ir.Value]
    tiling: Tiling

    @property
    def neighbours(self) -> int:
        return int(rows_of(self.indices[0])[1])

    @property
    def centres_per_trip(self) -> int:
        return min(max(self.tiling.edges // self.neighbours, 1), self.tiling.rows)

    @property
    def edges_per_trip(self) -> int:
        return round_up(self.centres_per_trip * self.neighbours, ROW_GRANULE)

    @property
    def list_bytes(self) -> int:
        """The size of a list with an int32 for each edge of a trip."""
        return round_up(4 * self.edges_per_trip, CACHE_LINE) + CACHE_LINE

    @property
    def skips_padding(self) -> bool:
        """A ball's padding repeats an edge, which changes neither a maximum nor a minimum."""
        extremes = all(Pool.of(node).how in ("max", "min") for node in self.nodes if node.op_type == "Pool")
        return extremes and len(self.indices) == 1 and made_by(self.indices[0], "BallQuery") is not None


@dataclass(eq=False)
class Stage:
    rows: Rows
    tiling: Tiling
    steps: list[ir.Node | EdgeLoop] = field(default_factory=list)

    @property
    def nodes(self) -> list[ir.Node]:
        return [node for step in self.steps for node in (step.nodes if isinstance(step, EdgeLoop) else [step])]

    @property
    def sums(self) -> bool:
        return any(node.op_type == "Partial" and Pool.of(node).how in ("sum", "mean") for node in self.nodes)

    @property
    def tile_rows(self) -> int:
        """A stage that sums is sliced in whole tiles, so smaller ones share out better among threads."""
        most = self.tiling.rows // 2 if self.sums else self.tiling.rows
        return min(most, round_up(self.rows[0], ROW_GRANULE)) if isinstance(self.rows[0], int) else most


def is_edges(value: ir.Value) -> bool:
    return len(rows_of(value)) == 2 and value.dtype != INDEX


def reads(node: ir.Node) -> Iterator[tuple[ir.Value, bool]]:
    """The computed values that a kernel reads, and whether it needs all the rows of each."""
    for position, value in enumerate(inputs_of(node)):
        if group := made_by(value, "Group"):
            source, index = inputs_of(group)
            if source.producer():
                yield source, True
            yield index, False
        elif value.producer():
            yield value, position in operator_of(node).reads_whole


def cut_into_stages(
    graph: ir.Graph, tiling: Tiling, is_cheap: Callable[[ir.Node], bool]
) -> tuple[list[Stage], set[ir.Value]]:
    """The stages in order, and the values that are stored between them.

    A node that `is_cheap` runs on the points again in each stage that wants it, so that its result is never stored.
    """
    position = {node: number for number, node in enumerate(graph)}
    nodes = [node for node in graph if node.op_type != "Group" and not is_edges(node.outputs[0])]
    edge_nodes = {node: _edge_ancestors(node) for node in nodes}
    needs: dict[ir.Node, list[tuple[ir.Node, bool]]] = {}
    level: dict[ir.Node, int] = {}
    cheap: set[ir.Node] = set()
    for node in nodes:
        read = [(value.producer(), whole) for member in (*edge_nodes[node], node) for value, whole in reads(member)]
        needs[node] = [(n, whole or _domain(n) != _domain(node)) for n, whole in read if n is not None and n in level]
        level[node] = max((level[need] + barrier for need, barrier in needs[node]), default=0)
        from_cheap = all(need in cheap or _domain(need) == CLOUD for need, _ in needs[node])
        if _domain(node) == (POINTS,) and is_cheap(node) and from_cheap:
            cheap.add(node)
    if any(node.op_type == "Cells" for node in nodes):
        level = _latest(nodes, needs, level[nodes[-1]])
    depth: dict[ir.Node, int] = {}  # how many edge loops of its stage must come before a node is known
    for node in nodes:
        same_stage = [depth[need] for need, _ in needs[node] if level[need] == level[node]]
        depth[node] = max(same_stage, default=0) + (node.op_type == "Pool")

    # A node runs at its level, unless it is cheap enough to run in each stage that wants it.
    wanted: dict[ir.Node, set[int]] = {node: set() for node in nodes}
    runs_at: dict[ir.Node, set[int]] = {}
    stored: set[ir.Node] = set()
    for node in reversed(nodes):
        runs_at[node] = wanted[node] if node in cheap and node not in stored else {level[node]}
        if wanted[node] - runs_at[node]:
            stored.add(node)
        for need, barrier in needs[node]:
            if barrier:
                stored.add(need)
            else:
                wanted[need] |= runs_at[node]

    stages: dict[tuple[int, Rows], Stage] = {}
    loops: dict[tuple, EdgeLoop] = {}
    for node in sorted(nodes, key=lambda node: (depth[node], node.op_type != "Pool", position[node])):
        for at in runs_at[node]:
            stage = stages.setdefault((at, _domain(node)), Stage(_domain(node), tiling))
            if node.op_type != "Pool":
                stage.steps.append(node)
                continue
            members = {*edge_nodes[node], node}
            indices = {value for member in members for value, _ in reads(member) if len(rows_of(value)) == 2}
            indices = {value for value in indices if not is_edges(value)}
            key = (stage, depth[node], frozenset(indices))
            if key not in loops:
                loops[key] = EdgeLoop([], sorted(indices, key=lambda index: position[index.producer() or node]), tiling)
                stage.steps.append(loops[key])
            loops[key].nodes = sorted(members.union(loops[key].nodes), key=position.__getitem__)
    return [stages[key] for key in sorted(stages, key=lambda key: key[0])], {node.outputs[0] for node in stored}


def _latest(nodes: list[ir.Node], needs: dict[ir.Node, list[tuple[ir.Node, bool]]], last: int) -> dict[ir.Node, int]:
    """Each node's level if it runs as late as it can, and not as early.

    A pyramid comes back to each kind of row, and what ran on the way up would have to be stored until then.
    """
    level = dict.fromkeys(nodes, last)
    for node in reversed(nodes):
        for need, barrier in needs[node]:
            level[need] = min(level[need], level[node] - barrier)
    # What is stored in any case goes back to the stage that makes its operands, so that those need not be.
    stored = {need for node in nodes for need, barrier in needs[node] if barrier}
    for node in (node for node in nodes if node in stored):
        if any(not barrier for _, barrier in needs[node]):
            level[node] = max(level[need] + barrier for need, barrier in needs[node])
    return level


def _domain(node: ir.Node) -> Rows:
    return operator_of(node).domain(type_of(node.outputs[0]), operand_types(node))


def _edge_ancestors(node: ir.Node) -> set[ir.Node]:
    found: set[ir.Node] = set()
    pending = [node]
    while pending:
        producers = {value.producer() for value, _ in reads(pending.pop()) if is_edges(value)}
        fresh = {producer for producer in producers if producer is not None} - found
        found |= fresh
        pending += fresh
    return found
