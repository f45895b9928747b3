"""What to say about the names of PyTorch that we lack."""

from __future__ import annotations

import difflib
import functools
import re
from collections.abc import Iterable
from types import ModuleType
from typing import Any, NoReturn

from jtransforms.nn import functional
from jtransforms.tensors.methods import Methods

_ADOPT = "Use PyTorch's own, on a model that jt.adopt has taken"
_DENSE = "Tensors are dense: use index_add, segment_reduce or a nested tensor"
_QUANTIZED = "Use fake_quantize_per_tensor_affine, or an integer or float8 dtype"
_TO_SCIPY = "Call a JAX function for it through jt.call_jax"

#: For a pattern of public names, below `jtransforms`, the nearest thing that we have.
_ALTERNATIVES = {
    r"optim|distributions|nn\.[A-Z]\w*|nn\.utils\.\w*(norm|parametriz|init|fuse)\w*": _ADOPT,
    r"(amp\.)?GradScaler": "Train in bfloat16 with jt.autocast, which needs no scaling",
    r"utils\.data": "Use torch.utils.data, whose batches our functions take",
    r"distributed|multiprocessing": "Shard tensors over a JAX mesh: see docs/devices.md",
    r"profiler|cuda\.(Event|nvtx|profiler)": "Use jax.profiler: see docs/debugging.md",
    r"fx|export|onnx": "Use jt.make_fx, or jax.export",
    r"compiler|script|trace": "Use jt.jit",
    r"library": "Use jt.extend, or jt.autograd.Function",
    r"(\w+\.)?(\w*sparse\w*|(s|sp|sspadd|sadd|ds|hs|hsp)mm|\w*coalesced?|to_dense|dense_dim)": _DENSE,
    r"(\w+\.)?(\w*quantiz\w*|qu?int\w+|q_\w+|qscheme|int_repr)": _QUANTIZED,
    r"u?int[1-7]|float4\w+|float8\w+|bits?\w*": "Use uint8, or float8_e4m3fn",
    r"(\w+\.)?(chalf|complex32)": "Use complex64",
    r"\w*deterministic\w*": "On a GPU, set XLA_FLAGS=--xla_gpu_deterministic_ops: see docs/devices.md",
    r"backends|\w+_float32_matmul_precision": "Use jax.default_matmul_precision",
    r"\w+_num_(interop_)?threads": "XLA uses the cores that the process may run on",
    r"cuda\.\w*(seed|rng_state)\w*": "jt.manual_seed and jt.get_rng_state serve every device",
    r"cuda\.\w*(memory|mem_|cache)\w*": "Use jt.device('cuda').jax().memory_stats()",
    r"cuda\.(\w+_)?device\w*|(\w+\.)?get_device": "Use jt.device and jt.set_default_device",
    r"(cuda\.)?\w*([Ss]tream|[Gg]raph)\w*|Tensor\.record_stream": "Use jt.jit: XLA schedules the work",
    r"Tensor\.(pin_memory|is_pinned|share_memory_|is_shared)": "Use .to(device): JAX stages the copy",
    r"(\w+\.)?(sym)?eig": "Use linalg.eig or linalg.eigh",
    r"(\w+\.)?(geqrf|orgqr|ormqr)": "Use linalg.qr or linalg.householder_product",
    r"(Tensor\.)?(lu|solve|lstsq|matrix_rank)": "Use the function of that name in linalg",
    r"linalg\.ldl_\w+": "Use linalg.lu_factor and linalg.lu_solve",
    r"lobpcg": "Use linalg.eigh or svd_lowrank",
    r"chain_matmul": "Use linalg.multi_dot",
    r"(frobenius|nuclear)_norm": "Use linalg.matrix_norm",
    r"range": "Use arange",
    r"frombuffer|from_file": "Read the data with NumPy, and call jt.tensor",
    r"special\.\w*(bessel|airy)\w*": _TO_SCIPY,
    r"Tensor\.(apply_|map2?_)": "Use jt.vmap",
    r"nn\.functional\.upsample\w*": "Use interpolate",
    r"nn\.functional\.fractional_max_pool\w+": "Use adaptive_max_pool2d or adaptive_max_pool3d",
    r"nn\.functional\.\w+_with_indices": "Pass return_indices=True to the pooling function",
    r"autograd\.Variable": "Use a tensor, with requires_grad_()",
}

#: A class with `__getattr__` finds all its attributes more slowly, so these are listed.
_METHODS = """
    apply_ chalf coalesce dense_dim dequantize eig geqrf get_device int_repr is_coalesced is_pinned
    is_shared lstsq lu map2_ map_ orgqr ormqr pin_memory q_scale q_zero_point qscheme record_stream
    share_memory_ smm solve sparse_dim sparse_mask sspaddmm symeig to_dense to_sparse_coo to_sparse_csr"""


def _refuse(prefix: str, known: Iterable[str], name: str) -> NoReturn:
    path = f"{prefix}.{name}".removeprefix("jtransforms.")
    hint = next((x for pattern, x in _ALTERNATIVES.items() if re.fullmatch(pattern, path)), None)
    if hint is not None:
        raise AttributeError(f"jtransforms lacks PyTorch's {path}. {hint}.")
    if name in functional.__all__:
        raise AttributeError(f"jtransforms lacks {path}. Use nn.functional.{name}.")
    near = [] if name.startswith("_") else difflib.get_close_matches(name, list(known))
    raise AttributeError(
        f"module {prefix!r} has no attribute {name!r}"
        + f". If PyTorch has, jtransforms lacks it. The nearest: {', '.join(near)}." * bool(near)
    )


class _Lacking:
    """Stands for a method that we lack. `hasattr` stays false."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, *owner: Any) -> NoReturn:
        _refuse("Tensor", (), self._name)


def explain_missing(namespaces: Iterable[ModuleType]) -> None:
    """Make public namespaces, and `Tensor`, name the nearest alternative to what they lack."""
    for namespace in namespaces:
        known = getattr(namespace, "__all__", ())
        vars(namespace)["__getattr__"] = functools.partial(_refuse, namespace.__name__, known)
    for name in _METHODS.split():
        setattr(Methods, name, _Lacking(name))
