"""Features from a frozen DINOv2, whose weights come from Hugging Face or from a folder."""

import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from tqdm.auto import tqdm

from srwm_smt.data import archives, folders
from srwm_smt.errors import InputError, summary
from srwm_smt.nn import dinov2

_IMAGES_AT_ONCE = 16
_features = jax.jit(dinov2.features, static_argnums=2)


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


@functools.lru_cache(1)
def _weights(model: str) -> dict[str, jax.Array]:
    with archives.reading(path := _file(model, "model.safetensors")):
        return jax.device_put(safetensors.numpy.load_file(path))


def _blocks(model: str, images: np.ndarray, invert: bool = False) -> Iterator[np.ndarray]:
    sizes = settings(model)
    if images.shape[1] % sizes["patch_size"]:
        raise InputError(
            f"images.size must be a multiple of {sizes['patch_size']} for {model}; "
            f"got {images.shape[1]}."
        )
    for start in tqdm(range(0, len(images), _IMAGES_AT_ONCE), "features", delay=2, mininterval=10):
        block = images[np.arange(start, start + _IMAGES_AT_ONCE).clip(max=len(images) - 1)]
        found = _features(
            _weights(model), 255 - block if invert else block, sizes["num_attention_heads"]
        )
        yield np.asarray(found)[: len(images) - start]


def features(model: str, images: np.ndarray) -> np.ndarray:
    """uint8 images [N, S, S, C] → [N, F]."""
    return np.concatenate(list(_blocks(model, images)))


def cached_features(model: str, images: np.ndarray, invert: bool) -> np.ndarray:
    """As `features`. Those of decoded files are computed once, and memory-mapped."""
    if not isinstance(images, np.memmap):
        return features(model, 255 - images if invert else images)

    def write(path: Path) -> None:
        with path.open("wb") as out:
            out.writelines(block.tobytes() for block in _blocks(model, images, invert))

    sources = [Path(str(images.filename)), _file(model, "model.safetensors")]
    path = folders.cached(sources, f"dinov2-1-{invert}", write)
    return np.memmap(path, np.float32, "r").reshape(len(images), -1)
