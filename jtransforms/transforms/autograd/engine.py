"""`backward` and `autograd.grad`: walks back from tensors that have already been computed."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jtransforms.base.types import Spec, Value
from jtransforms.core import history, tape, values
from jtransforms.core.autodiff import GradLevel, JvpLevel, Tape, TensorWrapper
from jtransforms.core.batching import BatchedTensor, VmapLevel, is_batched
from jtransforms.core.checks import Undecided
from jtransforms.core.errors import api_boundary
from jtransforms.core.grad_mode import grad_mode
from jtransforms.core.primitive import has_derivative, innermost, unshared, wrappers
from jtransforms.core.rebatch import add_batch, remove_batch
from jtransforms.core.state import state
from jtransforms.core.tape import Edge, Leaf, Node
from jtransforms.ops.basics.ranges import eye
from jtransforms.staging import regions
from jtransforms.tensors import access, convert, leaves
from jtransforms.tensors.layout import preserved_strides
from jtransforms.tensors.tensor import Tensor, wrap
from jtransforms.tensors.views import chain as chains
from jtransforms.transforms.vmap import vmap
from jtransforms.xla.tracing import EAGER

#: For other libraries' tensors, functions that give the one of ours that stands for it in a graph.
SHADOWS: list[Callable[[Any], Tensor | None]] = []


class _Root(NamedTuple):
    """Where a walk starts."""

    value: Value
    cotangent: Value


def _listed(things: Any) -> list[Any]:
    return list(things) if isinstance(things, (list, tuple, Iterator)) else [things]


def _tensor(name: str, thing: Any) -> Tensor:
    found = next((x for find in SHADOWS if (x := find(thing)) is not None), None)
    if found is None and (found := convert.as_array_like(thing)) is NotImplemented:
        raise TypeError(f"{name}: expected tensors, got {type(thing).__name__}")
    return found


def _roots(name: str, outputs: Any, gradients: Any) -> list[_Root]:
    tensors = [_tensor(name, output) for output in _listed(outputs)]
    given = [None] * len(tensors) if gradients is None else _listed(gradients)
    if len(given) != len(tensors):
        raise RuntimeError(f"{name}: got {len(tensors)} tensors and {len(given)} gradients")
    roots = []
    for position, (tensor, gradient) in enumerate(zip(tensors, given, strict=True)):
        dense, shell = tensor._open()
        if not leaves.requires_grad(dense):
            raise RuntimeError(
                f"{name}: element {position} of tensors does not require grad and does not have a grad_fn"
            )
        if gradient is None and (shell or dense._layout.numel != 1 or dense.dtype.is_complex):
            raise RuntimeError(
                f"{name}: grad can be implicitly created only for real scalar outputs"
            )
        if gradient is None:
            cotangent = values.full(dense.shape, True, dense.dtype)
        else:
            gradient = _tensor(name, gradient) if shell is None else shell.fit(gradient)
            if gradient.shape != dense.shape or gradient.dtype.is_complex != dense.dtype.is_complex:
                raise RuntimeError(
                    f"{name}: Mismatch in shape or type: gradient {position} is {gradient.dtype} of shape "
                    f"{tuple(gradient.shape)}, and its output {dense.dtype} of shape {tuple(dense.shape)}"
                )
            cotangent = convert.to_value(gradient, dense.dtype)
        with grad_mode(True):
            roots.append(_Root(access.read(dense), cotangent))
    return roots


def _seed(
    root: _Root, level: GradLevel, apart: Collection[VmapLevel], creates: bool
) -> tuple[Any, Value]:
    """Return an output's edge at a level, and its cotangent as that level sees it.

    The level sees the examples of a later `vmap` as one batch, whose gradient is their sum. For the levels
    in `apart`, each example instead gets a cotangent for the batch that is zero for all the others.
    """
    cotangent = root.cotangent
    for wrapper in wrappers(root.value):
        if wrapper.level is level and isinstance(wrapper, TensorWrapper):
            return wrapper.history, cotangent
        if wrapper.level.serial < level.serial:
            break
        if isinstance(wrapper, BatchedTensor):
            cotangent = remove_batch(cotangent, wrapper.level, wrapper.bdim)
            if wrapper.level in apart:
                own = wrap(add_batch(access.read(eye(wrapper.level.size)), wrapper.level, 0)).bool()
                own = own.view(-1, *[1] * (cotangent.ndim - wrapper.bdim - 1))
                cotangent = access.read(wrap(cotangent).where(own, 0))
        elif type(wrapper.level) is not Tape and (
            creates or (apart != () and type(wrapper.level) is JvpLevel)
        ):
            raise NotImplementedError(
                f"autograd: the running {wrapper.level.kind} cannot see a gradient with respect to a "
                "tensor that required grad before it began. Use jt.grad for the inner derivative, or "
                "call .detach().requires_grad_() inside the function."
            )
    return None, None


def _leading_to(seeds: Sequence[tuple[Edge | None, Value]], targets: Collection[Node]) -> set[Node]:
    """Return the nodes that a walk must pass through to reach some others."""
    needed: set[Node] = set()
    earliest = min(node.serial for node in targets)
    for node in sorted(tape.upstream(edge for edge, _ in seeds), key=lambda node: node.serial):
        is_lost = node.backward is tape.freed and node.serial > earliest
        if is_lost or any(
            edge and (edge[0] in needed or edge[0] in targets) for edge in node.inputs
        ):
            needed.add(node)
    return needed


def _walk(
    level: GradLevel,
    seeds: Sequence[tuple[Edge | None, Value]],
    targets: Collection[Node] | None,
    creates: bool,
) -> tuple[dict[Node, list[Value]], list[Node]]:
    """Return the cotangents of the targets, or of all inputs, and the nodes that were passed."""
    needed, passed = None if targets is None else _leading_to(seeds, targets), []

    def saved_of(node: Node) -> tuple[Value, ...] | None:
        if needed is not None and node not in needed:
            return None
        passed.append(node)
        if not creates:
            return node.saved
        if (edges := node.saved_edges()) is None:
            raise NotImplementedError(
                "create_graph=True cannot go back through call_jax or checkpoint, nor through a compiled "
                "function or a loop that jt.grad tracks. Nest jt.grad instead."
            )
        return tuple(
            level.wrap(x, edge) if has_derivative(x) and type(x) is not Spec else x
            for x, edge in zip(node.saved, edges, strict=True)
        )

    with grad_mode(creates):
        return tape.walk(seeds, saved_of, targets or ()), passed


def _free(level: GradLevel, passed: list[Node]) -> None:
    """A tape of `grad` is still to be walked by that, and a body's may reach outside it."""
    if type(level) is Tape and not any(region.is_body for region in regions.enclosing()):
        for node in passed:
            node.free()


