// Products with a layer's weights, which are too large for the first-level cache.
#pragma once

#include "problem.h"
#include "products.h"

namespace srwm_smt {
namespace {

constexpr int kPanel = kRegisters / 8;  // The vectors across one tile of a product.

// Hands out a task's memory. With none, it only counts what the task would take.
//
// A subclass must not copy its problem: GCC 12 then drops the stores through the copy's last pointer.
class Scratch {
 public:
  explicit Scratch(void* memory) : memory_(static_cast<Vec*>(memory)) {}
  int64_t used_bytes() const { return used_ * sizeof(Vec); }

  Rows take(int rows, int vectors) {
    const Rows taken = {memory_ ? memory_ + used_ : nullptr, padded_stride(vectors)};
    used_ += int64_t{rows} * taken.stride;
    return taken;
  }

 private:
  Vec* const memory_;
  int64_t used_ = 0;
};

// Where a task's block of the rows begins.
ALWAYS_INLINE int64_t first_row(const RowProblem& p, int64_t task) { return task * p.rows / p.blocks; }

// The right factor of a product, whose panels lie `step` vectors apart.
struct Panels {
  Rows first;
  int depth, vectors, step;
};

// Copies a matrix so that each panel's rows follow one another.
inline Panels packed(Vec* to, const float* matrix, int depth, int columns, int across = kPanel) {
  const int vectors = vectors_for(columns);
  for (int k = 0; k < depth; ++k) {
    for (int j = 0; j < vectors; j += across) {
      const int left = columns - j * kLanes;
      load_row(to + j * depth + k * across, matrix + k * columns + j * kLanes, left < across * kLanes ? left : across * kLanes);
    }
  }
  return {{to, across}, depth, vectors, depth * across};
}

// `product`, one panel at a time, which then stays in the first-level cache.
template <class Finish>
ALWAYS_INLINE void multiply(int rows, Factor a, Panels b, Finish finish) {
  for (int column = 0; column < b.vectors; column += kPanel, b.first.data += b.step) {
    const int across = b.vectors - column < kPanel ? b.vectors - column : kPanel;
    product(rows, across, b.depth, a, b.first, FINISH(i, j, sum) { finish(i, column + j, sum); });
  }
}

// Adds the sum of the rows of b [count, columns] to `to`.
inline void add_rows(float* to, Rows b, int columns, int count) {
  for (int j = 0; j < vectors_for(columns); ++j, to += kLanes) {
    Vec even = load(to, columns - j * kLanes), odd = count % 2 ? b[count - 1][j] : Vec{};
    for (int k = 1; k < count; k += 2) even += b[k - 1][j], odd += b[k][j];
    store(to, even + odd, columns - j * kLanes);
  }
}

// For a [count, rows] and b [count, columns], adds aᵀb to the first `rows` rows of `to`, and the
// sum of b's rows to the next: the gradients of a layer's weights and bias.
inline void add_outer(float* to, Rows a, int rows, Rows b, int columns, int count) {
  const auto add = FINISH(i, j, sum) {
    float* at = to + i * columns + j * kLanes;
    store(at, load(at, columns - j * kLanes) + sum, columns - j * kLanes);
  };
  multiply(rows, transposed(a), {b, count, vectors_for(columns), kPanel}, add);
  add_rows(to + rows * columns, b, columns, count);
}

}  // namespace
}  // namespace srwm_smt
