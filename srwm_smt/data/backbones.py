"""The files of a pretrained DINOv2, from Hugging Face or a folder, and a cache of its features."""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from srwm_smt.data import archives, folders
from srwm_smt.errors import InputError, summary


@functools.cache
def _file(model: str, name: str) -> Path:
    if (folder := Path(model).expanduser()).is_dir():
        return folder / name
    import huggingface_hub  # Imported late, to keep other runs quick to start.

    try:
        return Path(huggingface_hub.hf_hub_download(model, name))
    except Exception as error:  # The hub and its HTTP client each raise their own kinds.
        raise InputError(
            f"vision.backbone, {model!r}, is no folder and cannot be downloaded ({summary(error)})."
        ) from None


def settings(model: str) -> dict[str, Any]:
    """The model's config.json."""
    with archives.reading(path := _file(model, "config.json")):
        found = json.loads(path.read_bytes())
    if found.get("model_type") != "dinov2" or found.get("use_swiglu_ffn"):
        raise InputError(
            f"vision.backbone must be a small, base or large DINOv2; {model!r} is not. Save "
            "another model's features as a table, and name that with data.path."
        )
    return found


def weights(model: str) -> dict[str, np.ndarray]:
    """Its parameters, by the names that Transformers gives them."""
    with archives.reading(path := _file(model, "model.safetensors")):
        return safetensors.numpy.load_file(path)


def cached_features(
    model: str, compute: Callable[..., np.ndarray], images: np.ndarray, invert: bool
) -> np.ndarray:
    """`compute(model, images, invert)`. Those of decoded files are kept, and memory-mapped."""
    if not isinstance(images, np.memmap):
        return compute(model, images, invert)
    sources = [Path(str(images.filename)), _file(model, "model.safetensors")]
    path = folders.cached(
        sources, f"dinov2-1-{invert}", lambda path: compute(model, images, invert).tofile(path)
    )
    return np.memmap(path, np.float32, "r").reshape(len(images), -1)
