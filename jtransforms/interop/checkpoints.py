"""`save` and `load`. Every later release must read what this module writes; see docs/training.md.

A file is a zip archive without compression: a version, a pickle, and an `.npy` entry for each array.
"""

from __future__ import annotations

import functools
import importlib
import io
import os
import pickle
import secrets
import shutil
import zipfile
from pathlib import Path
from typing import IO, Any

import jax
import numpy as np

from jtransforms.base import dtypes
from jtransforms.core.errors import api_boundary
from jtransforms.interop import pytorch
from jtransforms.tensors import convert, devices
from jtransforms.tensors.tensor import Tensor, wrap

VERSION = 1
_VERSION, _PICKLE = "jtransforms/version", "jtransforms/data.pkl"
#: What a pickle may name by default. None of these runs code of the file's choosing.
_HARMLESS = {
    "argparse": "Namespace",
    "builtins": "complex dict float frozenset int list range set slice",
    "collections": "Counter OrderedDict defaultdict deque",
    "datetime": "date datetime timedelta timezone",
    "pathlib": "Path PosixPath PurePosixPath PureWindowsPath WindowsPath",
    "pathlib._local": "Path PosixPath PurePosixPath PureWindowsPath WindowsPath",
    "types": "SimpleNamespace",
    "torch": "Size device",
    "jtransforms": "Generator Size device",
    "jtransforms.serialization": "rebuild_storage rebuild_tensor",
}
_SAFETENSORS = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
} | {
    f"{kind[0].upper()}{bits}": f"{kind}{bits}"
    for kind in ("float", "int", "uint")
    for bits in (8, 16, 32, 64)
}


class _Writer(pickle.Pickler):
    """Puts each array into an entry of its own, once."""

    def __init__(self, file: IO[bytes], archive: zipfile.ZipFile) -> None:
        super().__init__(file, protocol=5)
        self._archive = archive
        self._written: dict[Any, Any] = {}

    def persistent_id(self, thing: Any) -> Any:
        if (entry := self._written.get(id(thing))) is not None:
            return entry[1]
        name = f"jtransforms/{len(self._written)}.npy"
        if (ours := pytorch.as_saved(thing, self._written)) is not None:
            identity: tuple[Any, ...] = ours
        elif isinstance(thing, (np.ndarray, np.generic)) and thing.dtype.kind not in "OV":
            with self._archive.open(name, "w", force_zip64=True) as file:
                np.lib.format.write_array(file, np.asarray(thing), allow_pickle=False)
            identity = "array" if isinstance(thing, np.ndarray) else "scalar", name
        else:
            return None
        self._written[id(thing)] = thing, identity
        return identity


class _Reader(pickle.Unpickler):
    def __init__(self, archive: zipfile.ZipFile, weights_only: bool) -> None:
        super().__init__(io.BytesIO(archive.read(_PICKLE)))
        self._archive, self._weights_only = archive, weights_only
        self._read: dict[Any, Any] = {}

    def persistent_load(self, identity: Any) -> Any:
        kind, source = identity
        key = source if isinstance(source, str) else id(source)
        if key not in self._read:
            if kind in ("array", "scalar"):
                with self._archive.open(source) as file:
                    array = np.lib.format.read_array(file, allow_pickle=False)
                    file.read()  # the checksum is compared at the end
                self._read[key] = source, array if kind == "array" else array[()]
            else:
                self._read[key] = source, pytorch.as_loaded(kind, source)
        return self._read[key][1]

    def find_class(self, module: str, name: str) -> Any:
        if not self._weights_only:
            return super().find_class(module, name)
        if module.partition(".")[0] in ("jtransforms", "torch") and "." not in name:
            found = getattr(importlib.import_module(module.partition(".")[0]), name, None)
            if type(found).__name__ in ("dtype", "DType", "layout", "memory_format"):
                return found
        if name not in _HARMLESS.get(module, "").split():
            raise _Refused(
                f"load: the file names {module}.{name}, and opening it could run any code. If you trust "
                "the file, pass weights_only=False."
            )
        found = super().find_class(module, name)
        # A pickle can set attributes on whatever it is given.
        return functools.partial(found) if module.startswith("jtransforms") else found


