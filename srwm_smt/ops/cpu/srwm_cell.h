// One step of the SRWM and its transpose; ../steps.py has the equations.
//
// A step at `position` = (example * length + t) * heads + head leaves on its `tape` what its
// transpose needs. The transpose turns g from the cotangent of the new W into that of the old.
// D is the head size when it is known at compile time, and 0 otherwise.
#pragma once

#include "matrix.h"
#include "problem.h"

namespace srwm_smt {
namespace {

// The blocks y, q, k and b each start on a vector boundary, so that each has lanes of its own.
template <int D>
struct SrwmCell {
  const Problem& p;

  static constexpr int kBlocks = 4;
  int d() const { return D ? D : p.d; }
  int d_out() const { return D ? D : p.d_out; }
  int block_width(int s) const { return s == 0 ? d_out() : s == 3 ? p.gates : d(); }
  int block_start(int s) const { return s == 0 ? 0 : vectors_for(d_out()) + (s - 1) * key(); }
  int key() const { return vectors_for(d()); }
  Shape shape() const { return {d(), block_start(3) + 1}; }
  int tape_size() const { return 2 * shape().stride + key(); }
  int work_size() const { return 3 * shape().stride + key(); }

  struct Tape {
    Vec *active;      // y, softmax(q), softmax(k), σ(b), where they lie in a row of W
    Vec *error;       // (softmax(q) − softmax(k)) W
    Vec *difference;  // softmax(q) − softmax(k)
  };
  Tape open(Vec* tape) const { return {tape, tape + shape().stride, tape + 2 * shape().stride}; }

  // to = from, each block scaled by its gate, or by zero if it may not change.
  ALWAYS_INLINE void apply_gates(Vec* to, const Vec* from, const Vec* active) const {
    const float* gates = floats(active + block_start(3));
    UNROLLED for (int s = 0; s < kBlocks; ++s) {
      const float rate = p.writes >> s & 1 ? gates[p.gates == 1 ? 0 : s] : 0;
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

  ALWAYS_INLINE void step(int64_t position, const Vec* w, Vec* new_w, Vec* tape, Vec* work) const {
    const auto [active, error, difference] = open(tape);
    Vec *q = active + block_start(1), *k = active + block_start(2), *b = active + block_start(3);
    read(active, p.inputs[0] + position * d(), w, shape());
    if (p.y) store_row(p.y + position * d_out(), active, d_out());
    softmax(q, q, d());
    softmax(k, k, d());
    *b = sigmoid(*b);
    for (int j = 0; j < key(); ++j) difference[j] = q[j] - k[j];
    read(error, floats(difference), w, shape());
    apply_gates(work, error, active);
    write(new_w, w, floats(k), work, shape());
  }

  ALWAYS_INLINE void transpose(int64_t position, const Vec* w, Vec* g, Vec* tape, Vec* work) const {
    const auto [active, error, difference] = open(tape);
    const int stride = shape().stride;
    const Vec *q = active + block_start(1), *k = active + block_start(2);
    Vec *change = work, *d_error = work + stride, *d_active = work + 2 * stride;
    Vec *d_q = d_active + block_start(1), *d_k = d_active + block_start(2);
    Vec* d_x = work + 3 * stride;

    apply_gates(change, error, active);
    read_transposed(d_k, change, g, shape());
    Vec* d_change = change;
    read(d_change, floats(k), g, shape());
    apply_gates(d_error, d_change, active);
    read_transposed(d_q, d_error, w, shape());
    for (int j = 0; j < key(); ++j) d_k[j] -= d_q[j];

    Vec d_gates = {};
    UNROLLED for (int s = 0; s < kBlocks; ++s) {
      if (!(p.writes >> s & 1)) continue;
      const int start = block_start(s), vectors = s == 3 ? 1 : block_start(s + 1) - start;
      const Vec total = dot(d_change + start, error + start, vectors);
      d_gates += lane_numbers(Lanes{}) == (p.gates == 1 ? 0 : s) ? total : Vec{};
    }
    const Vec gates = active[block_start(3)];
    d_active[block_start(3)] = d_gates * gates * (1.0f - gates);
    softmax_backward(d_q, q, key());
    softmax_backward(d_k, k, key());
    load_row(d_active, p.d_y + position * d_out(), d_out());

    read_transposed(d_x, d_active, w, shape());
    store_row(p.d_inputs[0] + position * d(), d_x, d());
    write_twice(g, floats(difference), d_error, p.inputs[0] + position * d(), d_active, shape());
  }
};

// W ← w0 + s (W − w0) on `size` vectors, with s = 1 / √(1 + ‖W − w0‖² / r²). Returns s.
inline float shrink(Vec* w, const Vec* w0, int size, float radius) {
  const float scale = 1 / __builtin_sqrtf(1 + dot_offset(w, w0, w, w0, size) / radius / radius);
  for (int i = 0; i < size; ++i) w[i] = w0[i] + scale * (w[i] - w0[i]);
  return scale;
}

// `w` and `scale` are what `shrink` gave. Adds to d_w0, and turns g as a cell's transpose does.
inline void transpose_shrink(const Vec* w, const Vec* w0, Vec* g, Vec* d_w0, int size, float radius,
                             float scale) {
  const float outward = dot_offset(w, w0, g, nullptr, size) / radius / radius;
  for (int i = 0; i < size; ++i) {
    const Vec old_g = scale * (g[i] - outward * (w[i] - w0[i]));
    d_w0[i] += g[i] - old_g;
    g[i] = old_g;
  }
}

}  // namespace
}  // namespace srwm_smt
