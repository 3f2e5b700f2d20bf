// Products that skip the zeros of their left factor. A ReLU leaves half or more.
#pragma once

#include "products.h"

namespace srwm_smt {
namespace {

// A block of the right factor, which stays in the first-level cache: its rows, and its vectors.
constexpr int kDepth = kLanes > 8 ? 32 : 64, kAcross = 8;
// Bit k says whether the k-th of `kDepth` entries is not zero.
using Bits = uint64_t;

// Of the entries from `first` in a row that has `vectors`.
ALWAYS_INLINE Bits nonzero(const Vec* row, int first, int vectors) {
  Bits bits = 0;
  for (int j = first / kLanes, at = 0; at < kDepth && j < vectors; ++j, at += kLanes) {
#if defined(__AVX512F__)
    bits |= Bits{_mm512_cmpneq_ps_mask(row[j], Vec{})} << at;
#elif defined(__AVX2__)
    bits |= Bits(_mm256_movemask_ps((Vec)(row[j] != 0.0f))) << at;
#else
    for (int i = 0; i < kLanes; ++i) bits |= Bits{row[j][i] != 0} << (at + i);
#endif
  }
  return bits;
}

// out += a b, for a block b whose rows follow one another. Row i of a is not zero at bits[i].
__attribute__((noinline)) void add_sparse(Rows out, int rows, const Bits* bits, Rows a, const Vec* b) {
  for (int i = 0; i < rows; ++i) {
    Vec sums[kAcross], *to = out[i];
    UNROLLED for (int j = 0; j < kAcross; ++j) sums[j] = to[j];
    const float* left = floats(a[i]);
    for (Bits rest = bits[i]; rest; rest &= rest - 1) {
      const uint64_t k = unsigned(__builtin_ctzll(rest));
      const float scale = left[k];
      const Vec* right = b + k * kAcross;
      asm("" : "+r"(right));  // Or each load would add an index to b, which takes a step of its own.
      UNROLLED for (int j = 0; j < kAcross; ++j) sums[j] += scale * right[j];
    }
    UNROLLED for (int j = 0; j < kAcross; ++j) to[j] = sums[j];
  }
}

}  // namespace
}  // namespace srwm_smt
