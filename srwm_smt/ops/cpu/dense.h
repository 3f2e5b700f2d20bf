// y = x W + b + other, where x may first pass through a ReLU, and its gradient.
//
// The backward pass makes both of its products from rows that it has loaded once. A task skips the
// zeros of x, or of y's cotangent, if its first rows have many.
#pragma once

#include "panels.h"
#include "problem.h"
#include "sparse.h"

namespace srwm_smt {
namespace {

class DenseTask : public Scratch {
 public:
  DenseTask(const RowProblem& p, int64_t task, void* scratch)
      : Scratch(scratch), p_(p), task_(task), in_(vectors_for(p.inputs)), out_(vectors_for(p.outputs)) {
    const int wider = in_ > out_ ? in_ : out_;
    x_ = take(kRows, in_), y_ = take(kRows, out_), sums_ = take(kDepth, wider);
    columns_ = take(wider * kLanes, kDepth / kLanes), block_ = take(1, kDepth * kAcross).data;
    weights_ = take((in_ + kPanel) * kLanes, out_ + kPanel).data;
    d_weights_ = take(1, in_ * kLanes * out_).data;
    bits_ = reinterpret_cast<Bits*>(take(2, wider + kDepth).data);
  }

  void forward() {
    load_rows(first_row(p_, task_), 1);
    const bool skips = pays(x_[0], p_.inputs, out_);
    const Panels weights = packed(weights_, p_.weights, p_.inputs, p_.outputs, skips ? kAcross : kPanel);
    const int width = p_.outputs;
    for_rows(skips ? kDepth : kFewRows, [&](int64_t first, int count) {
      const float *bias = p_.bias, *other = p_.other ? p_.other + first * width : nullptr;
      float* y = p_.y + first * width;
      times(skips, count, x_, weights, FINISH(i, j, sum) {
        const int at = i * width + j * kLanes, left = width - j * kLanes;
        if (bias) sum += load(bias + j * kLanes, left);
        if (other) sum += load(other + at, left);
        store(y + at, sum, left);
      });
    });
  }

  void backward() {
    load_rows(first_row(p_, task_), 1);
    const bool skips_y = pays(y_[0], p_.outputs, in_), skips_x = !skips_y && pays(x_[0], p_.inputs, out_);
    const Panels transpose = packed(weights_, p_.weights, p_.outputs, p_.inputs, skips_y ? kAcross : kPanel);
    // The sparse factor comes first, so with a sparse cotangent these are the gradient's columns.
    const Rows lefts = skips_y ? y_ : x_, rights = skips_y ? x_ : y_;
    const int height = skips_y ? out_ : in_, across = skips_y ? in_ : out_, width = p_.inputs;
    const Rows sums = {d_weights_, across};
    float* d_weights = p_.d_weights + task_ * (p_.inputs + 1) * p_.outputs;
    __builtin_memset(d_weights, 0, sizeof(float) * (p_.inputs + 1) * p_.outputs);
    if (skips_x || skips_y) __builtin_memset(sums.data, 0, sizeof(Vec) * kLanes * in_ * out_);

    for_rows(skips_x || skips_y ? kDepth : kRows, [&](int64_t first, int count) {
      const Rows x = x_;
      const bool relu = p_.relu;
      float* d_x = p_.y + first * width;
      times(skips_y, count, y_, transpose, FINISH(i, j, sum) {
        store(d_x + i * width + j * kLanes, !relu ? sum : x[i][j] > 0.0f ? sum : Vec{}, width - j * kLanes);
      });
      if (!skips_x && !skips_y) return add_outer(d_weights, x_, p_.inputs, y_, p_.outputs, count);
      add_rows(d_weights + p_.inputs * p_.outputs, y_, p_.outputs, count);
      srwm_smt::transpose(columns_, lefts, count, height);
      for (int i = 0; i < height * kLanes; ++i) bits_[i] = nonzero(columns_[i], 0, vectors_for(count));
      for (int j = 0; j < across; j += kAcross) {
        for (int i = 0; i < count; ++i) __builtin_memcpy(block_ + i * kAcross, rights[i] + j, sizeof(Vec) * kAcross);
        add_sparse({sums.data + j, across}, height * kLanes, bits_, columns_, block_);
      }
    });

    for (int i = 0; skips_x && i < p_.inputs; ++i) store_row(d_weights + i * p_.outputs, sums[i], p_.outputs);
    for (int block = 0; skips_y && block < in_; ++block) {
      srwm_smt::transpose(y_, {sums.data + block, across}, p_.outputs, 1);
      for (int i = block * kLanes; i < (block + 1) * kLanes && i < p_.inputs; ++i) {
        store_row(d_weights + i * p_.outputs, y_[i % kLanes], p_.outputs);
      }
    }
  }

 private:
  // A few rows stay in the first-level cache, while the weights stream past them.
  static constexpr int kRows = 96, kFewRows = 6;

  // Whether to skip the zeros of rows like this one, in a product that is so many vectors across.
  static bool pays(const Vec* row, int width, int across) {
    int zeros = 0;
    for (int i = 0; i < width; ++i) zeros += floats(row)[i] == 0;
    return across % kAcross == 0 && width >= kDepth && 3 * zeros > width;
  }

  // Calls finish(i, j, vector j of row i of a b).
  template <class Finish>
  ALWAYS_INLINE void times(bool skips, int rows, Rows a, Panels b, Finish finish) const {
    for (int row = 0; !skips && row < rows; row += kFewRows) {
      multiply(rows - row < kFewRows ? rows - row : kFewRows, plain(a.from(row)), b,
               FINISH(i, j, sum) { finish(row + i, j, sum); });
    }
    if (!skips) return;
    for (int i = 0; i < rows; ++i) __builtin_memset(sums_[i], 0, sizeof(Vec) * b.vectors);
    for (int k = 0; k < b.depth; k += kDepth) {
      for (int i = 0; i < rows; ++i) bits_[i] = nonzero(a[i], k, vectors_for(b.depth));
      for (int j = 0; j < b.vectors; j += kAcross) {
        const Vec* block = b.first[k] + j / kAcross * b.step;
        add_sparse({sums_.data + j, sums_.stride}, rows, bits_, {a.data + k / kLanes, a.stride}, block);
      }
    }
    for (int i = 0; i < rows; ++i) {
      for (int j = 0; j < b.vectors; ++j) finish(i, j, sums_[i][j]);
    }
  }

  // Into x_, and in a backward pass into y_ too.
  void load_rows(int64_t first, int count) const {
    for (int i = 0; i < count; ++i) {
      Vec* x = x_[i];
      load_row(x, p_.x + (first + i) * p_.inputs, p_.inputs);
      for (int j = 0, n = p_.relu ? in_ : 0; j < n; ++j) x[j] = x[j] < 0.0f ? Vec{} : x[j];
      if (p_.d_weights) load_row(y_[i], p_.other + (first + i) * p_.outputs, p_.outputs);
    }
  }

  // Calls body(first row, count) with those rows loaded.
  template <class Body>
  void for_rows(int most, Body body) const {
    for (int64_t first = first_row(p_, task_), end = first_row(p_, task_ + 1); first < end; first += most) {
      const int count = end - first < most ? end - first : most;
      load_rows(first, count);
      body(first, count);
    }
  }

  const RowProblem& p_;
  const int64_t task_;
  const int in_, out_;  // The sizes in vectors.
  Rows x_, y_, sums_, columns_;
  Vec *weights_, *d_weights_, *block_;
  Bits* bits_;
};

}  // namespace
}  // namespace srwm_smt
