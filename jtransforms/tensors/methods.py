"""The base class that operators attach their method forms to. `methods.pyi` lists them."""


class Methods:
    """Holds `Tensor`'s operator methods."""

    __slots__ = ()