def _hooked(owner: Tensor, gradient: Value) -> Value:
    """Return a leaf's gradient, from that of its storage."""
    gradient = chains.replay(gradient, owner._chain)
    for hook in list(vars(owner).get(leaves.HOOKS, {}).get("before", {}).values()):
        gradient = run_hook(hook, gradient)
    return gradient


def run_hook(hook: Callable[[Tensor], Any], gradient: Value) -> Value:
    """Return the gradient that a hook leaves or gives."""
    given = wrap(gradient)
    result = given if (returned := hook(given)) is None else convert.to_tensor(returned)
    if (result.shape, result.dtype.dtype) != (gradient.shape, gradient.dtype):
        raise RuntimeError(
            f"a hook has changed the size or type of a gradient, from {gradient.dtype}{list(gradient.shape)} "
            f"to {result.dtype}{list(result.shape)}"
        )
    return access.read(result)


def by_example(tensor: Tensor, hook: Callable[[Value], Value]) -> Callable[[Value], Value]:
    """Return a hook for a tensor's edge, which lies beneath the batches of any later maps."""
    _, _, batches = _target("register_hook", tensor)

    def mapped(inner: Callable[[Value], Value], size: int, dim: int, gradient: Value) -> Value:
        with VmapLevel(size, "different") as level:
            return remove_batch(inner(add_batch(gradient, level, dim)), level, dim)

    for batch in batches:
        hook = functools.partial(mapped, hook, batch.level.size, batch.bdim)
    return hook


def accumulate(owner: Tensor, gradient: Value, is_own: bool = False) -> None:
    """Add to a tensor's `grad`, in place unless a graph is being created."""
    if owner._origin == EAGER:
        regions.follow(owner, "a tensor")
    held, gradient = vars(owner).get("grad"), history.copy_of(gradient)
    if held is None:
        first = wrap(gradient if is_own else unshared(gradient), preserved_strides(owner._layout))
        vars(owner)["grad"] = access.settled(first, access.home_like(owner))
    elif state.grad_enabled or is_batched(gradient):
        vars(owner)["grad"] = held + wrap(gradient)
    else:
        held.add_(wrap(gradient))


