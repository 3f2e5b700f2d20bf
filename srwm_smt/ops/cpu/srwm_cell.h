// One step of the SRWM and its transpose; ../steps.py has the equations.
//
// A step at `position` = (example * length + t) * heads + head leaves on its `tape` what its
// transpose needs. The transpose turns g from the cotangent of the new W into that of the old.
// D is the head size when it is known at compile time, and 0 otherwise.
//
// A bounded matrix is w0 + c w, so that shrinking it changes only the number c: a write adds to w
// its value over c, and c⁻² then grows by ‖w‖² / r². An unbounded matrix is w itself.
#pragma once

#include "matrix.h"
#include "problem.h"

namespace srwm_smt {
namespace {

// The blocks y, q, k and b each start on a vector boundary, so that each has lanes of its own.
template <int D, bool Bounded>
struct SrwmCell {
  const Problem& p;
  const bool is_unit;

  static constexpr int kBlocks = 4;
  int d() const { return D ? D : p.d; }
  int d_out() const { return D ? D : p.d_out; }
  int block_width(int s) const { return s == 0 ? d_out() : s == 3 ? p.gates : d(); }
  int block_start(int s) const { return s == 0 ? 0 : vectors_for(d_out()) + (s - 1) * key(); }
  int key() const { return vectors_for(d()); }
  Shape shape() const { return {d(), block_start(3) + 1}; }
  int tape_size() const { return (Bounded ? 4 : 2) * shape().stride + key() + 1; }
  int work_size() const { return 4 * shape().stride + key(); }

  struct Tape {
    Vec* active;      // y, φ(q), φ(k), σ(b), where they lie in a row of W
    Vec* error;       // (φ(q) − φ(k)) W
    Vec* difference;  // φ(q) − φ(k)
    float* scales;    // What gave a unit head's q and k their length
    Vec* offsets;     // If bounded: x w, and then (φ(q) − φ(k)) w
  };
  Tape open(Vec* tape) const {
    Vec* difference = tape + 2 * shape().stride;
    return {tape, tape + shape().stride, difference, floats(difference + key()), difference + key() + 1};
  }

  struct Matrix {
    const Vec *w, *w0;
    float c;
  };

  // out = a W. If bounded, it keeps a w in `offset`.
  ALWAYS_INLINE void read_whole(Vec* out, Vec* offset, const float* a, Matrix m) const {
    read(out, a, Bounded ? m.w0 : m.w, shape());
    if constexpr (!Bounded) return;
    read(offset, a, m.w, shape());
    for (int j = 0; j < shape().stride; ++j) out[j] += m.c * offset[j];
  }

  // out = b Wᵀ. Returns the cotangent of a w, given that b is that of a W, and may put it in `spare`.
  ALWAYS_INLINE const Vec* read_whole_transposed(Vec* out, const Vec* b, Matrix m, Vec* spare) const {
    for (int j = 0; Bounded && j < shape().stride; ++j) spare[j] = m.c * b[j];
    read_transposed<Bounded>(out, Bounded ? spare : b, m.w, shape(), b, m.w0);
    return Bounded ? spare : b;
  }

  // z ← φ(z). Returns a unit head's factor.
  ALWAYS_INLINE float features(Vec* z) const {
    if (!is_unit) return softmax(z, z, d()), 0;
    const float scale = 1 / __builtin_sqrtf(dot(z, z, key())[0] + 1e-6f);
    for (int j = 0; j < key(); ++j) z[j] *= scale;
    return scale;
  }

  // From the cotangent of φ(z), in `d_z`, to that of z.
  ALWAYS_INLINE void transpose_features(Vec* d_z, const Vec* phi, float scale) const {
    const Vec along = dot(d_z, phi, key());
    for (int j = 0; j < key(); ++j) {
      d_z[j] = is_unit ? scale * (d_z[j] - along * phi[j]) : phi[j] * (d_z[j] - along);
    }
  }

  // to = from, each block scaled by its gate, or by zero if it may not change.
  ALWAYS_INLINE void apply_gates(Vec* to, const Vec* from, const Vec* active, float over = 1) const {
    const float* gates = floats(active + block_start(3));
    UNROLLED for (int s = 0; s < kBlocks; ++s) {
      const float rate = p.writes >> s & 1 ? over * gates[p.gates == 1 ? 0 : s] : 0;
      const int end = s == 3 ? shape().stride : block_start(s + 1);
      for (int j = block_start(s); j < end; ++j) to[j] = rate * from[j];
    }
  }

