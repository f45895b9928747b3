"""Our own view of pytrees: tensors are leaves, and dicts keep their order, as in PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import jax

from jtransforms.base.types import Size
from jtransforms.tensors.tensor import Tensor

#: `None` for a leaf; otherwise the node's type, what rebuilds it, and its children's structures.
Structure: TypeAlias = tuple[Any, Any, tuple[Any, ...]] | None

_ATOMS = frozenset({int, float, bool, str, type(None), Size})

#: `children_of` for classes that JAX does not know. What rebuilds one has a method `unflatten`.
NODES: dict[type, Callable[[Any], tuple[Any, Sequence[Any]]]] = {}


def children_of(node: Any) -> tuple[Any, Sequence[Any]] | None:
    """Return what rebuilds a container, and its children. Return `None` for a leaf."""
    kind = type(node)
    if kind is tuple or kind is list:
        return None, node
    if kind is dict:
        return tuple(node), list(node.values())
    if kind in _ATOMS or isinstance(node, Tensor):
        return None
    is_named_tuple = isinstance(node, tuple) and hasattr(node, "_fields")
    if not (is_named_tuple or jax.tree_util.is_tree_node(kind)):
        return NODES[kind](node) if kind in NODES else None
    seen = iter([False])  # opens the root alone
    children, definition = jax.tree_util.tree_flatten(node, is_leaf=lambda _: next(seen, True))
    return definition, children


_NONE: Structure = type(None), jax.tree.structure(None), ()


def _flatten(node: Any, leaves: list[Any], none_is_leaf: bool) -> Structure:
    parts = None if type(node) is Tensor else children_of(node)
    if parts is not None:
        return (
            type(node),
            parts[0],
            tuple([_flatten(child, leaves, none_is_leaf) for child in parts[1]]),
        )
    if node is None and not none_is_leaf:
        return _NONE
    leaves.append(node)
    return None


def flatten(tree: Any, *, none_is_leaf: bool = True) -> tuple[list[Any], Structure]:
    """Return a tree's leaves and its hashable structure."""
    leaves: list[Any] = []
    return leaves, _flatten(tree, leaves, none_is_leaf)


def dense_tensors(tree: Any) -> list[Tensor]:
    """Return the tensors among a tree's leaves, with each subclass replaced by its parts."""
    found = []
    for leaf in flatten(tree)[0]:
        if type(leaf) is Tensor:
            found.append(leaf)
        elif isinstance(leaf, Tensor):
            found += dense_tensors(leaf._parts()[0])
    return found


def check_dense(name: str, leaves: Iterable[Any]) -> None:
    """Refuse the subclasses of `Tensor`, such as nested ones, among some leaves."""
    for leaf in leaves:
        if isinstance(leaf, Tensor) and type(leaf) is not Tensor:
            raise NotImplementedError(
                f"{name} supports only dense tensors, not a {type(leaf).__name__}"
            )


def open_subclasses(leaves: list[Any], structure: Structure) -> tuple[list[Any], Structure]:
    """Make each subclass of `Tensor` that can `_open` a node, with one dense leaf."""
    if all(type(leaf) is Tensor for leaf in leaves):
        return leaves, structure
    remaining, dense = iter(leaves), []

    def opened(part: Structure) -> Structure:
        if part is not None:
            return part if part is _NONE else (part[0], part[1], tuple(map(opened, part[2])))
        leaf = next(remaining)
        inner, shell = leaf._open() if isinstance(leaf, Tensor) else (leaf, None)
        dense.append(inner)
        return None if shell is None else (type(leaf), shell, (None,))

    return dense, opened(structure)


def build(structure: Structure, leaves: Iterator[Any]) -> Any:
    """Rebuild a tree, taking as many leaves as it needs."""
    if structure is None:
        return next(leaves)
    kind, context, parts = structure
    children = [next(leaves) if part is None else build(part, leaves) for part in parts]
    return assemble(kind, context, children)


def assemble(kind: Any, context: Any, children: list[Any]) -> Any:
    """Undo `children_of`."""
    if context is None:
        return kind(children)
    return (
        dict(zip(context, children, strict=True)) if kind is dict else context.unflatten(children)
    )


def unflatten(structure: Structure, leaves: Sequence[Any]) -> Any:
    """Undo `flatten`."""
    return build(structure, iter(leaves))


def tree_map(function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply a function to each leaf."""
    leaves, structure = flatten(tree)
    return unflatten(structure, [function(leaf) for leaf in leaves])


def leaf_count(structure: Structure) -> int:
    """Return the number of leaves."""
    return 1 if structure is None else sum(map(leaf_count, structure[2]))


def flatten_like(tree: Any, structure: Structure, *, prefix: bool = False) -> list[Any] | None:
    """Return a tree's leaves in the order of another's structure, or `None` if the two differ.

    Lists and tuples stand for each other, and so do mappings with the same keys. With `prefix`,
    a leaf stands for a whole subtree, and is repeated.
    """
    parts = children_of(tree)
    if structure is not None and issubclass(structure[0], Tensor):
        return [None if tree is None else structure[1].fit(tree)]
    if tree is None and structure is _NONE:
        return []
    if parts is None:
        return [tree] * leaf_count(structure) if prefix or structure is None else None
    if structure is None:
        return None
    kind, context, wanted = structure
    children = parts[1]
    is_sequence = type(tree) in (list, tuple) and issubclass(kind, (list, tuple))
    if isinstance(tree, dict) and issubclass(kind, dict):
        keys = context if kind is dict else list(context.unflatten(range(len(wanted))))
        if set(keys) != set(tree):
            return None
        children = [tree[key] for key in keys]
    elif not is_sequence and (type(tree) is not kind or parts[0] != context):
        return None
    if len(children) != len(wanted):
        return None
    leaves = []
    for child, part in zip(children, wanted, strict=True):
        found = flatten_like(child, part, prefix=prefix)
        if found is None:
            return None
        leaves += found
    return leaves


def describe(structure: Structure) -> str:
    """Show a structure for an error message, with `*` for each leaf."""
    return repr(unflatten(structure, ["*"] * leaf_count(structure))).replace("'*'", "*")
