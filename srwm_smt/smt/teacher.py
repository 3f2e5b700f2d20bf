"""SMT's teacher: an encoder that invents memories, and a decoder that predicts from them."""

import functools
from collections.abc import Callable
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from srwm_smt.data.sequences import Sequences
from srwm_smt.errors import InputError, unknown_name
from srwm_smt.nn.basic import linear, unit_rms
from srwm_smt.nn.chrono import RecurrentEncoder
from srwm_smt.nn.prefixes import encode_prefixes
from srwm_smt.nn.short_convolution import ShortConvolution
from srwm_smt.nn.transformer import Transformer
from srwm_smt.ops.sharding import masked_mean
from srwm_smt.smt.heads import TokenHead, scores_of, token_embedding

Encoder = Literal["windowed", "one_pass", "recurrent"]

# The windowed encoder runs once for each position. This many at a time bounds its memory.
_POSITIONS_AT_ONCE = 8


def learned_tokens(count: int, width: int, rngs: nnx.Rngs) -> nnx.Param:
    """[count, width], starting at N(0, 1)."""
    return nnx.Param(jax.random.normal(rngs.params(), (count, width), jnp.float32))


class MemorySpace(nnx.Module):
    """Maps a network's K tokens to a memory and back. A `bottleneck` b gives [..., 1, b]."""

    def __init__(
        self, shape: tuple[int, int], bottleneck: int, rngs: nnx.Rngs, normalize: Any = unit_rms
    ) -> None:
        self.shape, self.bottleneck, self.normalize = shape, bottleneck, normalize
        if bottleneck:
            self.down = linear(shape[0] * shape[1], bottleneck, dtype=jnp.float32, rngs=rngs)
            self.up = linear(bottleneck, shape[0] * shape[1], dtype=jnp.float32, rngs=rngs)

    def memory(self, tokens: jax.Array) -> jax.Array:
        """A network's outputs [..., K, D] → a memory."""
        tokens = self.normalize(tokens.astype(jnp.float32))
        return self.down(tokens.reshape(*tokens.shape[:-2], 1, -1)) if self.bottleneck else tokens

    def tokens(self, memory: jax.Array) -> jax.Array:
        """A memory → a network's inputs [..., K, D]."""
        if self.bottleneck:
            return self.up(memory).reshape(*memory.shape[:-2], *self.shape)
        return memory


