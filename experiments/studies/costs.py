"""The cost of training up to a given step, computed from the config.

A Transformer layer costs 2 FLOPs per weight and token in the forward pass, and 4 in the backward.
Embeddings, heads and attention's scores are left out. Every updater counts as the Transformer's,
whose size it matches.
"""

from typing import NamedTuple

from ml_collections import ConfigDict


class Cost(NamedTuple):
    """`serial_flops` are those on the critical path, if all else were to run at once."""

    tokens: int
    serial_flops: int
    flops: int


def _weights(config: ConfigDict, part: str) -> int:
    sizes = config.model
    layer = 4 * sizes.width * sizes.heads * sizes.head_size + 8 * sizes.width**2
    return sizes[f"{part}_layers"] * layer


def of_step(config: ConfigDict, phase: str) -> Cost:
    """One update's cost, with the windowed teacher."""
    encoder, decoder, updater = (_weights(config, x) for x in ("encoder", "decoder", "updater"))
    context, memory, section = config.model.context, config.model.memory_tokens, config[phase]
    encode, update, read = (context + memory) * encoder, (memory + 1) * updater, memory * decoder
    if phase == "smt":
        splits = section.splits or config.task.length + 1
        inputs = context + splits + max(section.future - 2, 0)
        serial = 6 * (encoder + max(decoder, updater))
        work = _teacher_work(config) + 6 * splits * update
    elif phase == "dmt":
        steps = section.rollout - 1
        back = max(4 * updater * min(section.truncate or steps, steps), 6 * decoder)
        inputs, serial = context + steps, 2 * encoder + 2 * updater * steps + back
        labels = steps // section.label_every
        reached = min(steps, labels * (section.truncate or steps))  # Steps with a gradient.
        work = 2 * (labels + 1) * encode + (2 * steps + 4 * reached) * update + 6 * steps * read
    else:
        inputs, serial = section.rollout, 6 * (updater * section.rollout + decoder)
        work = 6 * section.rollout * (update + read)
    return Cost(section.batch_size * inputs, serial, section.batch_size * work)


def until(config: ConfigDict, step: int) -> Cost:
    """The cost of a run's first `step` updates."""
    first = min(step, config.smt.steps)
    steps = {"bptt": step} if config.method == "bptt" else {"smt": first, "dmt": step - first}
    spent = [[count * x for x in of_step(config, phase)] for phase, count in steps.items()]
    return Cost(*map(sum, zip(*spent, strict=True)))


def teacher_flops(config: ConfigDict, step: int) -> int:
    """All the work of the encoder and the decoder in SMT's first `step` updates."""
    return step * config.smt.batch_size * _teacher_work(config)


def _teacher_work(config: ConfigDict) -> int:
    splits, memory = config.smt.splits or config.task.length + 1, config.model.memory_tokens
    encoder = (splits + 1) * (config.model.context + memory) * _weights(config, "encoder")
    decoder = splits * (memory + config.smt.future - 1) * _weights(config, "decoder")
    return 6 * (encoder + decoder)
