// LayerNorm with ε = 1e-5, and its gradient, which measures each row again.
#pragma once

#include "panels.h"
#include "problem.h"

namespace srwm_smt {
namespace {

class NormTask : public Scratch {
 public:
  NormTask(const RowProblem& p, int64_t task, void* scratch)
      : Scratch(scratch), p_(p), task_(task), n_(vectors_for(p.inputs)), rows_(take(5, n_)) {}

  void forward() {
    const int n = n_, width = p_.inputs;
    Vec *x = rows_[0], *scales = rows_[1], *bias = rows_[2];
    load_row(scales, p_.weights, width), load_row(bias, p_.bias, width);
    for (int64_t row = first_row(p_, task_), end = first_row(p_, task_ + 1); row < end; ++row) {
      const float scale = centre(x, row);
      for (int j = 0; j < n; ++j) x[j] = x[j] * (scale * scales[j]) + bias[j];
      store_row(p_.y + row * width, x, width);
    }
  }

  void backward() {
    const int n = n_, width = p_.inputs;
    Vec *x = rows_[0], *scales = rows_[1], *g = rows_[2], *d_scales = rows_[3], *d_bias = rows_[4];
    load_row(scales, p_.weights, width);
    for (int j = 0; j < n; ++j) d_scales[j] = d_bias[j] = Vec{};
    for (int64_t row = first_row(p_, task_), end = first_row(p_, task_ + 1); row < end; ++row) {
      load_row(g, p_.other + row * width, width);
      const float scale = centre(x, row);
      Vec mean = {}, along = {};
      for (int j = 0; j < n; ++j) {
        x[j] *= scale, d_scales[j] += g[j] * x[j], d_bias[j] += g[j];
        g[j] *= scales[j], mean += g[j], along += g[j] * x[j];
      }
      mean = lane_sum(mean) / float(width), along = lane_sum(along) / float(width);
      for (int j = 0; j < n; ++j) g[j] = scale * (g[j] - mean - along * x[j]);
      store_row(p_.y + row * width, g, width);
    }
    store_row(p_.d_weights + task_ * 2 * width, d_scales, width);
    store_row(p_.d_weights + (task_ * 2 + 1) * width, d_bias, width);
  }

 private:
  // Loads a row less its mean, and returns one over its deviation.
  ALWAYS_INLINE float centre(Vec* x, int64_t row) const {
    const int n = n_, width = p_.inputs;
    load_row(x, p_.x + row * width, width);
    Vec mean = {};
    for (int j = 0; j < n; ++j) mean += x[j];
    mean = lane_sum(mean) / float(width);
    for (int j = 0; j < n; ++j) x[j] -= mean;
    x[n - 1] = first_lanes(width - (n - 1) * kLanes) ? x[n - 1] : Vec{};
    return 1 / __builtin_sqrtf(dot(x, x, n)[0] / width + 1e-5f);
  }

  const RowProblem& p_;
  const int64_t task_;
  const int n_;  // The width in vectors.
  const Rows rows_;
};

}  // namespace
}  // namespace srwm_smt
