"""The delta rule's kernels: one pass along time for the outputs, and three for the gradient.

With S′ the decayed matrix before a write, u = β(v − kS′) what is written, and G the cotangent of
the matrix after it from later steps only:

    d_u = k (G + qᵀ d_y),   d_v = β d_u,   d_β = d_u · (v − kS′)
    d_q = d_y S′ᵀ + (u · d_y) k
    d_k = u Gᵀ − d_v S′ᵀ + (u · d_y) q

Once u and d_v are known, S and G can be run again transposed, to give the products with S′ᵀ and Gᵀ.
So each pass holds one matrix, sums only over its rows, and may divide its columns among programs.
No pass undoes a decay, and no matrix is kept for the gradient. Padding holds zeros throughout.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from srwm_smt.ops.pallas.kernel import Chunk, Kernel, kept, load, store
from srwm_smt.ops.pallas.layout import Arrays, Layout
from srwm_smt.ops.sharding import vary_like

_Step = Callable[[Layout, jax.Array, Arrays], tuple[jax.Array, tuple[jax.Array, ...]]]
"""(layout, matrix, one step's keys, values and scalars by name) → the matrix, and some values."""


class _Operands(NamedTuple):
    q: jax.Array
    k: jax.Array
    v: jax.Array
    beta: jax.Array
    """[B, T, H, 1]."""
    log_decay: jax.Array | None
    """[B, T, H, 1 or d_k]."""
    state: jax.Array
    reset: jax.Array | None


def delta_rule(
    backend: ModuleType,
    *arrays: jax.Array,
    reset: jax.Array | None,
    mask: jax.Array | None = None,
    interpret: Any,
) -> tuple[jax.Array, jax.Array]:
    """q, k, v, β, any log decay, and S → y and the last S. The zeros under a mask leave S alone."""
    q, k, v, beta, *gates, state = arrays
    log_decay = gates[0].reshape(*beta.shape, -1) if gates else None
    operands = _Operands(q, k, v, beta[..., None], log_decay, state, reset)
    return _recurrence(backend, interpret, operands)


def _forget(layout: Layout, matrix: jax.Array, now: Arrays) -> jax.Array:
    shares = (now.keys, layout.column), (now.values, layout.row), (now.scalars, layout.spread)
    for vectors, broadcast in shares:
        if "decay" in vectors:
            matrix *= broadcast(vectors["decay"], matrix)
    if now.scalars["kept"] is None:
        return matrix
    return layout.where(now.scalars["kept"], matrix, layout.zeros(matrix))


def _outputs(layout: Layout, s: jax.Array, now: Arrays) -> tuple[jax.Array, Any]:
    """Gives y and v − kS′."""
    s, k = _forget(layout, s, now), now.keys["k"]
    error = now.values["v"] - layout.read(k, s)
    s = layout.write(k, layout.values.spread(now.scalars["beta"], error) * error, s)
    return s, (layout.read(now.keys["q"], s), error)


def _cotangents(layout: Layout, g: jax.Array, now: Arrays) -> tuple[jax.Array, Any]:
    """Gives d_u, backwards in time."""
    g, k = layout.write(now.keys["q"], now.values["d_y"], g), now.keys["k"]
    d_u = layout.read(k, g)
    g = layout.write(k, layout.values.spread(-now.scalars["beta"], d_u) * d_u, g)
    return _forget(layout, g, now), (d_u,)


def _through_state(layout: Layout, s: jax.Array, now: Arrays) -> tuple[jax.Array, Any]:
    """Gives d_y S′ᵀ and d_v S′ᵀ. The matrix is Sᵀ."""
    s, keys = _forget(layout, s, now), now.keys
    reads = layout.read(keys["d_y"], s), layout.read(keys["d_v"], s)
    return layout.write(keys["u"], now.values["k"], s), reads


def _through_cotangent(layout: Layout, g: jax.Array, now: Arrays) -> tuple[jax.Array, Any]:
    """Gives u Gᵀ, backwards in time. The matrix is Gᵀ."""
    keys, values = now.keys, now.values
    read = layout.read(keys["u"], g)
    g = layout.write(keys["d_v"], -values["k"], layout.write(keys["d_y"], values["q"], g))
    return _forget(layout, g, now), (read,)


def _sweep(
    step: _Step, layout: Layout, reverse: bool, given: Arrays, results: Arrays, chunk: Chunk, m: Any
) -> jax.Array:
    def time(i: jax.Array) -> jax.Array:
        return chunk.stop - 1 - i if reverse else chunk.start + i

    def advance(i: jax.Array, matrix: jax.Array) -> tuple[jax.Array, Any]:
        return step(layout, matrix, Arrays(*load(given[:3], time(i))))

    def emit(i: jax.Array, values: tuple[jax.Array, ...]) -> None:
        store(results.values, values[: len(results.values)], time(i))

    return layout.loop(chunk.stop - chunk.start, advance, emit, m)


def _run(
    backend: ModuleType,
    interpret: Any,
    x: _Operands,
    step: _Step,
    given: Arrays,
    *,
    count: int,
    reverse: bool = False,
    transposed: bool = False,
) -> tuple[list[jax.Array], jax.Array]:
    """The first `count` of the step's values, [B, T, H, n] each, and the last matrix."""
    (batch, length, heads, _), (rows, columns) = x.k.shape, given.carry.shape[-2:]
    given = given._replace(scalars={"kept": kept(x.reset, heads), **(given.scalars or {})})
    if x.log_decay is not None:
        by_channel = given.values if transposed else given.keys
        (given.scalars if x.log_decay.shape[-1] == 1 else by_channel)["decay"] = jnp.exp(
            x.log_decay
        )
    layout = backend.layout_for_columns(rows, columns, interpret)
    kernel = Kernel(backend, layout, batch, length, heads, interpret)
    packed, sweep = kernel.pack(given), functools.partial(_sweep, step, layout, reverse)
    wanted = Arrays(values=[*packed.values.values()][:1] * count, carry=packed.carry)
    results = kernel.launch(f"delta_rule{step.__name__}", sweep, packed, wanted, reverse=reverse)
    values = [kernel.unpack_sequence(value, columns) for value in results.values]
    return values, kernel.unpack_block(results.carry, given.carry)


def _forward(backend: ModuleType, interpret: Any, x: _Operands, count: int) -> Any:
    given = Arrays({"q": x.q, "k": x.k}, {"v": x.v}, {"beta": x.beta}, x.state)
    return _run(backend, interpret, x, _outputs, given, count=count)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _recurrence(backend: ModuleType, interpret: Any, x: _Operands) -> tuple[jax.Array, jax.Array]:
    (y,), last = _forward(backend, interpret, x, count=1)
    return y, last


def _recurrence_forward(backend: ModuleType, interpret: Any, x: _Operands) -> tuple[Any, Any]:
    (y, error), last = _forward(backend, interpret, x, count=2)
    return (y, last), (x._replace(v=None), error)  # type: ignore[arg-type]


def _recurrence_backward(
    backend: ModuleType, interpret: Any, residuals: Any, cotangents: Any
) -> tuple[_Operands]:
    (x, error), (d_y, d_last) = residuals, cotangents
    run, q, k = functools.partial(_run, backend, interpret, x), x.q, x.k
    given = Arrays({"q": q, "k": k}, {"d_y": d_y}, {"beta": x.beta}, d_last)
    (d_u,), d_state = run(_cotangents, given, count=1, reverse=True)

    u, d_v = x.beta * error, x.beta * d_u
    keys = {"u": u, "d_y": d_y, "d_v": d_v}
    given = Arrays(keys, {"k": k}, carry=x.state.mT)
    (for_q, for_read), _ = run(_through_state, given, count=2, transposed=True)
    given = Arrays(keys, {"q": q, "k": k}, carry=d_last.mT)
    (for_write,), _ = run(_through_cotangent, given, count=1, reverse=True, transposed=True)

    same_step = (u * d_y).sum(-1, keepdims=True)
    d_q, d_k = for_q + same_step * k, for_write - for_read + same_step * q
    d_beta, d_log_decay = (d_u * error).sum(-1, keepdims=True), None
    if x.log_decay is not None:
        first, changes = (d_state * x.state).sum(-1), k * (for_read + for_write) - q * for_q
        d_log_decay = _decay_cotangent(first, changes, x)
    return (_Operands(d_q, d_k, d_v, d_beta, d_log_decay, d_state, None),)


def _decay_cotangent(first: jax.Array, changes: jax.Array, x: Any) -> jax.Array:
    """From its value at the first step, [B, H, d_k], and its change at each, [B, T, H, d_k]."""
    terms = jnp.concatenate([first[:, None], changes[:, :-1]], axis=1)
    if x.log_decay.shape[-1] == 1:
        terms = terms.sum(-1, keepdims=True)
    if x.reset is None:
        return terms.cumsum(1)

    def join(earlier: Any, later: Any) -> Any:
        return jnp.where(later[1], 0, earlier[0]) + later[0], earlier[1] | later[1]

    reset = vary_like(x.reset[..., None, None], terms)
    return jax.lax.associative_scan(join, (jnp.where(reset, 0, terms), reset), axis=1)[0]


_recurrence.defvjp(_recurrence_forward, _recurrence_backward)
