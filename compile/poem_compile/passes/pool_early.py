"""Move a max-pool ahead of the elementwise steps before it, and onto integers where its source is a count.

max h(x) = h(max x) where h never falls, and h(min x) where it never rises. Negating a channel's weights turns one case
into the other, exactly. Where h falls and then rises (a PReLU with a negative slope), it is the larger of the two.
"""

import numpy as np
import onnx_ir as ir

from poem_compile.ir.graph import (
    inputs_of,
)
from poem_compile.ir.operators import (
    BitProduct,
    Dense,
    Pool,
    Real,
)
from poem_compile.ir.operators.reals import Reduction
from poem_compile.ir.rewriting import Tape, made_by, rewrite, used_once
from poem_compile.ir.types import REAL
from poem_compile.passes.chains import Chain, directions


def pool_early(graph: ir.Graph) -> None:
    rewrite(graph, _pool_counts, _pool_reals)


def is_real_max_pool(node: ir.Node) -> bool:
    return node.op_type == "Pool" and Pool.of(node).how == "max" and node.outputs[0].dtype == REAL


def _pool_counts(node: ir.Node, tape: Tape) -> ir.Value | None:
    if not is_real_max_pool(node):
        return None
    chain = Chain.ending_at(inputs_of(node)[0])
    table, real = chain.tabulate(), chain.source.producer()
    if table is None or real is None or not np.isfinite(table).all():
        return None
    (counts,), most = inputs_of(real), Real.of(real).most
    changes = np.diff(table, axis=0)
    rises, falls = (changes > 0).any(axis=0), (changes < 0).any(axis=0)

    def pooled(source: ir.Value, how: Reduction) -> ir.Value:
        return tape.add(Real(most), tape.pool(source, how))

    if not rises.any():
        return chain.replay(tape, pooled(counts, "min"))
    product = made_by(counts, "BitProduct")
    if product and not (rises & falls).any() and chain.is_private and used_once(counts):
        # With its weights negated, a channel counts most - d.
        negated = tape.like(
            product, inputs_of(product), positive=BitProduct.of(product).positive ^ np.reshape(rises, (-1, 1))
        )
        least = tape.apply("Mul", pooled(negated, "min"), np.where(rises, -1, 1))
        return chain.replay(tape, tape.apply("Add", least, np.where(rises, most, 0)))
    falls_after_rising = np.logical_or.accumulate(changes > 0) & (changes < 0)
    if falls_after_rising.any():
        return None
    return tape.apply("Max", chain.replay(tape, pooled(counts, "min")), chain.replay(tape, pooled(counts, "max")))


def _pool_reals(node: ir.Node, tape: Tape) -> ir.Value | None:
    if not is_real_max_pool(node):
        return None
    chain = Chain.ending_at(inputs_of(node)[0], turns=0)
    if not chain.steps or not used_once(chain.steps[-1].outputs[0]):
        return None
    slopes = np.prod([np.asarray(directions(step)) for step in chain.steps], axis=0)
    if (slopes > 0).all():
        return chain.replay(tape, tape.pool(chain.source, "max"))
    product = made_by(chain.source, "Dense")
    if product is None or not chain.is_private:
        return None
    negated = tape.like(product, inputs_of(product), weights=Dense.of(product).weights * slopes)
    return chain.replay(tape, tape.apply("Mul", tape.pool(negated, "max"), slopes))
