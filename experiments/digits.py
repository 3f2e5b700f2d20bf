"""Asks a classifier of real digits what it makes of the samples of runs of smt/mnist.

    python experiments/digits.py --output=digits.png runs/mnist

For real test digits and for each run, it prints the fraction that get a probability over 0.9, and
each digit's fraction of those. The picture has the last run's first samples, each above its
nearest training image.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import app, flags, logging
from flax import nnx
from PIL import Image
from suite import mnist

import srwm_smt

_OUTPUT = flags.DEFINE_string("output", None, "The picture.", required=True)
_SIDE, _SAMPLES, _SHOWN, _STEPS = 28, 1000, 24, 2000


def classifier(pixels: np.ndarray, labels: np.ndarray) -> nnx.Module:
    """A small convolutional net, from images [N, 28, 28] to logits."""
    rngs, rng = nnx.Rngs(0), np.random.default_rng(0)
    model = nnx.Sequential(
        lambda x: x[..., None] / 255,
        nnx.Conv(1, 16, (5, 5), 2, rngs=rngs),
        nnx.relu,
        nnx.Conv(16, 32, (5, 5), 2, rngs=rngs),
        lambda x: nnx.relu(x).reshape(len(x), -1),
        nnx.Linear(32 * 7 * 7, 10, rngs=rngs),
    )
    optimizer = nnx.Optimizer(
        model, optax.adam(optax.linear_schedule(3e-3, 0, _STEPS)), wrt=nnx.Param
    )

    @nnx.jit
    def step(model: nnx.Module, optimizer: nnx.Optimizer, x: jax.Array, y: jax.Array) -> None:
        loss = optax.softmax_cross_entropy_with_integer_labels
        optimizer.update(model, nnx.grad(lambda model: loss(model(x), y).mean())(model))

    for rows in rng.integers(len(labels), size=(_STEPS, 64)):
        step(model, optimizer, pixels[rows], labels[rows])
    return model


def samples(workdir: str) -> np.ndarray:
    """[1000, 28, 28], at temperature 1. An image's first input is a blank."""
    params, initial_state, step = srwm_smt.load(workdir).functions()

    def draw(carry: tuple[jax.Array, object], key: jax.Array) -> tuple[object, jax.Array]:
        logits, state = step(params, *carry)
        pixel = jax.random.categorical(key, logits)
        return (pixel, state), pixel

    start = jnp.zeros(_SAMPLES, jnp.int32), initial_state(params, _SAMPLES)
    _, drawn = jax.lax.scan(draw, start, jax.random.split(jax.random.key(0), _SIDE**2))
    return np.uint8(drawn.T).reshape(-1, _SIDE, _SIDE)


def main(arguments: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    (pixels, labels), (real, truth) = mnist("train"), mnist("t10k")
    model = classifier(pixels, labels)
    print(f"The classifier's test accuracy: {(model(real).argmax(1) == truth).mean():.4f}")
    for name in ("real digits", *arguments[1:]):
        images = real[:_SAMPLES] if name == "real digits" else samples(name)
        found = np.asarray(nnx.softmax(model(images)))
        sure = found.argmax(1)[found.max(1) > 0.9]
        shares = (np.bincount(sure, minlength=10) / max(len(sure), 1)).round(3).tolist()
        print(f"{name}: {len(sure) / _SAMPLES:.3f} over 0.9; by digit {shares}")

    shown, known = images[:_SHOWN], np.float32(pixels).reshape(len(pixels), -1)
    distances = np.square(known).sum(1) - 2.0 * shown.reshape(_SHOWN, -1) @ known.T
    rows = [np.hstack(shown), np.hstack(pixels[distances.argmin(1)])]
    Image.fromarray(255 - np.vstack(rows)).save(_OUTPUT.value)


if __name__ == "__main__":
    app.run(main)
