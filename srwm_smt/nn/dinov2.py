"""The forward pass of DINOv2 (Oquab et al., 2023), on weights named as Transformers names them."""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp

_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def features(weights: Mapping[str, jax.Array], images: jax.Array, heads: int) -> jax.Array:
    """uint8 images [N, S, S, 3 or 1] → the class token [N, D]. The patch size must divide S."""

    def linear(name: str, x: jax.Array) -> jax.Array:
        kernel = weights[f"{name}.weight"]
        return x @ kernel.reshape(len(kernel), -1).T + weights[f"{name}.bias"]

    def norm(name: str, x: jax.Array) -> jax.Array:
        x = jax.nn.standardize(x, epsilon=1e-6)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    embedding, positions = (
        "embeddings.patch_embeddings.projection",
        "embeddings.position_embeddings",
    )
    width, *_, patch = weights[f"{embedding}.weight"].shape
    count, side = len(images), images.shape[1] // patch
    x = (images / 255 - jnp.array(_MEAN)) / jnp.array(_DEVIATION)
    x = x.reshape(count, side, patch, side, patch, 3).transpose(0, 1, 3, 5, 2, 4)
    first, grid = jnp.split(weights[positions][0], [1])
    grid = grid.reshape(math.isqrt(len(grid)), -1, width)
    grid = jax.image.resize(grid, (side, side, width), "cubic", antialias=False)
    h = linear(embedding, x.reshape(count, side * side, -1)) + grid.reshape(-1, width)
    h = jnp.concatenate([(weights["embeddings.cls_token"] + first).repeat(count, 0), h], axis=1)
    for i in range(sum(name.endswith("norm1.weight") for name in weights)):
        layer = f"encoder.layer.{i}"
        x = norm(f"{layer}.norm1", h)
        q, k, v = (
            linear(f"{layer}.attention.attention.{name}", x).reshape(*x.shape[:2], heads, -1)
            for name in ("query", "key", "value")
        )
        y = jax.nn.dot_product_attention(q, k, v).reshape(x.shape)
        h += weights[f"{layer}.layer_scale1.lambda1"] * linear(f"{layer}.attention.output.dense", y)
        y = jax.nn.gelu(linear(f"{layer}.mlp.fc1", norm(f"{layer}.norm2", h)), approximate=False)
        h += weights[f"{layer}.layer_scale2.lambda1"] * linear(f"{layer}.mlp.fc2", y)
    return norm("layernorm", h[:, 0])
