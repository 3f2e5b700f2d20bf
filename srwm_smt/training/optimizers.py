"""Optimisers and their schedules."""

import jax.numpy as jnp
import optax

from srwm_smt.training.parameters import Params


def schedule(name: str, peak: float, steps: int, warmup_share: float) -> optax.Schedule:
    """A linear warm-up to `peak`, then constant, a fall to zero at `steps`, or 1 / √step."""
    if name == "inverse_sqrt":
        top = max(steps * warmup_share, 1)
        return lambda done: peak * jnp.minimum((done + 1) / top, jnp.sqrt(top / (done + 1)))
    warmup = int(steps * warmup_share)
    rise = optax.linear_schedule(peak / (warmup + 1), peak, max(warmup, 1))
    rest = {
        "constant": optax.constant_schedule(peak),
        "cosine": optax.cosine_decay_schedule(peak, max(steps - warmup, 1)),
        "linear": optax.linear_schedule(peak, 0.0, max(steps - warmup, 1)),
    }
    return optax.join_schedules([rise, rest[name]], [warmup])


def adamw(
    rate: optax.Schedule,
    *,
    weight_decay: float,
    clip_norm: float,
    b2: float,
    eps: float,
) -> optax.GradientTransformation:
    """AdamW with b1 = 0.9, after clipping each top-level module's gradient to `clip_norm`."""
    adam = optax.adamw(rate, b1=0.9, b2=b2, eps=eps, weight_decay=weight_decay)
    return optax.chain(_clip_each_module(clip_norm), adam)


def _clip_each_module(max_norm: float) -> optax.GradientTransformation:
    clip = optax.clip_by_global_norm(max_norm) if max_norm else optax.identity()

    def update(gradients: Params, _: Params | None) -> Params:
        clipped = {}
        for module in sorted({name.split("/")[0] for name in gradients}):
            part = {name: g for name, g in gradients.items() if name.split("/")[0] == module}
            clipped.update(clip.update(part, optax.EmptyState())[0])
        return clipped

    return optax.stateless(update)