class Teacher(nnx.Module):
    """An encoder of the past as a memory, and a Transformer that predicts the future from it.

    See Kumar and Isola (2026), arXiv:2606.06479.

    Args:
        vocabulary: inputs and targets are ids below it. None needs `embedding` and `head`.
        width: D, of the Transformers and of a memory token.
        context: Tc, how many inputs the encoder reads, up to and including x_t.
        memory_tokens: K. A memory is [K, D].
        heads: attention heads in a layer.
        head_size: features in a head, a multiple of 4. It need not divide the width.
        ff_width: the hidden width of a feedforward layer. 0 means 4D.
        encoder_layers: the encoder's depth.
        decoder_layers: the decoder's depth.
        encoder: "one_pass" gives every memory of a sequence in one causal pass. "windowed" is
            the paper's, which makes a bidirectional pass for each t. "recurrent" is no Transformer,
            but K × D gated averages, in time linear in T. It reads all of a
            sequence, and `context` is the longest span with which its averages start.
        short_convolution: adds a causal convolution of width 4 to the encoder's inputs, and the
            newest of them to its registers. It then need not learn to attend to its neighbours.
        bottleneck: b > 0 maps each memory linearly to [1, b], after `normalize`.
        normalize: [..., D] → [..., D], applied to each memory token. The default scales to unit
            RMS; `jnp.tanh` gives the range of a plain GRU's state.
        embedding: (width, rngs) → a module from inputs [...] to [..., D].
        head: (width, dtype, rngs) → a module from [..., D] to predictions. Its method
            `scores(predictions, targets)` returns a dictionary with a "loss" for each position.
        fused_attention: allows cuDNN's attention on a GPU.
        dtype: of matrix products. Parameters and memories are float32.
        rngs: for the initial parameters.
    """

    def __init__(
        self,
        vocabulary: int | None,
        width: int,
        *,
        context: int,
        memory_tokens: int = 2,
        heads: int = 2,
        head_size: int = 32,
        ff_width: int = 0,
        encoder_layers: int = 2,
        decoder_layers: int = 1,
        encoder: str = "one_pass",
        short_convolution: bool = False,
        bottleneck: int = 0,
        normalize: Callable[[jax.Array], jax.Array] = unit_rms,
        embedding: Callable[..., Any] | None = None,
        head: Callable[..., Any] | None = None,
        fused_attention: bool = True,
        dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        if encoder not in get_args(Encoder):
            raise unknown_name("encoder", encoder, get_args(Encoder))
        if vocabulary:
            embedding = embedding or functools.partial(token_embedding, vocabulary)
            head = head or functools.partial(TokenHead, vocabulary)
        if not (embedding and head):
            raise InputError("A teacher needs a vocabulary, or both an embedding and a head.")
        block: dict[str, Any] = {"heads": heads, "head_size": head_size, "dtype": dtype}
        block |= {"ff_width": ff_width, "fused_attention": fused_attention, "rngs": rngs}
        self.context, self.one_pass = context, encoder != "windowed"
        self.embed = embedding(width, rngs)
        self.encoder: Any
        if encoder == "recurrent":
            sizes = {"layers": encoder_layers, "units": memory_tokens * width, "longest": context}
            self.encoder = RecurrentEncoder(width, dtype=dtype, rngs=rngs, **sizes)
        else:
            self.encoder = Transformer(width, layers=encoder_layers, causal=False, **block)
        self.decoder = Transformer(width, layers=decoder_layers, causal=True, **block)
        self.head = head(width, dtype, rngs)
        self.space = MemorySpace((memory_tokens, width), bottleneck, rngs, normalize)
        self.registers = learned_tokens(memory_tokens, width, rngs)
        self.convolution = ShortConvolution(width, rngs) if short_convolution else None

    def _encoder_inputs(self, tokens: jax.Array, ends: Any) -> tuple[jax.Array, jax.Array]:
        """Embedded inputs [B, T, D] → those for the encoder, and its registers [B, N, K, D]."""
        registers = jnp.tile(self.registers[...], (len(tokens), len(ends), 1, 1))
        if not self.convolution:
            return tokens, registers
        tokens += self.convolution(tokens, None)[0]
        return tokens, registers + tokens[:, ends, None]

    def encode(self, inputs: Any, mask: Any = None, *, times: Any = None) -> jax.Array:
        """The memories m_t = Encoder(x_{t−Tc+1} … x_t). None depends on a later input.

        Args:
            inputs: [B, T, ...].
            mask: [B, T] bool, false at padding. None means that there is none.
            times: a NumPy array [N] of rising positions t. None means all T.

        Returns:
            [B, N, K, D].
        """
        mask = jnp.ones(inputs.shape[:2], bool) if mask is None else jnp.asarray(mask)
        tokens = jnp.where(mask[..., None], self.embed(jnp.asarray(inputs)), 0)
        at = np.arange(mask.shape[1]) if times is None else np.asarray(times)
        if isinstance(self.encoder, RecurrentEncoder):
            h = self.encoder(tokens, mask)
            h = h[:, at[0] : at[-1] + 1] if (np.diff(at) == 1).all() else h[:, at]
            return self.space.memory(h.reshape(len(h), -1, *self.space.shape) + self.registers[...])
        if self.one_pass:
            tokens, registers = self._encoder_inputs(tokens, at)
            h = encode_prefixes(self.encoder, tokens, mask, registers, at, self.context)
            return self.space.memory(h)

        def encode_windows(t: Any) -> jax.Array:
            positions = t[..., None] + np.arange(1 - self.context, 1)
            real = mask[:, positions.clip(0)] & (positions >= 0)
            return self.encode_embedded(tokens[:, positions.clip(0)], real)

        if times is not None:
            return encode_windows(at)
        return jax.lax.map(encode_windows, at, batch_size=_POSITIONS_AT_ONCE).swapaxes(0, 1)

    def encode_embedded(self, context: jax.Array, mask: jax.Array) -> jax.Array:
        """One pass of the windowed encoder, which can be differentiated by its inputs.

        Args:
            context: [..., Tc, D], embedded inputs.
            mask: [..., Tc] bool, false at padding.

        Returns:
            The memory [..., K, D] after the last input.
        """
        if isinstance(self.encoder, RecurrentEncoder):
            raise InputError("Only a Transformer encodes one window. Use `encode`.")
        leading, (count, width) = mask.shape[:-1], self.registers.shape
        tokens = jax.lax.collapse(jnp.where(mask[..., None], context, 0), 0, -2)
        tokens, registers = self._encoder_inputs(tokens, np.array([-1]))
        h = jnp.hstack([tokens, registers[:, 0]]).reshape(*leading, -1, width)
        mask = jnp.concatenate([mask, jnp.ones((*leading, count), bool)], axis=-1)
        return self.space.memory(self.encoder(h, mask, keep=slice(-count, None)))

    def decode(self, memory: jax.Array, future: Any) -> jax.Array:
        """Predicts y_t … y_{t+Tf−1} from m_t and the inputs that follow it.

        Args:
            memory: m_t, [..., K, D].
            future: x_{t+1} … x_{t+Tf−1}, [..., Tf − 1, ...].

        Returns:
            Predictions [..., Tf, V].
        """
        return self.head(self._decoded(memory, future))

    def _decoded(self, memory: jax.Array, future: Any = None) -> jax.Array:
        """What the head reads, [..., Tf, D]."""
        h = self.space.tokens(memory)
        h = h if future is None else jnp.concatenate([h, self.embed(future)], axis=-2)
        return self.decoder(h, keep=slice(self.space.shape[0] - 1, None))

    def read(self, memory: jax.Array) -> jax.Array:
        """The decoder as a readout, which predicts y_t from a memory alone.

        Args:
            memory: [..., K, D], the teacher's or a taught cell's.

        Returns:
            Predictions [..., V].
        """
        return self.head(self._decoded(memory)[..., 0, :])

    def decoder_scores(
        self,
        memories: jax.Array,
        batch: Sequences,
        *,
        future: int,
        times: Any = None,
        axis_name: str | None = None,
    ) -> dict[str, jax.Array]:
        """The decoder's loss, which makes a memory keep what later targets need.

            L_dec = mean_{t, 0 ≤ j < Tf} loss(Decoder(m_t, x_{t+1} … x_{t+j}), y_{t+j})

        Args:
            memories: [B, N, K, D], the m_t of each of `times`.
            batch: sequences [B, T]. Targets that are masked, or past the end, do not count.
            future: Tf. A memory keeps only what the next Tf targets need, so it should span
                the task's longest delay.
            times: [N], the steps t, which may be drawn at random. None means 0 … N − 1.
            axis_name: a mapped axis whose devices hold the rest of the batch.

        Returns:
            The scalar "loss", and the head's other scores, such as "accuracy".
        """
        times = np.arange(memories.shape[1]) if times is None else times
        positions, length = times[:, None] + np.arange(future), batch.input_mask.shape[1]
        ahead = batch.take(positions.clip(max=length - 1))
        counted = ahead.target_mask & ahead.input_mask[..., :1] & (positions < length)
        scores = scores_of(
            self.head, self._decoded(memories, ahead.inputs[:, :, 1:]), ahead.targets
        )
        return {name: masked_mean(x, counted, axis_name) for name, x in scores.items()}
