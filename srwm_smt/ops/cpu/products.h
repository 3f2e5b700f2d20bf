// Matrix products on tiles that stay in registers, and transposes.
#pragma once

#include "simd.h"

namespace srwm_smt {
namespace {

// A row-major matrix of whole vectors.
struct Rows {
  Vec* data;
  int stride;

  ALWAYS_INLINE Vec* operator[](int64_t row) const { return data + row * stride; }
  ALWAYS_INLINE Rows from(int64_t row) const { return {(*this)[row], stride}; }
  ALWAYS_INLINE Rows every_other() const { return {data, 2 * stride}; }
};

// The left factor of a product, which is read a float at a time and so may lie either way.
struct Factor {
  const float* data;
  int row_step, column_step;
};
ALWAYS_INLINE Factor plain(Rows a) { return {floats(a.data), a.stride * kLanes, 1}; }
ALWAYS_INLINE Factor transposed(Rows a, int first_column = 0) {
  return {floats(a.data) + first_column, 1, a.stride * kLanes};
}

// The stride for rows of this many vectors. At a multiple of 256 bytes, a column of them would
// compete for a few sets of the first-level cache.
constexpr int padded_stride(int vectors) {
  return vectors * sizeof(Vec) % 256 ? vectors : vectors + 64 / sizeof(Vec);
}

#define FINISH(i, j, sum) [&](int i, int j, Vec sum) __attribute__((always_inline))

template <int M, int N, class Finish>
ALWAYS_INLINE void product_tile(int row, int column, int depth, Factor a, Rows b, Finish finish) {
  Vec sums[M][N] = {};
  const float* left = a.data + row * a.row_step;
  const Vec* right = b.data + column;
  _Pragma("GCC unroll 4") for (int k = 0; k < depth; ++k) {
    UNROLLED for (int i = 0; i < M; ++i) {
      const float scale = left[i * a.row_step];
      UNROLLED for (int j = 0; j < N; ++j) sums[i][j] += scale * right[j];
    }
    left += a.column_step, right += b.stride;
  }
  UNROLLED for (int i = 0; i < M; ++i) {
    UNROLLED for (int j = 0; j < N; ++j) finish(row + i, column + j, sums[i][j]);
  }
}

// As `product` for M rows, in tiles N vectors wide and then narrower ones.
template <int M, int N, class Finish>
ALWAYS_INLINE void product_strip(int row, int column, int vectors, int depth, Factor a, Rows b,
                                 Finish finish) {
  for (; column + N <= vectors; column += N) product_tile<M, N>(row, column, depth, a, b, finish);
  if constexpr (N > 1) product_strip<M, N / 2>(row, column, vectors, depth, a, b, finish);
}

// Calls finish(i, j, vector j of row i of a b), for a of [rows, depth] and b of [depth, vectors].
template <class Finish>
ALWAYS_INLINE void product(int rows, int vectors, int depth, Factor a, Rows b, Finish finish) {
  constexpr int kWide = kRegisters / 8;
  int row = 0;
  // Eight rows go as four and four, since two alone could not keep the multipliers busy.
  for (; row + 6 <= rows && row + 8 != rows; row += 6) {
    product_strip<6, kWide>(row, 0, vectors, depth, a, b, finish);
  }
  for (; row + 4 <= rows; row += 4) product_strip<4, kWide>(row, 0, vectors, depth, a, b, finish);
  for (; row < rows; ++row) product_strip<1, 8>(row, 0, vectors, depth, a, b, finish);
}

// `product` for a of one row, or two.
template <int M, class Finish>
ALWAYS_INLINE void combine(int vectors, int depth, Factor a, Rows b, Finish finish) {
  product_strip<M, 8 / M>(0, 0, vectors, depth, a, b, finish);
}

template <int Distance, int... I>
ALWAYS_INLINE void exchange(Vec& a, Vec& b, std::integer_sequence<int, I...>) {
  const Vec low = shuffle<(I & Distance ? (I ^ Distance) + kLanes : I)...>(a, b);
  b = shuffle<(I & Distance ? I + kLanes : I ^ Distance)...>(a, b);
  a = low;
}

template <int Distance = kLanes / 2>
ALWAYS_INLINE void transpose_square(Vec (&v)[kLanes]) {
  UNROLLED for (int i = 0; i < kLanes; ++i) {
    if (!(i & Distance)) exchange<Distance>(v[i], v[i + Distance], Lanes{});
  }
  if constexpr (Distance > 1) transpose_square<Distance / 2>(v);
}

// From [rows, vectors] to [vectors * kLanes, vectors_for(rows)], padded with zeros.
inline void transpose(Rows to, Rows from, int rows, int vectors) {
  for (int block = 0; block < vectors_for(rows); ++block) {
    const int left = rows - block * kLanes;
    for (int j = 0; j < vectors; ++j) {
      Vec square[kLanes];
      UNROLLED for (int i = 0; i < kLanes; ++i) {
        square[i] = i < left ? from[block * kLanes + i][j] : Vec{};
      }
      transpose_square(square);
      UNROLLED for (int i = 0; i < kLanes; ++i) to[j * kLanes + i][block] = square[i];
    }
  }
}

}  // namespace
}  // namespace srwm_smt
