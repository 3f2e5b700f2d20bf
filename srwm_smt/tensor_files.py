"""Named arrays and a JSON record, as one safetensors file with a checksum."""

import json
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.numpy

from srwm_smt import storage
from srwm_smt.errors import InputError, summary
from srwm_smt.storage import PathLike

_SUFFIX = ".safetensors"


def write(path: PathLike, arrays: Mapping[str, Any], record: dict[str, Any]) -> None:
    """Replaces the file atomically."""
    if storage.as_path(path).suffix != _SUFFIX:  # So that a typo overwrites no other file.
        raise InputError(f"The file's name must end in {_SUFFIX}, got {path}.")
    # A state's record is empty, and a model's is not.
    kind, start = ("an exported model", rb'\{\\"') if record else ("a saved state", rb"\{\}")
    storage.check_replaceable(storage.as_path(path), kind, rb'.{8}\{.*?"srwm_smt": ?"' + start)
    arrays, text = {k: np.asarray(x, order="C") for k, x in arrays.items()}, json.dumps(record)
    metadata = {"srwm_smt": text, "checksum": _checksum(arrays, text)}
    storage.write_whole(storage.as_path(path), safetensors.numpy.save(arrays, metadata))


def read(path: PathLike) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Returns the arrays and the record that `write` was given."""
    if not (path := storage.as_path(path)).is_file():
        raise InputError(f"There is no file {path}.")
    content = path.read_bytes()
    try:
        arrays = safetensors.numpy.load(content)
        # The library gives the metadata of local files only.
        metadata = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        text, checksum = (metadata["__metadata__"][name] for name in ("srwm_smt", "checksum"))
        if checksum != _checksum(arrays, text):
            raise ValueError("its checksum does not match")
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{path} is damaged, or was not written by srwm_smt ({summary(error)})."
        ) from None
    return arrays, json.loads(text)


def _checksum(arrays: Mapping[str, np.ndarray], text: str) -> str:
    total = zlib.crc32(text.encode())
    for name, x in sorted(arrays.items()):
        total = zlib.crc32(f"{name} {x.dtype} {x.shape}".encode() + x.tobytes(), total)
    return str(total)