def _summed(gradient: Value, level: GradLevel) -> Value:
    """Add up the examples of the maps that began after a level."""
    for wrapper in list(wrappers(gradient)):
        if isinstance(wrapper, BatchedTensor) and wrapper.level.serial > level.serial:
            gradient = values.sum_p(remove_batch(gradient, wrapper.level, 0), dims=(0,))
    return gradient


def _owner_of(node: Node) -> Tensor | None:
    owner: Tensor | None = node.owner() if type(node) is Leaf else None
    if owner is None and any(node in region.outside_nodes() for region in regions.enclosing()):
        raise Undecided(
            "backward() reaches a part of the graph that was recorded outside the function"
        )
    return owner if owner is not None and leaves.own_leaf(owner) is node else None


@api_boundary
def backward(
    tensors: Any,
    grad_tensors: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    grad_variables: Any = None,
    inputs: Any = None,
) -> None:
    """Add the gradient of the tensors' weighted sum to the `grad` of each leaf, or of each of `inputs`.

    Args:
        tensors: One output or several.
        grad_tensors: The weight of each. A scalar needs none.
        retain_graph: Whether the graph can be walked again. By default, only with `create_graph`.
        create_graph: Whether the gradients can be differentiated in turn.
        grad_variables: Another name for `grad_tensors`.
        inputs: The tensors to give a gradient. They need not be leaves.
    """
    grad_tensors = grad_variables if grad_tensors is None else grad_tensors
    if any(region.is_body for region in regions.enclosing()):
        raise Undecided("backward() cannot run in the body of a compiled loop or branch")
    if inputs is not None:
        wanted = _listed(list(inputs.values()) if isinstance(inputs, Mapping) else inputs)
        wanted = list(dict.fromkeys(_tensor("backward", x)._open()[0] for x in wanted))
        found = _gradients(
            "backward",
            _roots("backward", tensors, grad_tensors),
            wanted,
            retain_graph,
            create_graph,
            False,
        )
        with grad_mode(create_graph):
            for tensor, gradient in zip(wanted, found, strict=True):
                if gradient is not None and (leaves.own_leaf(tensor) or not tensor.retains_grad):
                    _arrive(tensor, gradient)
        return
    roots, seen = _roots("backward", tensors, grad_tensors), set()
    tapes = {w.level: None for root in roots for w in wrappers(root.value) if type(w.level) is Tape}
    if not tapes:
        raise RuntimeError(
            "backward: only jt.grad is tracking this tensor, and it returns the gradient"
        )
    for level in tapes:
        reached, passed = _walk(
            level, [_seed(root, level, (), create_graph) for root in roots], None, create_graph
        )
        seen |= {id(innermost(root.cotangent)) for root in roots}
        owners = {node: _owner_of(node) for node in reached}
        with grad_mode(create_graph):
            for node, owner in owners.items():
                if owner is not None:
                    gradient = _hooked(owner, _summed(reached[node][0], level))
                    is_own = id(innermost(gradient)) not in seen and leaves.HOOKS not in vars(owner)
                    seen.add(id(innermost(gradient)))
                    _arrive(owner, gradient, is_own)
        if not (create_graph if retain_graph is None else retain_graph):
            _free(level, passed)


def _arrive(owner: Tensor, gradient: Value, is_own: bool = False) -> None:
    accumulate(owner, gradient, is_own)
    for hook in list(vars(owner).get(leaves.HOOKS, {}).get("after", {}).values()):
        hook(owner)


class _Target(NamedTuple):
    """A tensor to differentiate by."""

    level: GradLevel
    edge: Edge
    #: The wrappers of the later maps that batch it, the innermost map first.
    batches: list[BatchedTensor]


def _target(name: str, tensor: Tensor) -> _Target:
    if not leaves.requires_grad(tensor):
        raise RuntimeError(f"{name}: One of the differentiated Tensors does not require grad")
    if tensor._lineage is not None and tensor._lineage.is_bypassed:
        raise NotImplementedError(
            f"{name}: a view of shape {tuple(tensor.shape)} has been used in a compiled function or a "
            "loop, which read it from its base. Differentiate by the base, or use a .clone() of the view."
        )
    value = leaves.pinned_value(tensor)
    wrapper = leaves.tracking(value)
    assert wrapper is not None and isinstance(wrapper.level, GradLevel)
    later = [
        w
        for w in wrappers(value)
        if type(w) is BatchedTensor and w.level.serial > wrapper.level.serial
    ]
    leaf = leaves.own_leaf(tensor)
    return _Target(wrapper.level, wrapper.history if leaf is None else (leaf, 0), later)


