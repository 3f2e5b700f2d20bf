"""How long each teacher takes to label every position of sequences of 256, in float32.

python experiments/teacher_speed.py
"""

import functools
import statistics
import timeit

import jax
from absl import app
from flax import nnx

from srwm_smt import bench, smt

_LENGTH, _VOCABULARY = 256, 17
_SMALL = {"width": 64, "memory_tokens": 4, "heads": 2, "encoder_layers": 2}
_PAPER = {"width": 256, "memory_tokens": 16, "heads": 8, "encoder_layers": 8}
# The teacher's sizes, and the batch size.
_SIZES = {"small": (_SMALL, 8), "paper": (_PAPER, 1)}


def seconds(sizes: dict[str, int], count: int, encoder: str) -> float:
    """Per sequence: the median of three calls, after one that compiles."""
    options = {"context": _LENGTH, "head_size": 64, "encoder": encoder, "rngs": nnx.Rngs(0)}
    teacher = smt.Teacher(_VOCABULARY, **sizes, **options)
    inputs = jax.random.randint(jax.random.key(0), (count, _LENGTH), 0, _VOCABULARY)
    encode = functools.partial(jax.jit(smt.Teacher.encode), teacher, inputs)
    times = timeit.repeat(lambda: encode().block_until_ready(), number=1, repeat=4)
    return statistics.median(times[1:]) / count


def main(_: list[str]) -> None:
    bench.keep_freed_memory()
    for name, size in _SIZES.items():
        slow, fast = (1e3 * seconds(*size, encoder) for encoder in ("windowed", "one_pass"))
        print(f"{name}: windowed {slow:.1f} ms, one pass {fast:.1f} ms, ratio {slow / fast:.1f}")


if __name__ == "__main__":
    app.run(main)
