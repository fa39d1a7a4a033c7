"""Seeded random ONNX graphs, grown one step at a time."""

import random
from dataclasses import dataclass, field, replace

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

SMOOTH = """Sigmoid Tanh Erf Elu Selu Celu Softplus Softsign HardSigmoid HardSwish Mish Gelu LeakyRelu Exp Log Sqrt
    Reciprocal Sin Cos Atan Asin Acos Sinh Cosh Asinh Acosh Atanh""".split()  # noqa: SIM905
STEPPED = ["Sign", "Floor", "Ceil", "Round", "ThresholdedRelu", "Shrink", "Not", "IsNaN"]
TYPES = [TensorProto.FLOAT, TensorProto.INT64, TensorProto.INT32, TensorProto.UINT8, TensorProto.INT8, TensorProto.BOOL]
REDUCTIONS = ["Max", "Min", "Sum", "Mean", "L1", "L2", "SumSquare", "LogSumExp", "Prod"]


def eighths(seed, shape):
    """Sums and products of these are exact, and they often tie."""
    return (np.random.default_rng(seed).integers(-20, 21, shape) / 8).astype(np.float32)


@dataclass
class Chain:
    """A graph whose last tensor is `name`. `value` is that tensor on the example. If `exact`, no step rounds."""

    opset: int
    declared: list
    name: str
    value: np.ndarray
    exact: bool = True
    nodes: list = field(default_factory=list)
    constants: list = field(default_factory=list)

    def copy(self):
        return replace(self, nodes=list(self.nodes), constants=list(self.constants))

    def constant(self, values, dtype=None):
        self.constants.append(numpy_helper.from_array(np.asarray(values, dtype), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def node(self, op, *inputs, outputs=1, **attributes):
        """Each keyword that this opset takes as an input becomes one."""
        schema = onnx.defs.get_schema(op, self.opset)
        inputs = list(inputs)
        for formal in schema.inputs[len(inputs) :]:
            given = attributes.pop(formal.name, None)
            inputs.append("" if given is None else self.constant(given))
        while inputs[-1] == "":
            inputs.pop()
        names = [f"t{len(self.nodes)}_{place}" for place in range(outputs)]
        self.nodes.append(helper.make_node(op, inputs, names, **attributes))
        return names[0] if outputs == 1 else names

    def model(self):
        """A chain of constants is added to a number from the input, so that there is something to compile."""
        whole = self.copy()
        result = whole.node("Cast", self.name, to=TensorProto.FLOAT)
        if len(self.declared) == 2:
            result = whole.node("Add", result, whole.node("ReduceMax", "x", keepdims=0))
        given = helper.make_tensor_value_info("x", TensorProto.FLOAT, self.declared)
        outputs = [onnx.ValueInfoProto(name=name) for name in (result, self.name)]
        graph = helper.make_graph(whole.nodes, "random", [given], outputs, whole.constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=10)


class Steps:
    """Each method appends one operator or idiom to the chain, and gives the name of its result.

    Many are not valid for the tensor at hand. ONNX Runtime is the judge of that.
    """

    def __init__(self, chain, chance: random.Random):
        self.chain, self.chance, self.pick, self.node = chain, chance, chance.choice, chain.node
        self.x, self.shape, self.dtype = chain.name, chain.value.shape, chain.value.dtype
        self.axis = chance.randrange(-len(self.shape), len(self.shape)) if self.shape else 0
        self.size = self.shape[self.axis] if self.shape else 1

    def _values(self, shape, positive=False):
        values = eighths(self.chance.getrandbits(32), shape) * (1 if self.dtype.kind == "f" else 2)
        values = np.asarray(np.abs(values) + 1 if positive else values)
        return self.chain.constant((values if self.dtype.kind == "f" else values.astype(int)).astype(self.dtype))

    def _operand(self, positive=False):
        kept = [size if self.chance.random() < 0.3 else 1 for size in self.shape]
        return self._values(self.pick([[], kept, [1, *kept], [2]]), positive)

    def _rounds(self, name):
        self.chain.exact = False
        return name

    def _needs_exact_input(self):
        if not self.chain.exact:
            raise ValueError("a step would magnify the last place")

    def smooth(self):
        return self._rounds(self.node(self.pick(SMOOTH), self.x))

    def stepped(self):
        self._needs_exact_input()
        return self.node(self.pick(STEPPED), self.x)

    def piecewise(self):
        if self.chance.random() < 0.3:
            limits = {"min": self.dtype.type(-1), "max": self.dtype.type(1)}
            return self.node("Clip", self.x, **dict(self.chance.sample(list(limits.items()), self.pick([1, 2]))))
        return self.node(self.pick(["Abs", "Neg", "Relu"]), self.x)

    def arithmetic(self):
        operands = self.chance.sample([self.x, self.pick([self._operand(), self.x])], 2)
        return self.node(self.pick(["Add", "Sub", "Mul", "Max", "Min", "Sum", "And", "Xor"]), *operands)

    def divide(self):
        self._needs_exact_input()
        divisor = self.node(self.pick(["Neg", "Identity"]), self._operand(positive=True))
        if self.chance.random() < 0.5:
            return self.node("Mod", self.x, divisor, fmod=int(self.dtype.kind == "f" or self.pick([0, 1])))
        self.chain.exact = self.dtype.kind != "f"
        return self.node("Div", self.x, divisor)

    def power(self):
        exponent = self.pick([2, 3, -1, 0, 1.3, 0.5, [2, 2], [[[[[2]]]]], np.arange(self.shape[-1])])
        return self._rounds(self.node("Pow", self.x, self.chain.constant(exponent, np.float32)))

    def compare(self):
        self._needs_exact_input()
        truth = self.node(self.pick(["Greater", "Less", "Equal", "LessOrEqual"]), self.x, self._operand())
        return self.pick([truth, self.node("Where", truth, self.pick([self.x, self._operand()]), self._operand())])

    def cast(self):
        self._needs_exact_input()
        to = self.pick(TYPES)
        narrow = self.dtype.kind == "f" and to in (TensorProto.UINT8, TensorProto.INT8)  # undefined out of range
        return self.node("Cast", self.x, to=TensorProto.INT64 if narrow else to)

    def small_whole_numbers(self):
        self._needs_exact_input()
        low, high = (self.chain.constant(limit, self.dtype) for limit in (-3, 3))
        return self.node("Cast", self.node("Min", self.node("Max", self.x, low), high), to=self.pick(TYPES[1:3]))

    def product(self):
        weights = self._values([self.shape[-1], 3])
        return self.node("MatMul", self.x, weights)

    def reduce(self):
        op = self.pick(REDUCTIONS)
        self.chain.exact &= op not in ("Mean", "L2", "LogSumExp", "Prod") or self.dtype.kind != "f"
        return self.node(f"Reduce{op}", self.x, axes=[self.axis], keepdims=self.pick([0, 1]))

    def position(self):
        self._needs_exact_input()
        if self.chance.random() < 0.3:
            return self.pick(self.node("TopK", self.x, outputs=2, axis=self.axis, K=[1], largest=self.pick([0, 1])))
        op = self.pick(["ArgMax", "ArgMin", "Hardmax"])
        return self.node(op, self.x, axis=self.axis, **{} if op == "Hardmax" else {"keepdims": self.pick([0, 1])})

    def softmax(self):
        axis = self.pick([{}, {"axis": self.axis}])
        return self._rounds(self.node(self.pick(["Softmax", "LogSoftmax"]), self.x, **axis))

    def accumulate(self):
        axis = self.chain.constant(self.axis)
        return self.node("CumSum", self.x, axis, exclusive=self.pick([0, 1]), reverse=self.pick([0, 1]))

    def normalise(self):
        self._needs_exact_input()
        op = self.pick(["Batch", "Instance", "Layer", "Group"])
        sizes = [self.shape[-1 if op == "Layer" else 1]]
        parameters = [self._values(sizes, positive=place == 3) for place in range(4 if op == "Batch" else 2)]
        groups = {"num_groups": 2} if op == "Group" else {}
        return self._rounds(self.node(f"{op}Normalization", self.x, *parameters, epsilon=0.25, **groups))

    def pool(self):
        width, op, rank = self.pick([2, 3, 4, self.shape[2]]), self.pick(["Max", "Average"]), len(self.shape) - 2
        self.chain.exact &= op == "Max"
        window = {"kernel_shape": [width] + [1] * (rank - 1), "strides": [self.pick([width, 2])] + [1] * (rank - 1)}
        pooled = self.node(
            f"{op}Pool", self.x, **window, **self.pick([{}, {}, {"ceil_mode": 1}, {"pads": [1] * 2 * rank}])
        )
        then = self.pick([op, op, "Max", "Average", None])
        self.chain.exact &= then != "Average"
        return self.node(f"Global{then}Pool", pooled) if then else pooled

    def transpose(self):
        rest = range(1, len(self.shape))
        return self.node("Transpose", self.x, perm=[0, *self.chance.sample(rest, len(rest))])

    def reshape(self):
        if self.chance.random() < 0.3:  # x.view(x.size(0), -1)
            first = self.node("Gather", self.node("Shape", self.x), self.chain.constant(0))
            sizes = self.node("Concat", self.node("Unsqueeze", first, axes=[0]), self.chain.constant([-1]), axis=0)
            return self.node("Reshape", self.x, sizes)
        shape = self.pick([[0, -1], [0, 0, 2, -1], [0, 2, -1], [-1, self.shape[-1]]])
        return self.pick([self.node("Flatten", self.x, axis=self.axis), self.node("Reshape", self.x, shape=shape)])

    def squeeze(self):
        return self.node("Squeeze" if self.size == 1 else "Unsqueeze", self.x, axes=[self.axis])

    def slice(self):
        start, end = (self.pick([-100, -2, -1, 0, 1, 2, 100, 2**63 - 1, -(2**63)]) for _ in range(2))
        steps = {"steps": [self.pick([1, 2, -1, -2])]} if self.chain.opset > 9 else {}
        return self.node("Slice", self.x, starts=[start], ends=[end], axes=[self.axis], **steps)

    def split_and_join(self):
        parts = self.node("Split", self.x, outputs=2, axis=self.axis, split=[1, self.size - 1])
        return self.node("Concat", *parts[::-1], self.x, axis=self.axis)

    def pad_or_tile(self):
        counts = [int(axis == self.axis % len(self.shape)) for axis in range(len(self.shape))]
        if self.chance.random() < 0.5:
            return self.node("Tile", self.x, repeats=[count + 1 for count in counts])
        filling = {"value": 0.5} if self.chain.opset < 11 else {"constant_value": self.dtype.type(1)}
        return self.node("Pad", self.x, pads=counts * 2, **filling)

    def gather(self):
        indices = self.pick([-1, 0, [-1, 0], [[0], [-1]]])
        return self.node("Gather", self.x, indices=indices, axis=self.axis)

    def look_up(self):
        self._needs_exact_input()
        if self.chance.random() < 0.5:
            return self.node("Gather", self.chain.constant(eighths(0, (4, 2))), self.x)
        return self.node(
            "OneHot", self.x, depth=self.pick([2, 4]), values=np.float32([0.5, 2]), axis=self.pick([-1, 1])
        )

    def use_a_size(self):
        size = self.node("Gather", self.node("Shape", self.x), self.chain.constant(self.axis))
        if op := self.pick([None, "Equal", "Greater", "Div", "Sub"]):
            size = self.node(op, size, self.chain.constant(self.pick([self.size, 4, -1, -4])))
        return self.node("Add", self.x, self.node("Cast", size, to=helper.np_dtype_to_tensor_dtype(self.dtype)))


STEPS = [name for name in vars(Steps) if not name.startswith("_")]
