"""PyTorch's tensors and function transforms, on JAX."""

import sys as _sys

from jtransforms import (
    _loading, amp, autograd, cuda, extend, fft, func, linalg, nested, nn, random, return_types,
    serialization, special, testing, utils,
)  # fmt: skip
from jtransforms.constants import (
    Size, Tensor, bfloat16, bool, cdouble, cfloat, channels_last, channels_last_3d, complex128,
    complex64, contiguous_format, device, double, dtype, e, float, float16, float32, float64,
    float8_e4m3fn, float8_e4m3fnuz, float8_e5m2, float8_e5m2fnuz, get_default_dtype, half, inf, int,
    int16, int32, int64, int8, jagged, layout, long, memory_format, nan, newaxis, pi,
    preserve_format, set_default_dtype, short, strided, uint16, uint32, uint64, uint8,
)  # fmt: skip
from jtransforms.core.grad_mode import (
    enable_grad, inference_mode, is_grad_enabled, no_grad, set_grad_enabled,
)  # fmt: skip
from jtransforms.func import (
    debug_unwrap, dump_tensor, functional_call, functionalize, grad, grad_and_value, hessian,
    jacfwd, jacrev, jvp, linearize, make_fx, stack_module_state, vjp, vmap,
)  # fmt: skip
from jtransforms.interop.checkpoints import load, save
from jtransforms.interop.dlpack import from_dlpack
from jtransforms.interop.missing import explain_missing as _explain_missing
from jtransforms.interop.public_names import publish as _publish
from jtransforms.interop.pytorch import adopt, call_torch, compile, release
from jtransforms.ops.arranging.diagonals import diag, diag_embed, diagflat, trace, tril, triu
from jtransforms.ops.arranging.joining import (
    atleast_1d, atleast_2d, atleast_3d, block_diag, broadcast_shapes, broadcast_tensors,
    cartesian_prod, cat, column_stack, combinations, concat, concatenate, dstack, hstack, meshgrid,
    row_stack, stack, vstack,
)  # fmt: skip
from jtransforms.ops.arranging.rearranging import (
    flip, fliplr, flipud, repeat_interleave, roll, rot90, tile,
)  # fmt: skip
from jtransforms.ops.arranging.view_copies import (
    alias_copy, as_strided_copy, as_strided_scatter, detach_copy, diagonal_copy, diagonal_scatter,
    expand_copy, narrow_copy, permute_copy, select_copy, select_scatter, slice_copy, slice_scatter,
    split_copy, split_with_sizes_copy, squeeze_copy, t_copy, transpose_copy, unbind_copy,
    unfold_copy, unsqueeze_copy, view_as_complex_copy, view_as_real_copy, view_copy,
)  # fmt: skip
from jtransforms.ops.basics.conversion import (
    is_complex, is_floating_point, is_nonzero, is_tensor, numel,
)  # fmt: skip
from jtransforms.ops.basics.creation import (
    as_tensor, asarray, empty, empty_like, empty_permuted, empty_strided, from_numpy, full,
    full_like, ones, ones_like, scalar_tensor, tensor, zeros, zeros_like,
)  # fmt: skip
from jtransforms.ops.basics.legacy import (
    BFloat16Tensor, BoolTensor, ByteTensor, CharTensor, DoubleTensor, FloatTensor, HalfTensor,
    IntTensor, LongTensor, ShortTensor,
)  # fmt: skip
from jtransforms.ops.basics.printing import set_printoptions
from jtransforms.ops.basics.ranges import (
    arange, eye, linspace, logspace, tril_indices, triu_indices,
)  # fmt: skip
from jtransforms.ops.basics.type_info import can_cast, finfo, iinfo, promote_types, result_type
from jtransforms.ops.basics.writes import clone, fill, fill_, resize_as_, zero_
from jtransforms.ops.indexing.gathering import (
    argwhere, gather, index_select, masked_select, nonzero, nonzero_static, take, take_along_dim,
    unravel_index,
)  # fmt: skip
from jtransforms.ops.indexing.items import index_put
from jtransforms.ops.indexing.scattering import (
    index_add, index_copy, index_fill, index_reduce, masked_scatter, put, scatter, scatter_add,
    scatter_reduce,
)  # fmt: skip
from jtransforms.ops.linalg.low_rank import pca_lowrank, svd_lowrank
from jtransforms.ops.linalg.top_level import (
    cholesky, cholesky_inverse, cholesky_solve, det, inverse, logdet, lu_solve, lu_unpack,
    matrix_exp, matrix_power, pinverse, qr, slogdet, svd, triangular_solve, vander,
)  # fmt: skip
from jtransforms.ops.nn.activations import (
    celu, celu_, hardshrink, prelu, relu_, selu, selu_, threshold, threshold_,
)  # fmt: skip
from jtransforms.ops.nn.activations import plain_relu as relu
from jtransforms.ops.nn.distances import cosine_similarity, pairwise_distance, pdist
from jtransforms.ops.nn.dropout import rrelu, rrelu_
from jtransforms.ops.nn.normalization import rms_norm
from jtransforms.ops.nn.recurrent import (
    gru, gru_cell, lstm, lstm_cell, rnn_relu, rnn_relu_cell, rnn_tanh, rnn_tanh_cell,
)  # fmt: skip
from jtransforms.ops.nn.top_level import (
    alpha_dropout, batch_norm, dropout, dropout_, embedding, group_norm, instance_norm, layer_norm,
)  # fmt: skip
from jtransforms.ops.pointwise.arithmetic import (
    add, addcdiv, addcmul, div, divide, floor_divide, fmod, gcd, lcm, lerp, mul, multiply, neg,
    negative, positive, reciprocal, remainder, rsub, square, sub, subtract, true_divide,
)  # fmt: skip
from jtransforms.ops.pointwise.choosing import (
    clamp, clamp_max, clamp_min, clip, fmax, fmin, heaviside, masked_fill, maximum, minimum,
    nan_to_num, where,
)  # fmt: skip
from jtransforms.ops.pointwise.comparisons import (
    allclose, eq, equal, ge, greater, greater_equal, gt, isclose, isfinite, isinf, isnan, isneginf,
    isposinf, isreal, le, less, less_equal, lt, ne, not_equal,
)  # fmt: skip
from jtransforms.ops.pointwise.logical import (
    bitwise_and, bitwise_left_shift, bitwise_not, bitwise_or, bitwise_right_shift, bitwise_xor,
    logical_and, logical_not, logical_or, logical_xor,
)  # fmt: skip
from jtransforms.ops.pointwise.powers import (
    exp, exp2, expm1, float_power, log, log10, log1p, log2, logaddexp, logaddexp2, logit, pow,
    rsqrt, sigmoid, sqrt, xlogy,
)  # fmt: skip
from jtransforms.ops.pointwise.quantizing import (
    fake_quantize_per_channel_affine, fake_quantize_per_tensor_affine,
)  # fmt: skip
from jtransforms.ops.pointwise.rounding import (
    ceil, fix, floor, frac, frexp, ldexp, nextafter, round, trunc,
)  # fmt: skip
from jtransforms.ops.pointwise.signs import (
    abs, absolute, angle, complex, conj_physical, copysign, hypot, polar, sgn, sign, signbit,
)  # fmt: skip
from jtransforms.ops.pointwise.trigonometry import (
    acos, acosh, arccos, arccosh, arcsin, arcsinh, arctan, arctan2, arctanh, asin, asinh, atan,
    atan2, atanh, cos, cosh, deg2rad, rad2deg, sin, sinc, sinh, tan, tanh,
)  # fmt: skip
from jtransforms.ops.products.cdist import cdist
from jtransforms.ops.products.einsum import einsum
from jtransforms.ops.products.matrices import (
    addbmm, addmm, addmv, addr, baddbmm, bmm, cross, dot, ger, inner, kron, matmul, mm, mv, outer,
    tensordot, vdot,
)  # fmt: skip
from jtransforms.ops.random.generator import (
    Generator, default_generator, get_rng_state, initial_seed, manual_seed, seed, set_rng_state,
)  # fmt: skip
from jtransforms.ops.random.sampling import (
    bernoulli, binomial, multinomial, normal, poisson, rand, rand_like, randint, randint_like,
    randn, randn_like, randperm,
)  # fmt: skip
from jtransforms.ops.reductions.calculus import (
    cumulative_trapezoid, diff, gradient, trapezoid, trapz,
)  # fmt: skip
from jtransforms.ops.reductions.extrema import amax, amin, aminmax, argmax, argmin, max, min
from jtransforms.ops.reductions.scans import (
    cummax, cummin, cumprod, cumsum, log_softmax, logcumsumexp, softmax,
)  # fmt: skip
from jtransforms.ops.reductions.searching import (
    bucketize, isin, searchsorted, unique, unique_consecutive,
)  # fmt: skip
from jtransforms.ops.reductions.segments import segment_reduce
from jtransforms.ops.reductions.sorting import (
    argsort, kthvalue, median, mode, msort, nanmedian, nanquantile, quantile, sort, topk,
)  # fmt: skip
from jtransforms.ops.reductions.statistics import (
    bincount,
    corrcoef,
    cov,
    histc,
    histogram,
    histogramdd,
)
from jtransforms.ops.reductions.sums import (
    all, any, count_nonzero, logsumexp, mean, nanmean, nansum, prod, std, std_mean, sum, var,
    var_mean,
)  # fmt: skip
from jtransforms.ops.reductions.vector_norms import dist, norm, renorm
from jtransforms.ops.signal.spectrograms import (
    bartlett_window, blackman_window, hamming_window, hann_window, istft, kaiser_window, stft,
)  # fmt: skip
from jtransforms.ops.spatial.adaptive_pooling import adaptive_avg_pool1d
from jtransforms.ops.spatial.convolution import (
    conv1d, conv2d, conv3d, conv_transpose1d, conv_transpose2d, conv_transpose3d,
)  # fmt: skip
from jtransforms.ops.spatial.patches import channel_shuffle, pixel_shuffle, pixel_unshuffle
from jtransforms.ops.spatial.pooling import avg_pool1d, max_pool1d, max_pool2d, max_pool3d
from jtransforms.ops.spatial.top_level import adaptive_max_pool1d, constant_pad_nd, convolution
from jtransforms.ops.special.bessel import i0
from jtransforms.ops.special.gamma import digamma, lgamma, mvlgamma, polygamma
from jtransforms.ops.special.gaussian import erf, erfc, erfinv
from jtransforms.ops.special.incomplete_gamma import igamma, igammac
from jtransforms.ops.views.reinterpret import (
    conj, detach, imag, is_conj, is_neg, real, resolve_conj, resolve_neg, view_as_complex,
    view_as_real,
)  # fmt: skip
from jtransforms.ops.views.shaping import (
    adjoint, as_strided, broadcast_to, diagonal, flatten, moveaxis, movedim, permute, ravel,
    reshape, squeeze, swapaxes, swapdims, t, transpose, unflatten, unsqueeze,
)  # fmt: skip
from jtransforms.ops.views.slicing import (
    chunk, dsplit, hsplit, narrow, select, split, split_with_sizes, tensor_split, unbind, vsplit,
)  # fmt: skip
from jtransforms.tensors.devices import get_default_device, set_default_device
from jtransforms.tensors.view_func import ViewFunc
from jtransforms.transforms.autocast import autocast, is_autocast_enabled
from jtransforms.transforms.autograd.anomalies import is_anomaly_enabled
from jtransforms.transforms.call_jax import call_jax
from jtransforms.transforms.control_flow import cond, scan, while_loop
from jtransforms.transforms.jit import jit

