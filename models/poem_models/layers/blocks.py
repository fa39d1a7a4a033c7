"""A unit with a real shortcut around it, which may look at a point's neighbours."""

from torch import Tensor, nn

from poem_models.geometry import check_index, group, neighbour_max
from poem_models.layers import packed
from poem_models.layers.units import BatchNorm, BinaryLinear, Linear, PReLU
from poem_runtime.errors import PoemError


class Block(nn.Module):
    """shortcut + prelu(norm(y)), where y is the product h of each row or, given an index, max_j h_j - h_i.

    The product comes before the maximum, so it is taken once for each point and not for each edge (DeLA; Chen et al.,
    2023). The shortcut carries past the sign what a sign would lose (Bi-Real Net; Liu et al., ECCV 2018).
    """

    def __init__(self, inputs: int, outputs: int, *, binary: bool) -> None:
        super().__init__()
        self.linear = (BinaryLinear if binary else Linear)(inputs, outputs)
        self.norm = BatchNorm(outputs)
        self.activation = PReLU(outputs)

    def forward(
        self, x: Tensor, index: Tensor | None = None, own: Tensor | None = None, shortcut: Tensor | None = None
    ) -> Tensor:
        """`index` (batch, S, k) lists each centre's neighbours j among the rows of x, and `own` (batch, S) its row i.

        By default the centres are the rows themselves, and the shortcut is x.
        """
        linear, shortcut = self.linear, x if shortcut is None else shortcut
        if index is not None:
            check_index("a block", x, index, (3,))
            if own is not None:
                check_index("a block", x, own, (2,))
            if index.shape[1] != (x if own is None else own).shape[1]:
                raise PoemError(f"a block needs the own row of each of its {index.shape[1]} centres")
        if self.training and isinstance(linear, BinaryLinear):
            parameters = linear.weight, linear.scale, self.activation.slope
            result = packed.residual_block(x, shortcut, parameters, linear.norm.terms(), self.norm.terms(), index, own)
            if result is not None:
                return result
        if index is None:
            return shortcut + self.activation.after(self.norm, linear(x))
        # The maximum is taken before the scale, and so on whole numbers.
        products = linear.unscaled(x)
        rises = neighbour_max(products, index) - (products if own is None else group(products, own))
        return shortcut + self.activation.after(self.norm, linear.scaled(rises))
