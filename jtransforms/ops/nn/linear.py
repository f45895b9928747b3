"""Linear and bilinear layers."""

from __future__ import annotations

from jtransforms.dispatch.apply import apply
from jtransforms.dispatch.layers import functional
from jtransforms.ops.products.contraction import contract_p
from jtransforms.ops.products.labelled import contract
from jtransforms.ops.products.matrices import add_to_product, check_dtypes
from jtransforms.tensors.tensor import Tensor


@functional
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `input @ weight.T + bias`."""
    given, wanted = input._layout.shape, weight._layout.shape
    if not given or len(wanted) not in (1, 2) or given[-1] != wanted[-1]:
        raise RuntimeError(
            f"linear: an input of shape {given} and a weight of shape {wanted} cannot be "
            "multiplied: expected (*, in_features) and (out_features, in_features)"
        )
    check_dtypes("linear", input, weight, bias)
    summed = ((len(given) - 1,), (len(wanted) - 1,))
    product = apply(contract_p, input, weight, summed=summed, batch=((), ()))
    return product if bias is None else add_to_product("linear", product, bias)


@functional
def bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `input1 @ weight[k] @ input2 + bias[k]` for each output feature `k`."""
    first, second, wanted = input1._layout.shape, input2._layout.shape, weight._layout.shape
    if not (first and second) or first[:-1] != second[:-1] or wanted[1:] != (first[-1], second[-1]):
        raise RuntimeError(
            "bilinear: expected inputs of shapes (*, in1) and (*, in2) and a weight of shape "
            f"(out, in1, in2), got {first}, {second} and {wanted}"
        )
    if bias is not None and bias.shape != wanted[:1]:
        raise RuntimeError(f"bilinear: the bias must have shape {wanted[:1]}, got {bias.shape}")
    check_dtypes("bilinear", input1, input2, weight, bias)
    lead = range(len(first) - 1)
    labels = (*lead, "i"), ("k", "i", "j"), (*lead, "j")
    product = contract((input1, weight, input2), labels, (*lead, "k"))
    return product if bias is None else product + bias
