// Products with one head's matrix, which is small enough to stay in the first-level cache.
#pragma once

#include "simd.h"

namespace srwm_smt {
namespace {

// A row-major matrix whose rows are `stride` vectors each, padded with zeros.
struct Shape {
  int rows, stride;
};

template <int N>
struct Width {
  static constexpr int value = N;
};

// Calls body(j, Width<n>) on tiles of at most four vectors, which it can hold in registers.
template <class Body>
ALWAYS_INLINE void for_tiles(int stride, Body body) {
  int j = 0;
  for (; j + 4 <= stride; j += 4) body(j, Width<4>{});
  if (stride - j == 3) body(j, Width<3>{});
  if (stride - j == 2) body(j, Width<2>{});
  if (stride - j == 1) body(j, Width<1>{});
}

// Unrolled any further, a step would not fit the cache of decoded instructions.
#define BY_FOUR _Pragma("GCC unroll 4")
#define TILE(j, width) [&](int j, auto width) __attribute__((always_inline))

// out = a W
ALWAYS_INLINE void read(Vec* out, const float* a, const Vec* w, Shape s) {
  for_tiles(s.stride, TILE(j, width) {
    constexpr int n = decltype(width)::value;
    Vec even[n] = {}, odd[n] = {};  // Two chains, so that no sum waits for the one before.
    int i = 0;
    BY_FOUR for (; i + 1 < s.rows; i += 2) {
      UNROLLED for (int c = 0; c < n; ++c) {
        even[c] += a[i] * w[i * s.stride + j + c];
        odd[c] += a[i + 1] * w[(i + 1) * s.stride + j + c];
      }
    }
    UNROLLED for (int c = 0; c < n; ++c) {
      if (s.rows % 2) even[c] += a[i] * w[i * s.stride + j + c];
      out[j + c] = even[c] + odd[c];
    }
  });
}

// out = b Wᵀ, and with Both, plus b2 W2ᵀ. Lanes beyond the last row are zero.
template <bool Both = false>
ALWAYS_INLINE void read_transposed(Vec* out, const Vec* b, const Vec* w, Shape s,
                                   const Vec* b2 = nullptr, const Vec* w2 = nullptr) {
  for (int block = 0; block < vectors_for(s.rows); ++block) {
    const int rows = s.rows - block * kLanes, first = block * kLanes * s.stride;
    Vec sums[kLanes] = {};
    for (int j = 0; j < s.stride; ++j) {
      UNROLLED for (int i = 0; i < kLanes; ++i) {
        if (i < rows) sums[i] += w[first + i * s.stride + j] * b[j];
      }
      UNROLLED for (int i = 0; Both && i < kLanes; ++i) {
        if (i < rows) sums[i] += w2[first + i * s.stride + j] * b2[j];
      }
    }
    out[block] = lane_sums(sums);
  }
}

// out = W + aᵀb, where `out` may be W. With Measure, returns ‖out‖².
template <bool Measure>
ALWAYS_INLINE float write(Vec* out, const Vec* w, const float* a, const Vec* b, Shape s) {
  Vec totals[4] = {};
  for_tiles(s.stride, TILE(j, width) {
    constexpr int n = decltype(width)::value;
    Vec tile[n];
    UNROLLED for (int c = 0; c < n; ++c) tile[c] = b[j + c];
    BY_FOUR for (int i = 0; i < s.rows; ++i) {
      const float scale = a[i];
      UNROLLED for (int c = 0; c < n; ++c) {
        const Vec entry = w[i * s.stride + j + c] + scale * tile[c];
        out[i * s.stride + j + c] = entry;
        if (Measure) totals[c] += entry * entry;
      }
    }
  });
  return lane_sum((totals[0] + totals[1]) + (totals[2] + totals[3]))[0];
}

// G += a1ᵀb1 + a2ᵀb2, and with AddsMatrix, plus c W, in one pass.
template <bool AddsMatrix>
ALWAYS_INLINE void write_twice(Vec* g, const float* a1, const Vec* b1, const float* a2, const Vec* b2,
                               float factor, const Vec* w, Shape s) {
  for_tiles(s.stride, TILE(j, width) {
    constexpr int n = decltype(width)::value;
    Vec tile1[n], tile2[n];
    UNROLLED for (int c = 0; c < n; ++c) tile1[c] = b1[j + c], tile2[c] = b2[j + c];
    BY_FOUR for (int i = 0; i < s.rows; ++i) {
      const float scale1 = a1[i], scale2 = a2[i];
      UNROLLED for (int c = 0; c < n; ++c) {
        const int at = i * s.stride + j + c;
        const Vec entry = g[at] + scale1 * tile1[c] + scale2 * tile2[c];
        g[at] = AddsMatrix ? entry + factor * w[at] : entry;
      }
    }
  });
}

}  // namespace
}  // namespace srwm_smt