def _gradients(
    name: str,
    roots: list[_Root],
    inputs: list[Tensor],
    retain_graph: bool | None,
    creates: bool,
    by_example: bool,
) -> list[Value]:
    if not inputs:
        raise RuntimeError(f"{name}: inputs cannot be empty")
    targets = [_target(name, tensor) for tensor in inputs]
    groups: dict[Any, list[int]] = {}
    for position, (level, _, batches) in enumerate(targets):
        mapped = [batch.level for batch in batches]
        later = [
            x for x in state.levels[level.depth + 1 :] if type(x) is VmapLevel and x not in mapped
        ]
        groups.setdefault((level, frozenset(later) if by_example else ()), []).append(position)
    found: list[Value] = [None] * len(inputs)
    walked = []
    for (level, apart), positions in groups.items():
        seeds = [_seed(root, level, apart, creates) for root in roots]
        reached, passed = _walk(level, seeds, {targets[i].edge[0] for i in positions}, creates)
        walked.append((level, passed))
        for i in positions:
            (node, output), batches = targets[i].edge, targets[i].batches
            if node not in reached or (gradient := reached[node][output]) is None:
                continue
            with grad_mode(creates):
                gradient = gradient if by_example else _summed(gradient, level)
                for batch in (
                    reversed(batches)
                    if type(node) is not Leaf or not leaves.own_leaf(inputs[i])
                    else ()
                ):
                    gradient = add_batch(gradient, batch.level, batch.bdim)
                found[i] = history.copy_of(
                    _hooked(inputs[i], gradient) if leaves.own_leaf(inputs[i]) else gradient
                )
    for level, passed in () if (creates if retain_graph is None else retain_graph) else walked:
        _free(level, passed)
    return found


@api_boundary
def grad(
    outputs: Any,
    inputs: Any,
    grad_outputs: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    is_grads_batched: bool = False,
    materialize_grads: bool = False,
) -> Any:
    """Return the gradient of the outputs' weighted sum by each input, and leave every `grad` alone.

    Args:
        outputs: One tensor or several.
        inputs: One tensor, several, or a dict of them. The result is a tuple, or a dict.
        grad_outputs: The weight of each output. A scalar needs none.
        retain_graph: Whether the graph can be walked again. By default, only with `create_graph`.
        create_graph: Whether the gradients can be differentiated in turn.
        only_inputs: Has no effect.
        allow_unused: Give `None` for an input that no output depends on, instead of raising.
        is_grads_batched: The weights have a leading dimension to map over, and so do the results.
        materialize_grads: Give zeros for such an input.
    """
    name, options = "autograd.grad", (retain_graph, create_graph, only_inputs, allow_unused)
    if isinstance(inputs, Mapping):
        found = grad(
            outputs,
            list(inputs.values()),
            grad_outputs,
            *options,
            is_grads_batched,
            materialize_grads,
        )
        return dict(zip(inputs, found, strict=True))
    tensors = [_tensor(name, x) for x in _listed(inputs)]
    if is_grads_batched:
        return vmap(
            lambda seeds: grad(outputs, tensors, seeds, *options, False, materialize_grads)
        )(grad_outputs)
    if materialize_grads and allow_unused is False:
        raise ValueError(f"{name}: materialize_grads=True needs allow_unused to be True or None")
    opened = [tensor._open() for tensor in tensors]
    roots = _roots(name, outputs, grad_outputs)
    gradients = _gradients(
        name, roots, [dense for dense, _ in opened], retain_graph, create_graph, True
    )
    results: list[Any] = []
    for position, ((dense, shell), gradient) in enumerate(zip(opened, gradients, strict=True)):
        if gradient is None and not (allow_unused or materialize_grads):
            raise RuntimeError(
                f"{name}: The differentiated Tensor at index {position} appears to not have been used in "
                "the graph. Set allow_unused=True if this is the desired behavior."
            )
        if gradient is None and materialize_grads:
            gradient = values.zeros_like(dense._layout)
        result = None if gradient is None else wrap(unshared(gradient))
        results.append(result if shell is None or result is None else shell.unflatten([result]))
    return tuple(results)
