"""Mixed precision: inside the block, operators cast their arguments as PyTorch's lists say."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable
from typing import Any

from jtransforms.base import dtypes
from jtransforms.base.dtypes import DType
from jtransforms.core.state import state
from jtransforms.dispatch.operator import OPERATORS, Operator
from jtransforms.tensors import trees
from jtransforms.tensors.tensor import Tensor

_PRODUCTS = """
    addbmm addmm baddbmm bmm conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d
    convolution einsum linalg.multi_dot linalg.vecdot linear lstm matmul mm prelu
    scaled_dot_product_attention"""
_LOSSES = """
    binary_cross_entropy binary_cross_entropy_with_logits cdist cosine_embedding_loss cross_entropy
    ctc_loss hinge_embedding_loss huber_loss kl_div l1_loss margin_ranking_loss mse_loss multi_margin_loss
    multilabel_margin_loss nll_loss poisson_nll_loss prod smooth_l1_loss soft_margin_loss
    triplet_margin_loss"""
#: For each type of device, the operators that run in the low precision, in float32, and in the widest
#: type among their arguments.
_LISTS = {
    "cpu": (
        _PRODUCTS + " corrcoef cov linalg.matrix_power rnn_relu rnn_tanh tensordot",
        _LOSSES
        + """ adaptive_avg_pool3d adaptive_max_pool3d avg_pool3d cholesky cholesky_inverse cholesky_solve
        fft.fft fft.fft2 fft.fftn fft.hfft fft.ifft fft.ifft2 fft.ifftn fft.ihfft fft.irfft fft.irfft2
        fft.irfftn fft.rfft fft.rfft2 fft.rfftn grid_sample inverse linalg.cholesky linalg.cholesky_ex
        linalg.cond linalg.eig linalg.eigh linalg.eigvals linalg.eigvalsh linalg.householder_product
        linalg.inv linalg.inv_ex linalg.lstsq linalg.matrix_rank linalg.qr linalg.solve linalg.svd
        linalg.svdvals linalg.tensorinv linalg.tensorsolve lu_solve max_pool3d max_unpool1d max_unpool2d
        max_unpool3d nanquantile pad pinverse polar qr quantile stft svd trace triangular_solve
        view_as_complex""",
        "gru gru_cell index_copy lstm_cell rnn_relu_cell rnn_tanh_cell",
    ),
    "cuda": (
        _PRODUCTS
        + " addmv addr gru gru_cell lstm_cell mv rnn_relu rnn_relu_cell rnn_tanh rnn_tanh_cell",
        _LOSSES
        + """ acos asin cosh cosine_similarity cumprod cumsum dist erfinv exp expm1 group_norm interpolate
        layer_norm linalg.matrix_norm linalg.vector_norm log log10 log1p log2 log_softmax logsumexp norm
        pdist pow reciprocal renorm rms_norm rsqrt sinh softmax softplus sum tan""",
        "addcdiv addcmul atan2 bilinear cross dot grid_sample index_put scatter_add tensordot vdot",
    ),
}
#: PyTorch writes these in Python, so their steps are cast one by one.
_COMPOSITE = "multi_head_attention_forward"


def _sums_products(equation: Any, *operands: Any) -> bool:
    if not isinstance(equation, str):
        return True
    inputs, _, output = re.sub(r"[\s.]", "", equation).partition("->")
    terms = inputs.split(",")
    return any(sum(x in term for term in terms) > 1 and x not in output for x in inputs)


def _is_mirrored(input: Any, pad: Any, mode: str = "constant", value: Any = None) -> bool:
    return mode == "replicate" or (mode == "reflect" and len(pad) <= 4)


#: On a CPU, only some calls of these reach an operator of PyTorch's lists.
_CONDITIONS: dict[str, Callable[..., bool]] = {"einsum": _sums_products, "pad": _is_mirrored}


def _named(name: str) -> list[Operator]:
    return [OPERATORS[x] for x in (name, f"nn.functional.{name}") if x in OPERATORS]


@functools.cache
def _policies() -> dict[tuple[str, Operator], tuple[int, Callable[..., bool] | None]]:
    """Return which list an operator is on for a type of device, and any condition."""
    return {
        (device, op): (position, _CONDITIONS.get(name) if device == "cpu" else None)
        for device, lists in _LISTS.items()
        for position, names in enumerate(lists)
        for name in names.split()
        for op in _named(name)
    }


def _is_cast(thing: Any) -> bool:
    is_float = isinstance(thing, Tensor) and thing.dtype.is_floating_point
    return is_float and thing.dtype is not dtypes.float64


class Casting(tuple[tuple[str, DType], ...]):
    """The low precision for each type of device that has one. This is what `state.autocast` holds."""

    def run(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call an operator on cast arguments. The operators that it calls in turn cast nothing."""
        if op in _named(_COMPOSITE):
            return op.dispatch(args, kwargs)
        state.autocast = None
        try:
            if "out" not in kwargs and any((device, op) in _policies() for device, _ in self):
                args, kwargs = self._cast(op, *op.signature.convert(args, kwargs))
            return op.call(*args, **kwargs)
        finally:
            state.autocast = self

    def _cast(self, op: Operator, args: Any, kwargs: Any) -> Any:
        leaves, structure = trees.flatten((args, kwargs))
        found = list(filter(_is_cast, leaves))
        device = found[0].device.type if found else ""
        position, holds = _policies().get((device, op), (None, None))
        if device not in dict(self) or position is None or (holds and not holds(*args, **kwargs)):
            return args, kwargs
        widest = found[0].dtype if len({x.dtype for x in found}) == 1 else dtypes.float32
        dtype = (dict(self)[device], dtypes.float32, widest)[position]
        return trees.unflatten(structure, [x.to(dtype) if _is_cast(x) else x for x in leaves])


