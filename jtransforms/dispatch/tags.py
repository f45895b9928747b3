"""The tags that say what kind of operator one is. Add two with `+`.

Subclasses of `Tensor`, graphs and eager shortcuts go by them.
"""

from typing import TypeAlias

Tags: TypeAlias = tuple[str, ...]

#: Treats each element of its broadcast operands alone.
POINTWISE: Tags = ("pointwise",)
#: A pointwise operator that hands a Python float to its kernel, and never looks at its value.
ARITHMETIC: Tags = (*POINTWISE, "arithmetic")
#: A pointwise operator that refuses an integer divisor of 0.
DIVIDING: Tags = (*POINTWISE, "dividing")
#: Combines the elements along `dim`.
REDUCTION: Tags = ("reduction",)
#: May return an alias of its input.
VIEW: Tags = ("view",)
#: Its input's strides decide whether it gives an alias.
MAY_ALIAS: Tags = ("may alias",)
#: Its input's strides decide the values that it gives.
READS_STRIDES: Tags = ("reads strides",)
#: Changes its input's values or, with `VIEW`, its metadata.
INPLACE: Tags = ("inplace",)
#: Makes a tensor from sizes or data.
FACTORY: Tags = ("factory",)
#: Makes a tensor from the metadata of its input.
LIKE: Tags = ("like",)
#: Draws from a generator.
RANDOM: Tags = ("random",)
#: Gives something other than a tensor, which depends on the contents.
HOST: Tags = ("host",)
#: Accepts a 0-d tensor for a number that is an `Operand` or an index, as pointwise operators do.
TAKES_NUMBERS: Tags = ("takes numbers",)
#: Takes what stands between square brackets.
SUBSCRIPT: Tags = ("subscript",)
#: Takes tensors on any devices, and sees to that of its result itself.
MOVING: Tags = ("moving",)
#: Reads or changes only what autograd knows of its input.
METADATA: Tags = ("metadata",)
