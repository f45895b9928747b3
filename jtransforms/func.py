"""The function transforms, under the names that `torch.func` gives them."""

from jtransforms.interop.pytorch import functional_call, stack_module_state
from jtransforms.ops.basics.printing import debug_unwrap, dump_tensor
from jtransforms.transforms.forward import jvp
from jtransforms.transforms.functionalize import functionalize
from jtransforms.transforms.graphs.make_fx import make_fx
from jtransforms.transforms.jacobians import hessian, jacfwd, jacrev
from jtransforms.transforms.laplacian import laplacian
from jtransforms.transforms.linearize import linearize
from jtransforms.transforms.reverse import grad, grad_and_value, vjp
from jtransforms.transforms.vmap import vmap

__all__ = [
    "debug_unwrap",
    "dump_tensor",
    "functional_call",
    "functionalize",
    "grad",
    "grad_and_value",
    "hessian",
    "jacfwd",
    "jacrev",
    "jvp",
    "laplacian",
    "linearize",
    "make_fx",
    "stack_module_state",
    "vjp",
    "vmap",
]
