"""Optimisers and their schedules."""

from typing import Any

import jax.numpy as jnp
import optax

from srwm_smt.training.parameters import Params

# `GatedDeltaNet`'s rates of forgetting, for which zero is no natural value.
_NO_WEIGHT_DECAY = ("/decay_log_scale", "/decay_step_bias")
_OUTER = {"embed", "head", "convolution"}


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

    def decay(updates: Params, params: Any) -> Params:
        exempt = {name: x for name, x in updates.items() if name.endswith(_NO_WEIGHT_DECAY)}
        return optax.tree.add_scale(updates, weight_decay, params) | exempt

    # `optax.adamw`, whose `mask` would change the layout of its state in checkpoints.
    scale = optax.scale_by_adam(b1=0.9, b2=b2, eps=eps)
    adam = optax.chain(scale, optax.stateless(decay), optax.scale_by_learning_rate(rate))
    return optax.chain(_clip_each_module(clip_norm), adam)


def muon(
    rate: optax.Schedule, *, weight_decay: float, clip_norm: float, b2: float, eps: float
) -> optax.GradientTransformation:
    """Muon (Jordan et al., 2024) for hidden linear maps, and Adam with no decay for all else.

    Its updates are scaled to Adam's size (Liu et al., 2025), so that one rate serves both.
    """

    def axes(name: str, x: Any) -> Any:
        is_hidden = (
            name.endswith("/kernel")
            and getattr(x, "ndim", 0) == 2
            and not _OUTER & {*name.split("/")}
        )
        return optax.contrib.MuonDimensionNumbers() if is_hidden else None

    both = optax.contrib.muon(
        rate,
        eps=eps,
        weight_decay=weight_decay,
        adam_b2=b2,
        muon_weight_dimension_numbers=lambda params: {k: axes(k, x) for k, x in params.items()},
        consistent_rms=0.2,
    )
    return optax.chain(_clip_each_module(clip_norm), both)


def _clip_each_module(max_norm: float) -> optax.GradientTransformation:
    clip = optax.clip_by_global_norm(max_norm) if max_norm else optax.identity()

    def update(gradients: Params, _: Params | None) -> Params:
        clipped = {}
        for module in sorted({name.split("/")[0] for name in gradients}):
            part = {name: g for name, g in gradients.items() if name.split("/")[0] == module}
            clipped.update(clip.update(part, optax.EmptyState())[0])
        return clipped

    return optax.stateless(update)


OPTIMIZERS = {"adamw": adamw, "muon": muon}
