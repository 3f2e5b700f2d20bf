"""IMPALA's learner (Espeholt et al., 2018): V-trace, the loss, and the optimiser."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from srwm_smt.environments.interface import Frame
from srwm_smt.ops import sharding
from srwm_smt.rl.agent import Agent


class Unroll(NamedTuple):
    """T steps of B environments. The last frame is the first of their next unroll.

    Attributes:
        frames: [B, T + 1, ...].
        actions: [B, T], each taken at its frame.
        logits: [B, T, actions], of the policy μ that chose them.
        state: the actor's, before the first frame.
        cut_values: [B, T]. Where a time limit ended an episode, the actor's value of the frame
            that it ended on; elsewhere 0.
    """

    frames: Frame
    actions: Any
    logits: Any
    state: Any
    cut_values: Any = 0.0


def vtrace(
    log_ratios: jax.Array, rewards: jax.Array, discounts: jax.Array, values: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The value targets v and the advantages A, [B, T] each, and both constants.

    `log_ratios` is log π(a) / μ(a). It, `rewards` and `discounts` are [B, T]; `values` [B, T + 1].
    """
    rho, values = jax.lax.stop_gradient((jnp.exp(jnp.minimum(log_ratios, 0)), values))
    now, later = values[:, :-1], values[:, 1:]
    deltas = rho * (rewards + discounts * later - now)

    def back(excess: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        delta, trace = step
        excess = delta + trace * excess  # v_t − V_t
        return excess, excess

    steps = deltas.T, (discounts * rho).T
    targets = now + jax.lax.scan(back, jnp.zeros_like(now[:, 0]), steps, reverse=True)[1].T
    next_targets = jnp.concatenate([targets[:, 1:], values[:, -1:]], axis=1)
    return targets, rho * (rewards + discounts * next_targets - now)


def terms(
    logits: jax.Array, values: jax.Array, unroll: Unroll, discount: float, reward_scale: float = 0.0
) -> dict[str, jax.Array]:
    """The parts of the loss at each step, [B, T], from logits [B, T, A] and values [B, T + 1]."""
    log_pi, log_mu = jax.nn.log_softmax(logits), jax.nn.log_softmax(unroll.logits)
    taken, taken_by_mu = (
        jnp.take_along_axis(x, unroll.actions[..., None], -1)[..., 0] for x in (log_pi, log_mu)
    )
    rewards = unroll.frames.reward[:, 1:]
    rewards = reward_scale * rewards if reward_scale else jnp.clip(rewards, -1, 1)
    rewards += discount * unroll.cut_values
    discounts = discount * (unroll.frames.elapsed[:, 1:] > 0)
    targets, advantages = vtrace(taken - taken_by_mu, rewards, discounts, values)
    return {
        "policy_loss": -advantages * taken,
        "value_loss": jnp.square(targets - values[:, :-1]),
        "entropy": -(jnp.exp(log_pi) * log_pi).sum(-1),
        "divergence_from_actor": (jnp.exp(log_mu) * (log_mu - log_pi)).sum(-1),
    }


def total(parts: dict[str, jax.Array], value_weight: float, entropy_weight: float) -> jax.Array:
    """L = Σ[−A log π(a) + value_weight (v − V)² − entropy_weight · entropy], over B and T."""
    value, entropy = value_weight * parts["value_loss"], entropy_weight * parts["entropy"]
    return (parts["policy_loss"] + value - entropy).sum()


def loss(
    agent: Agent,
    unroll: Unroll,
    *,
    discount: float,
    value_weight: float,
    entropy_weight: float,
    reward_scale: float = 0.0,
) -> tuple[jax.Array, dict[str, jax.Array]]:
    """Replays the unroll from the actor's state. Returns L over all devices, and means by step."""
    logits, values, state = agent(*unroll.frames, unroll.state)
    parts = terms(logits[:, :-1], values, unroll, discount, reward_scale)
    metrics = {name: part.mean() for name, part in parts.items()}
    if (norm := agent.core.fast_weight_norm(state)) is not None:
        metrics["max_fast_weight_norm"] = jax.lax.stop_gradient(norm)
    return sharding.total(total(parts, value_weight, entropy_weight)), metrics


def optimizer(
    rate: optax.Schedule, *, name: str, eps: float, weight_decay: float, clip_norm: float
) -> optax.GradientTransformation:
    """PyTorch's RMSProp with a decay of 0.99, or Adam, after clipping the whole gradient."""
    rms = optax.scale_by_rms(0.99, eps, initial_scale=0.0, eps_in_sqrt=False)
    return optax.chain(
        optax.clip_by_global_norm(clip_norm) if clip_norm else optax.identity(),
        rms if name == "rmsprop" else optax.scale_by_adam(eps=eps),
        optax.add_decayed_weights(weight_decay),
        optax.scale_by_learning_rate(rate),
    )