def casting_with(device_type: str, dtype: DType | None) -> Casting | None:
    """Return the running casts, with those for one type of device replaced or turned off."""
    chosen = dict(state.autocast or ()) | {device_type: dtype}
    return Casting(sorted((kind, x) for kind, x in chosen.items() if x is not None)) or None


class autocast(contextlib.ContextDecorator):
    """Run products and convolutions in a low precision, and losses in float32. Also a decorator.

    Args:
        device_type: "cpu" or "cuda". Only operators on such tensors are cast, by PyTorch's lists for it.
        dtype: `bfloat16`, the default on a CPU, or `float16`, the default on a GPU.
        enabled: If false, the block turns an enclosing one off.
        cache_enabled: Has no effect: XLA merges repeated casts.
    """

    def __init__(
        self,
        device_type: str,
        dtype: Any = None,
        enabled: bool = True,
        cache_enabled: bool | None = None,
    ) -> None:
        if device_type not in _LISTS:
            raise RuntimeError(
                f"autocast: the device type must be 'cpu' or 'cuda', got {device_type!r}"
            )
        default = dtypes.bfloat16 if device_type == "cpu" else dtypes.float16
        low = default if dtype is None else dtypes.canonical(dtype)
        if enabled and low not in (dtypes.bfloat16, dtypes.float16, dtypes.float32):
            raise RuntimeError(f"autocast: the dtype must be bfloat16 or float16, got {low}")
        self._choice = device_type, low if enabled and low is not dtypes.float32 else None
        self._outer: list[Casting | None] = []

    def _recreate_cm(self) -> autocast:
        return autocast(*self._choice, enabled=self._choice[1] is not None)

    def __enter__(self) -> autocast:
        self._outer.append(state.autocast)
        state.autocast = casting_with(*self._choice)
        return self

    def __exit__(self, *exception: object) -> None:
        state.autocast = self._outer.pop()


def is_autocast_enabled(device_type: str = "cuda") -> bool:
    """Return whether `autocast` is on for a type of device."""
    return device_type in dict(state.autocast or ())
