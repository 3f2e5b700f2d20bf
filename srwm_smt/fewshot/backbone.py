"""Features from a frozen DINOv2."""

import functools

import jax
import numpy as np
from tqdm.auto import tqdm

from srwm_smt.data import backbones
from srwm_smt.errors import InputError
from srwm_smt.nn import dinov2

_IMAGES_AT_ONCE = 16
_features = jax.jit(dinov2.features, static_argnums=2)


@functools.lru_cache(1)
def _weights(model: str) -> dict[str, jax.Array]:
    return jax.device_put(backbones.weights(model))


def features(model: str, images: np.ndarray, invert: bool = False) -> np.ndarray:
    """uint8 images [N, S, S, C] → [N, F]."""
    sizes = backbones.settings(model)
    if images.shape[1] % sizes["patch_size"]:
        raise InputError(
            f"images.size must be a multiple of {sizes['patch_size']} for {model}; "
            f"got {images.shape[1]}."
        )
    blocks = []
    for start in tqdm(range(0, len(images), _IMAGES_AT_ONCE), "features", delay=2, mininterval=10):
        block = images[np.arange(start, start + _IMAGES_AT_ONCE).clip(max=len(images) - 1)]
        block = 255 - block if invert else block
        blocks.append(np.asarray(_features(_weights(model), block, sizes["num_attention_heads"])))
    return np.concatenate(blocks)[: len(images)]
