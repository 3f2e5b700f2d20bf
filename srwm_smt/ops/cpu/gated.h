// The gated cell of ops/gated.py along a sequence, and its gradient.
//
// A task takes a few sequences through all steps together, so the weights stay in its cache. The
// backward pass collects the rows of several steps, and makes one product for each weight's gradient.
#pragma once

#include "panels.h"
#include "problem.h"

namespace srwm_smt {
namespace {

constexpr int kGroup = 18;       // The most sequences that step together.
constexpr int kCollected = 128;  // The most rows that wait for a weight's gradient.

// GELU by its tanh form, as a σ(s(a)), and its derivative.
constexpr float kGeluLinear = 1.5957691216f, kGeluCubic = 0.044715f * kGeluLinear;
ALWAYS_INLINE Vec gelu_gate(Vec a) { return sigmoid(a * (kGeluLinear + kGeluCubic * a * a)); }
ALWAYS_INLINE Vec gelu_slope(Vec a, Vec gate) {
  return gate + a * gate * (1.0f - gate) * (kGeluLinear + 3 * kGeluCubic * a * a);
}

class GatedTask : public Scratch {
 public:
  GatedTask(const GatedProblem& p, int64_t task, void* scratch)
      : Scratch(scratch), p_(p), task_(task), n_(p.memory / kLanes), x_(p.input / kLanes), h_(p.hidden / kLanes) {
    joined_ = take(kCollected, n_ + x_), hidden_ = take(kCollected, h_);
    d_hidden_ = take(kCollected, h_), gates_ = take(kCollected, 2 * n_), carry_ = take(kGroup, n_);
    first_ = take(p.memory + p.input + kPanel * kLanes, h_ + kPanel).data;
    second_ = take(2 * p.memory + kPanel * kLanes, h_ + kPanel).data;
  }

  void forward() {
    const Panels first = packed(first_, p_.first, p_.memory + p_.input, p_.hidden);
    const Panels second = packed(second_, p_.second, p_.hidden, 2 * p_.memory);
    for_groups([&](int64_t example, int rows) {
      for (int i = 0; i < rows; ++i) load_row(joined_[i], before(example + i, 0), p_.memory);
      for (int64_t t = 0; t < p_.length; ++t) step(example, rows, t, first, second);
    });
  }

  // Here `first` and `second` are the transposes.
  void backward() {
    const Panels first = packed(first_, p_.first, p_.hidden, p_.memory + p_.input);
    const Panels second = packed(second_, p_.second, 2 * p_.memory, p_.hidden);
    __builtin_memset(d_first(), 0, sizeof(float) * (p_.memory + p_.input + 1) * p_.hidden);
    __builtin_memset(d_second(), 0, sizeof(float) * (p_.hidden + 1) * 2 * p_.memory);
    for_groups([&](int64_t example, int rows) {
      for (int64_t t = p_.length - 1; t >= 0; --t) {
        if (t + 1 == p_.length || (p_.truncate && (t + 1) % p_.truncate == 0)) {
          __builtin_memset(carry_.data, 0, sizeof(Vec) * kGroup * carry_.stride);
        }
        if (collected_ + rows > kCollected) add_collected();
        step_back(example, rows, t, first, second);
        collected_ += rows;
      }
      for (int i = 0; i < rows; ++i) store_row(p_.d_start + (example + i) * p_.memory, carry_[i], p_.memory);
    });
    add_collected();
  }

 private:
  void step(int64_t example, int rows, int64_t t, Panels first, Panels second) {
    const int n = n_, h = h_;
    const Rows hidden = hidden_, gates = gates_;
    const float *first_bias = p_.first_bias, *second_bias = p_.second_bias;
    for (int i = 0; i < rows; ++i) load_row(joined_[i] + n, p_.x + at(example + i, t) * p_.input, p_.input);
    multiply(rows, plain(joined_), first, FINISH(i, j, sum) { hidden[i][j] = sum + vector(first_bias, j); });
    for (int i = 0; i < rows; ++i) {
      if (p_.saved) store_row(saved(example + i, t), hidden[i], p_.hidden);
      for (int j = 0; j < h; ++j) hidden[i][j] *= gelu_gate(hidden[i][j]);
    }
    multiply(rows, plain(hidden), second, FINISH(i, j, sum) { gates[i][j] = sum + vector(second_bias, j); });
    for (int i = 0; i < rows; ++i) {
      Vec *m = joined_[i], *z = gates[i];
      for (int j = 0; j < n; ++j) z[j] = sigmoid(z[j]);
      if (p_.saved) store_row(saved(example + i, t) + p_.hidden, z, 2 * p_.memory);
      for (int j = 0; j < n; ++j) m[j] += z[j] * (2.0f * z[n + j] - m[j]);
      const float scale = inverse_rms(dot(m, m, n));
      for (int j = 0; j < n; ++j) m[j] *= scale;
      store_row(p_.memories + at(example + i, t) * p_.memory, m, p_.memory);
    }
  }

