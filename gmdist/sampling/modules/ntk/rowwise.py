"""Operations that are known never to pass a gradient from one row of the batch to another.

Say that a tensor is *in order* if its values, read flat, are equal stretches that belong to the inputs in turn. These
operations keep that. A graph made of them alone needs no second backward pass to check it.
"""

from typing import Any

from gmdist.sampling.modules.ntk.rules import shape_of


def _names(text: str) -> frozenset[str]:
    return frozenset(f"{each}Backward0" for each in text.split())


#: They keep the flat order.
_IN_PLACE = _names(
    "View UnsafeView ReshapeAlias Unsqueeze Squeeze Clone ToCopy Relu LeakyRelu Tanh Sigmoid Gelu Silu Elu Softplus "
    "Mish Hardtanh Erf Sin Cos Exp Abs Neg Pow"
)
_BROADCASTING = _names("Add Sub Mul Div")
#: They treat each entry along the first axis of their one operand alone. The rest are parameters.
_ALONG_THE_FIRST_AXIS = _names(
    "Convolution NativeGroupNorm AvgPool2D AdaptiveAvgPool2D MaxPool2DWithIndices Mm Addmm Embedding"
)


def keeps_rows_apart(node: Any, data: list[int], count: int) -> bool:
    """`data` has the places of the operands that are not made of parameters alone; `count` is the batch's size."""
    name = node.name()
    if name in _IN_PLACE:
        return True
    result = shape_of(node)
    operands = [shape_of(*node.next_functions[place]) for place in data]
    if not result or result[0] % count or any(each[:1] != result[:1] for each in operands):
        return False
    if name in _BROADCASTING:
        return all(len(each) == len(result) for each in operands)
    if data not in ([], [1 if name == "AddmmBackward0" else 0]):
        return False
    if name == "MeanBackward1":
        axes = [axis if axis < 2**63 else axis - 2**64 for axis in node._saved_dim]  # they are read back unsigned
        return bool(axes) and all(axis % len(operands[0]) for axis in axes)
    if name == "NativeLayerNormBackward0":
        return len(node._saved_normalized_shape) < len(result)
    if name == "NativeBatchNormBackward0":
        return not node._saved_training
    return name in _ALONG_THE_FIRST_AXIS