  ALWAYS_INLINE void prefetch(int64_t position) const {
    __builtin_prefetch(p.inputs[0] + position * d());
    if (p.y) __builtin_prefetch(p.y + position * d_out(), 1);
  }
  ALWAYS_INLINE void prefetch_transpose(int64_t position) const {
    __builtin_prefetch(p.inputs[0] + position * d());
    __builtin_prefetch(p.d_y + position * d_out());
    __builtin_prefetch(p.d_inputs[0] + position * d(), 1);
  }

  // If bounded, returns the square of the new w's norm.
  ALWAYS_INLINE float step(int64_t position, Matrix m, Vec* new_w, Vec* tape, Vec* work) const {
    const auto [active, error, difference, scales, offsets] = open(tape);
    Vec *q = active + block_start(1), *k = active + block_start(2), *b = active + block_start(3);
    read_whole(active, offsets, p.inputs[0] + position * d(), m);
    if (p.y) store_row(p.y + position * d_out(), active, d_out());
    scales[0] = features(q), scales[1] = features(k);
    *b = sigmoid(*b);
    for (int j = 0; j < key(); ++j) difference[j] = q[j] - k[j];
    read_whole(error, offsets + shape().stride, floats(difference), m);
    apply_gates(work, error, active, Bounded ? 1 / m.c : 1);
    return write<Bounded>(new_w, m.w, floats(k), work, shape());
  }

  // Leaves the cotangents of x W and of the error in `d_reads`. If bounded, it adds to `d_growth`,
  // the cotangent of c⁻², and gives g its part in the norm that the step before took with `weight`.
  ALWAYS_INLINE void transpose(int64_t position, Matrix m, Vec* g, Vec* tape, Vec* work, Vec* d_reads,
                               float& d_growth, float weight) const {
    const auto [active, error, difference, scales, offsets] = open(tape);
    const int stride = shape().stride;
    const Vec *q = active + block_start(1), *k = active + block_start(2);
    Vec *d_active = d_reads, *d_error = d_reads + stride;
    Vec *d_q = d_active + block_start(1), *d_k = d_active + block_start(2);
    Vec *change = work, *d_change = work + stride, *spare = work + 2 * stride, *d_x = work + 4 * stride;
    const float over = 1 / m.c;

    apply_gates(change, error, active, over);
    read_transposed(d_k, change, g, shape());
    read(d_change, floats(k), g, shape());
    apply_gates(d_error, d_change, active, over);
    const Vec* d_second = read_whole_transposed(d_q, d_error, m, spare);
    for (int j = 0; j < key(); ++j) d_k[j] -= d_q[j];

    Vec d_gates = {};
    UNROLLED for (int s = 0; s < kBlocks; ++s) {
      if (!(p.writes >> s & 1)) continue;
      const int start = block_start(s), vectors = s == 3 ? 1 : block_start(s + 1) - start;
      const Vec total = dot(d_change + start, error + start, vectors);
      d_gates += lane_numbers(Lanes{}) == (p.gates == 1 ? 0 : s) ? total : Vec{};
    }
    const Vec gates = active[block_start(3)];
    d_active[block_start(3)] = over * d_gates * gates * (1.0f - gates);
    transpose_features(d_q, q, scales[0]);
    transpose_features(d_k, k, scales[1]);
    load_row(d_active, p.d_y + position * d_out(), d_out());
    if constexpr (Bounded) {
      const float d_c = dot(d_reads, offsets, 2 * stride)[0] - over * dot(d_change, change, stride)[0];
      d_growth -= m.c * m.c * m.c / 2 * d_c;
    }

    const Vec* d_first = read_whole_transposed(d_x, d_active, m, spare + stride);
    store_row(p.d_inputs[0] + position * d(), d_x, d());
    const float* x = p.inputs[0] + position * d();
    write_twice<Bounded>(g, floats(difference), d_second, x, d_first, 2 * weight * d_growth, m.w, shape());
  }
};

}  // namespace
}  // namespace srwm_smt