__all__ = [
    "BFloat16Tensor", "BoolTensor", "ByteTensor", "CharTensor", "DoubleTensor", "FloatTensor",
    "Generator", "HalfTensor", "IntTensor", "LongTensor", "ShortTensor", "Size", "Tensor",
    "ViewFunc", "abs", "absolute", "acos", "acosh", "adaptive_avg_pool1d", "adaptive_max_pool1d",
    "add", "addbmm", "addcdiv", "addcmul", "addmm", "addmv", "addr", "adjoint", "adopt",
    "alias_copy", "all", "allclose", "alpha_dropout", "amax", "amin", "aminmax", "amp", "angle",
    "any", "arange", "arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctan2", "arctanh",
    "argmax", "argmin", "argsort", "argwhere", "as_strided", "as_strided_copy",
    "as_strided_scatter", "as_tensor", "asarray", "asin", "asinh", "atan", "atan2", "atanh",
    "atleast_1d", "atleast_2d", "atleast_3d", "autocast", "autograd", "avg_pool1d", "baddbmm",
    "bartlett_window", "batch_norm", "bernoulli", "bfloat16", "bincount", "binomial", "bitwise_and",
    "bitwise_left_shift", "bitwise_not", "bitwise_or", "bitwise_right_shift", "bitwise_xor",
    "blackman_window", "block_diag", "bmm", "bool", "broadcast_shapes", "broadcast_tensors",
    "broadcast_to", "bucketize", "call_jax", "call_torch", "can_cast", "cartesian_prod", "cat",
    "cdist", "cdouble", "ceil", "celu", "celu_", "cfloat", "channel_shuffle", "channels_last",
    "channels_last_3d", "cholesky", "cholesky_inverse", "cholesky_solve", "chunk", "clamp",
    "clamp_max", "clamp_min", "clip", "clone", "column_stack", "combinations", "compile", "complex",
    "complex128", "complex64", "concat", "concatenate", "cond", "conj", "conj_physical",
    "constant_pad_nd", "contiguous_format", "conv1d", "conv2d", "conv3d", "conv_transpose1d",
    "conv_transpose2d", "conv_transpose3d", "convolution", "copysign", "corrcoef", "cos", "cosh",
    "cosine_similarity", "count_nonzero", "cov", "cross", "cuda", "cummax", "cummin", "cumprod",
    "cumsum", "cumulative_trapezoid", "debug_unwrap", "default_generator", "deg2rad", "det",
    "detach", "detach_copy", "device", "diag", "diag_embed", "diagflat", "diagonal",
    "diagonal_copy", "diagonal_scatter", "diff", "digamma", "dist", "div", "divide", "dot",
    "double", "dropout", "dropout_", "dsplit", "dstack", "dtype", "dump_tensor", "e", "einsum",
    "embedding", "empty", "empty_like", "empty_permuted", "empty_strided", "enable_grad", "eq",
    "equal", "erf", "erfc", "erfinv", "exp", "exp2", "expand_copy", "expm1", "extend", "eye",
    "fake_quantize_per_channel_affine", "fake_quantize_per_tensor_affine", "fft", "fill", "fill_",
    "finfo", "fix", "flatten", "flip", "fliplr", "flipud", "float", "float16", "float32", "float64",
    "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float_power", "floor",
    "floor_divide", "fmax", "fmin", "fmod", "frac", "frexp", "from_dlpack", "from_numpy", "full",
    "full_like", "func", "functional_call", "functionalize", "gather", "gcd", "ge", "ger",
    "get_default_device", "get_default_dtype", "get_rng_state", "grad", "grad_and_value",
    "gradient", "greater", "greater_equal", "group_norm", "gru", "gru_cell", "gt", "half",
    "hamming_window", "hann_window", "hardshrink", "heaviside", "hessian", "histc", "histogram",
    "histogramdd", "hsplit", "hstack", "hypot", "i0", "igamma", "igammac", "iinfo", "imag",
    "index_add", "index_copy", "index_fill", "index_put", "index_reduce", "index_select", "inf",
    "inference_mode", "initial_seed", "inner", "instance_norm", "int", "int16", "int32", "int64",
    "int8", "inverse", "is_anomaly_enabled", "is_autocast_enabled", "is_complex", "is_conj",
    "is_floating_point", "is_grad_enabled", "is_neg", "is_nonzero", "is_tensor", "isclose",
    "isfinite", "isin", "isinf", "isnan", "isneginf", "isposinf", "isreal", "istft", "jacfwd",
    "jacrev", "jagged", "jit", "jvp", "kaiser_window", "kron", "kthvalue", "layer_norm", "layout",
    "lcm", "ldexp", "le", "lerp", "less", "less_equal", "lgamma", "linalg", "linearize", "linspace",
    "load", "log", "log10", "log1p", "log2", "log_softmax", "logaddexp", "logaddexp2",
    "logcumsumexp", "logdet", "logical_and", "logical_not", "logical_or", "logical_xor", "logit",
    "logspace", "logsumexp", "long", "lstm", "lstm_cell", "lt", "lu_solve", "lu_unpack", "make_fx",
    "manual_seed", "masked_fill", "masked_scatter", "masked_select", "matmul", "matrix_exp",
    "matrix_power", "max", "max_pool1d", "max_pool2d", "max_pool3d", "maximum", "mean", "median",
    "memory_format", "meshgrid", "min", "minimum", "mm", "mode", "moveaxis", "movedim", "msort",
    "mul", "multinomial", "multiply", "mv", "mvlgamma", "nan", "nan_to_num", "nanmean", "nanmedian",
    "nanquantile", "nansum", "narrow", "narrow_copy", "ne", "neg", "negative", "nested", "newaxis",
    "nextafter", "nn", "no_grad", "nonzero", "nonzero_static", "norm", "normal", "not_equal",
    "numel", "ones", "ones_like", "outer", "pairwise_distance", "pca_lowrank", "pdist", "permute",
    "permute_copy", "pi", "pinverse", "pixel_shuffle", "pixel_unshuffle", "poisson", "polar",
    "polygamma", "positive", "pow", "prelu", "preserve_format", "prod", "promote_types", "put",
    "qr", "quantile", "rad2deg", "rand", "rand_like", "randint", "randint_like", "randn",
    "randn_like", "random", "randperm", "ravel", "real", "reciprocal", "release", "relu", "relu_",
    "remainder", "renorm", "repeat_interleave", "reshape", "resize_as_", "resolve_conj",
    "resolve_neg", "result_type", "return_types", "rms_norm", "rnn_relu", "rnn_relu_cell",
    "rnn_tanh", "rnn_tanh_cell", "roll", "rot90", "round", "row_stack", "rrelu", "rrelu_", "rsqrt",
    "rsub", "rules", "save", "scalar_tensor", "scan", "scatter", "scatter_add", "scatter_reduce",
    "searchsorted", "seed", "segment_reduce", "select", "select_copy", "select_scatter", "selu",
    "selu_", "serialization", "set_default_device", "set_default_dtype", "set_grad_enabled",
    "set_printoptions", "set_rng_state", "sgn", "short", "sigmoid", "sign", "signbit", "sin",
    "sinc", "sinh", "slice_copy", "slice_scatter", "slogdet", "softmax", "sort", "special", "split",
    "split_copy", "split_with_sizes", "split_with_sizes_copy", "sqrt", "square", "squeeze",
    "squeeze_copy", "stack", "stack_module_state", "std", "std_mean", "stft", "strided", "sub",
    "subtract", "sum", "svd", "svd_lowrank", "swapaxes", "swapdims", "t", "t_copy", "take",
    "take_along_dim", "tan", "tanh", "tensor", "tensor_split", "tensordot", "testing", "threshold",
    "threshold_", "tile", "topk", "trace", "transpose", "transpose_copy", "trapezoid", "trapz",
    "triangular_solve", "tril", "tril_indices", "triu", "triu_indices", "true_divide", "trunc",
    "uint16", "uint32", "uint64", "uint8", "unbind", "unbind_copy", "unflatten", "unfold_copy",
    "unique", "unique_consecutive", "unravel_index", "unsqueeze", "unsqueeze_copy", "utils",
    "vander", "var", "var_mean", "vdot", "view_as_complex", "view_as_complex_copy", "view_as_real",
    "view_as_real_copy", "view_copy", "vjp", "vmap", "vsplit", "vstack", "where", "while_loop",
    "xlogy", "zero_", "zeros", "zeros_like",
]  # fmt: skip

#: PyTorch has these methods as functions too.
_IN_PLACE = """
    abs acos acosh addmv arccos arccosh arcsin arcsinh arctan arctanh as_strided asin asinh atan
    atanh ceil clamp clamp_max clamp_min clip conj_physical cos cosh deg2rad detach erf erfc exp exp2
    expm1 fix floor frac gcd i0 index_put lcm ldexp log log10 log1p log2 logit nan_to_num neg
    negative rad2deg reciprocal round rsqrt sigmoid sin sinc sinh sqrt square tan tanh trunc xlogy"""
for _name in _IN_PLACE.split():
    globals()[f"{_name}_"] = getattr(Tensor, f"{_name}_")
    __all__ += [f"{_name}_"]

__version__ = "0.2.0"

#: The helpers and families for batch rules.
rules = _loading.load()

_publish([
    _sys.modules[__name__], nn.functional, linalg, fft, special, func, nested, autograd, extend,
    return_types, serialization,
])  # fmt: skip
_explain_missing([
    _sys.modules[__name__], nn, nn.functional, nn.init, nn.utils, linalg, special, func, autograd,
    cuda, amp, utils,
])  # fmt: skip