class _Refused(pickle.UnpicklingError):
    """A sound file that `load` does not open as it was asked to."""


def _write(thing: Any, file: IO[bytes]) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(_VERSION, str(VERSION))
        _Writer(pickled := io.BytesIO(), archive).dump(thing)
        archive.writestr(_PICKLE, pickled.getvalue())


@api_boundary
def save(obj: Any, f: str | os.PathLike[str] | IO[bytes]) -> None:
    """Write any picklable data, with the dtypes, strides and aliasing of its tensors.

    A file that exists is replaced at once, when all is written. So a failure leaves it as it was.
    """
    if not isinstance(f, (str, os.PathLike)):
        return _write(obj, f)
    path = Path(f).resolve()
    if path.exists() and not path.is_file():  # such as a pipe
        with path.open("wb") as file:
            return _write(obj, file)
    draft = path.with_name(f".{path.name[:100]}.{secrets.token_hex(4)}.part")
    try:
        with draft.open("xb") as file:
            if path.exists():
                shutil.copymode(path, draft)
            _write(obj, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _from_safetensors(data: bytes) -> dict[str, Tensor]:
    def tensor(entry: Any) -> Tensor:
        if (dtype := getattr(dtypes, _SAFETENSORS.get(entry["dtype"], ""), None)) is None:
            raise _Refused(
                f"load: the file has a tensor of type {entry['dtype']}, which jtransforms lacks"
            )
        return wrap(
            convert.from_host(np.frombuffer(entry["data"], dtype.dtype).reshape(entry["shape"]))
        )

    entries = importlib.import_module("safetensors").deserialize(data)
    return {name: tensor(entry) for name, entry in sorted(entries, key=lambda x: x[0])}


def _read(file: IO[bytes], weights_only: bool) -> Any:
    start, head = file.tell(), file.read(9)
    file.seek(start)
    if head[8:] == b"{":
        return _from_safetensors(file.read())
    if not head.startswith((b"PK", b"\x80")):
        raise ValueError("it is no file of jt.save, torch.save or safetensors")
    if head.startswith(b"PK"):
        with zipfile.ZipFile(file) as archive:
            if _VERSION in archive.namelist():
                return _read_archive(archive, weights_only)
            # PyTorch does not compare the checksums, and may have been told not to compute them.
            if any(entry.CRC for entry in archive.infolist()) and (bad := archive.testzip()):
                raise ValueError(f"the checksum of {bad} is wrong")
        file.seek(start)
    try:
        return pytorch.load(file, weights_only)
    except pickle.UnpicklingError as error:
        if "weights_only" in str(error):
            raise _Refused(
                f"load: PyTorch refused the file. If you trust it, pass weights_only=False. {error}"
            ) from None
        raise


def _read_archive(archive: zipfile.ZipFile, weights_only: bool) -> Any:
    if any(entry.compress_type != zipfile.ZIP_STORED for entry in archive.infolist()):
        raise ValueError("it has compressed entries, which jt.save never writes")
    if (version := int(archive.read(_VERSION))) != VERSION:
        raise _Refused(
            f"load: the file has format {version}, and this release of jtransforms reads formats up to "
            f"{VERSION}. Upgrade jtransforms."
        )
    return _Reader(archive, weights_only).load()


@api_boundary
def load(
    f: str | os.PathLike[str] | IO[bytes], map_location: Any = None, *, weights_only: bool = True
) -> Any:
    """Read what `jt.save`, `torch.save` or safetensors wrote. The last two need those libraries.

    Args:
        f: A path, or a binary file that can seek.
        map_location: The device for the tensors. By default it is JAX's default device.
        weights_only: Refuse all but tensors, arrays and plain data, so that the file can run no code.
    """
    if isinstance(f, (str, os.PathLike)):
        with open(f, "rb") as file:
            return load(file, map_location, weights_only=weights_only)
    try:
        with jax.default_device(
            None if map_location is None else devices.device(map_location).jax()
        ):
            return _read(f, weights_only)
    except (_Refused, ImportError):
        raise
    except Exception as error:
        name = getattr(f, "name", "the file")
        raise pickle.UnpicklingError(
            f"load: {name} is damaged, or is no checkpoint: {error}"
        ) from error
