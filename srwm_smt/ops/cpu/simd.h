// A vector of floats as wide as the instruction set being compiled for.
//
// Everything in the kernels has internal linkage. Otherwise the linker could keep the AVX-512
// copy of a function for all three builds.
#pragma once

#include <cstdint>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define ALWAYS_INLINE inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

namespace srwm_smt {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif

typedef float Vec __attribute__((vector_size(4 * kLanes), may_alias));
typedef float UnalignedVec __attribute__((vector_size(4 * kLanes), may_alias, aligned(4)));
typedef int32_t IntVec __attribute__((vector_size(4 * kLanes)));
using Lanes = std::make_integer_sequence<int, kLanes>;

constexpr int vectors_for(int floats) { return (floats + kLanes - 1) / kLanes; }
ALWAYS_INLINE float* floats(Vec* v) { return reinterpret_cast<float*>(v); }
ALWAYS_INLINE const float* floats(const Vec* v) { return reinterpret_cast<const float*>(v); }
ALWAYS_INLINE Vec splat(float x) { return x - Vec{}; }

template <int... I>
ALWAYS_INLINE IntVec lane_numbers(std::integer_sequence<int, I...>) {
  return IntVec{I...};
}
ALWAYS_INLINE IntVec first_lanes(int count) { return lane_numbers(Lanes{}) < count; }

// Reads min(count, kLanes) floats; the other lanes are zero.
ALWAYS_INLINE Vec load(const float* from, int count) {
  if (count >= kLanes) return *reinterpret_cast<const UnalignedVec*>(from);
#if defined(__AVX512F__)
  return _mm512_maskz_loadu_ps((1u << count) - 1, from);
#elif defined(__AVX2__)
  return _mm256_maskload_ps(from, (__m256i)first_lanes(count));
#else
  return Vec{from[0], count > 1 ? from[1] : 0, count > 2 ? from[2] : 0, 0};
#endif
}

// Writes min(count, kLanes) floats.
ALWAYS_INLINE void store(float* to, Vec v, int count) {
  if (count >= kLanes) {
    *reinterpret_cast<UnalignedVec*>(to) = v;
    return;
  }
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(to, (1u << count) - 1, v);
#else
  for (int i = 0; i < count; ++i) to[i] = v[i];
#endif
}

ALWAYS_INLINE void load_row(Vec* to, const float* from, int count) {
  for (int j = 0; j < vectors_for(count); ++j) to[j] = load(from + j * kLanes, count - j * kLanes);
}

ALWAYS_INLINE void store_row(float* to, const Vec* from, int count) {
  for (int j = 0; j < vectors_for(count); ++j) store(to + j * kLanes, from[j], count - j * kLanes);
}

// Lane i of the result is lane I_i of a and b laid end to end.
template <int... I>
ALWAYS_INLINE Vec shuffle(Vec a, Vec b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, I...);
#else
  return __builtin_shuffle(a, b, IntVec{I...});
#endif
}

template <int Distance, int... I>
ALWAYS_INLINE Vec swap_lanes(Vec v, std::integer_sequence<int, I...>) {
  return shuffle<(I ^ Distance)...>(v, v);
}

ALWAYS_INLINE Vec larger(Vec a, Vec b) { return a > b ? a : b; }

// The sum of the lanes, in every lane.
template <int Distance = kLanes / 2>
ALWAYS_INLINE Vec lane_sum(Vec v) {
  v += swap_lanes<Distance>(v, Lanes{});
  if constexpr (Distance > 1) return lane_sum<Distance / 2>(v);
  return v;
}

// The largest lane, in every lane.
template <int Distance = kLanes / 2>
ALWAYS_INLINE Vec lane_max(Vec v) {
  v = larger(v, swap_lanes<Distance>(v, Lanes{}));
  if constexpr (Distance > 1) return lane_max<Distance / 2>(v);
  return v;
}

// Adds lanes `Distance` apart: those of a land where that bit of the lane is 0, b's where it is 1.
template <int Distance, int... I>
ALWAYS_INLINE Vec fold(Vec a, Vec b, std::integer_sequence<int, I...>) {
  return shuffle<(I & Distance ? I + kLanes : I)...>(a, b) +
         shuffle<(I & Distance ? (I ^ Distance) + kLanes : I ^ Distance)...>(a, b);
}

// Lane i of the result is the sum of the lanes of v[i]. Overwrites v.
template <int Distance = kLanes / 2>
ALWAYS_INLINE Vec lane_sums(Vec (&v)[kLanes]) {
  UNROLLED for (int i = 0; i < Distance; ++i) v[i] = fold<Distance>(v[i], v[i + Distance], Lanes{});
  if constexpr (Distance > 1) return lane_sums<Distance / 2>(v);
  return v[0];
}

// exp(x) for x <= 0, to about one unit in the last place. Zero below -87; NaN stays NaN.
ALWAYS_INLINE Vec exp_negative(Vec x) {
  constexpr float kRound = 12582912.0f;  // 1.5 * 2^23: adding it leaves a whole number.
  const Vec shifted = x * 1.44269504f + kRound;
  const Vec n = shifted - kRound;
  const Vec r = x - n * 0.693359375f + n * 2.12194440e-4f;  // x - n ln 2, in two exact parts
  const Vec r2 = r * r;
  const Vec tail = (1.0f / 2 + r * (1.0f / 6)) +
                   r2 * ((1.0f / 24 + r * (1.0f / 120)) + r2 * (1.0f / 720 + r * (1.0f / 5040)));
  const Vec two_to_n = (Vec)((((IntVec)shifted & 0xFF) + 127 & 0xFF) << 23);
  return x < -87.0f ? Vec{} : (1.0f + (r + r2 * tail)) * two_to_n;
}

ALWAYS_INLINE Vec sigmoid(Vec x) {
  const Vec e = exp_negative(x < 0.0f ? x : -x);
  return (x < 0.0f ? e : splat(1.0f)) / (1.0f + e);
}

// The softmax of the first `count` floats of `from`; the lanes after them are zero.
ALWAYS_INLINE void softmax(Vec* to, const Vec* from, int count) {
  const int n = vectors_for(count);
  const auto logits = [&](int j) {
    const int real = count - j * kLanes;
    return real >= kLanes ? from[j] : first_lanes(real) ? from[j] : splat(-__builtin_inff());
  };
  Vec top = logits(0);
  for (int j = 1; j < n; ++j) top = larger(top, logits(j));
  top = lane_max(top);
  Vec total = to[0] = exp_negative(logits(0) - top);
  for (int j = 1; j < n; ++j) total += to[j] = exp_negative(logits(j) - top);
  total = lane_sum(total);
  for (int j = 0; j < n; ++j) to[j] /= total;
}

ALWAYS_INLINE Vec dot(const Vec* a, const Vec* b, int vectors) {
  Vec total = a[0] * b[0];
  for (int j = 1; j < vectors; ++j) total += a[j] * b[j];
  return lane_sum(total);
}

}  // namespace
}  // namespace srwm_smt