  void step_back(int64_t example, int rows, int64_t t, Panels first, Panels second) {
    const int n = n_, h = h_;
    const Rows joined = joined_.from(collected_), hidden = hidden_.from(collected_), carry = carry_;
    const Rows d_hidden = d_hidden_.from(collected_), d_gates = gates_.from(collected_);
    for (int i = 0; i < rows; ++i) {
      const float *a = saved(example + i, t), *z = a + p_.hidden, *v = z + p_.memory;
      const float* d_memory = p_.d_memories + at(example + i, t) * p_.memory;
      Vec *m = joined[i], *g = carry[i], *mixed = d_gates[i];
      load_row(m, before(example + i, t), p_.memory);
      load_row(m + n, p_.x + at(example + i, t) * p_.input, p_.input);
      for (int j = 0; j < n; ++j) {
        mixed[j] = m[j] + vector(z, j) * (2.0f * vector(v, j) - m[j]), g[j] += vector(d_memory, j);
      }
      const float scale = inverse_rms(dot(mixed, mixed, n));
      const Vec along = dot(g, mixed, n) * (scale * scale / p_.memory);
      for (int j = 0; j < n; ++j) {
        const Vec d_mixed = scale * (g[j] - along * mixed[j]), gate = vector(z, j);
        g[j] = d_mixed * (1.0f - gate);
        d_gates[i][j] = g[j] * gate * (2.0f * vector(v, j) - m[j]);
        d_gates[i][n + j] = 2.0f * gate * d_mixed;
      }
      for (int j = 0; j < h; ++j) {
        const Vec value = vector(a, j), gate = gelu_gate(value);
        hidden[i][j] = value * gate, d_hidden[i][j] = gelu_slope(value, gate);
      }
    }
    multiply(rows, plain(d_gates), second, FINISH(i, j, sum) { d_hidden[i][j] *= sum; });
    float* d_x = p_.d_x + at(example, t) * p_.input;
    const int64_t apart = p_.length * p_.input;
    multiply(rows, plain(d_hidden), first, FINISH(i, j, sum) {
      if (j < n) carry[i][j] += sum;
      else store(d_x + i * apart + (j - n) * kLanes, sum, kLanes);
    });
  }

  void add_collected() {
    add_outer(d_first(), joined_, p_.memory + p_.input, d_hidden_, p_.hidden, collected_);
    add_outer(d_second(), hidden_, p_.hidden, gates_, 2 * p_.memory, collected_);
    collected_ = 0;
  }

  template <class Body>
  void for_groups(Body body) const {
    const int64_t first = task_ * p_.batch / p_.blocks, count = (task_ + 1) * p_.batch / p_.blocks - first;
    const int64_t groups = (count + kGroup - 1) / kGroup;
    for (int64_t g = 0; g < groups; ++g) body(first + g * count / groups, (g + 1) * count / groups - g * count / groups);
  }

  static ALWAYS_INLINE Vec vector(const float* row, int j) { return load(row + j * kLanes, kLanes); }
  float inverse_rms(Vec squares) const { return 1 / __builtin_sqrtf(squares[0] / p_.memory + 1e-12f); }
  int64_t at(int64_t example, int64_t t) const { return example * p_.length + t; }
  float* saved(int64_t example, int64_t t) const { return p_.saved + at(example, t) * (p_.hidden + 2 * p_.memory); }
  const float* before(int64_t example, int64_t t) const {
    return t ? p_.memories + at(example, t - 1) * p_.memory : p_.start + example * p_.memory;
  }
  float* d_first() const { return p_.d_first + task_ * (p_.memory + p_.input + 1) * p_.hidden; }
  float* d_second() const { return p_.d_second + task_ * (p_.hidden + 1) * 2 * p_.memory; }

  const GatedProblem& p_;
  const int64_t task_;
  const int n_, x_, h_;  // The sizes in vectors.
  Vec *first_, *second_;
  Rows joined_, hidden_, d_hidden_, gates_, carry_;
  int collected_ = 0;
};

}  // namespace
}  // namespace srwm_smt
