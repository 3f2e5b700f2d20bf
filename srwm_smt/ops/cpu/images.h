// 3×3 convolution and 3×3 max-pooling of stride 2, both with a padding of one.
//
// In a padded image the value under tap t at pixel p lies at pixel_offset[p] + tap_offset[t].
// The output sums over taps, and the kernel's gradient over pixels, so one product serves both.
#pragma once

#include "problem.h"
#include "simd.h"

namespace srwm_smt {
namespace {

constexpr int kTile = 2 * kLanes;  // Output channels at once.
constexpr int kStrip = 128;        // Pixels whose inputs and cotangents fit the first-level cache.

constexpr int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
ALWAYS_INLINE Vec positive(Vec v) { return v < 0.0f ? Vec{} : v; }  // NaN stays NaN.

// Calls use(i, v, sum), where sum = Σ_k image[rows[i] + columns[k]] · b[k][v] and b is [depth][2].
template <int Vectors, class Use>
ALWAYS_INLINE void product(const float* image, const int64_t* rows, int64_t count,
                           const int64_t* columns, int64_t depth, const Vec* b, Use use) {
  constexpr int kRows = Vectors == 2 ? 6 : 8;  // As many sums as AVX2 has registers for.
  for (int64_t first = 0; first < count; first += kRows) {
    const float* a[kRows];
    UNROLLED for (int i = 0; i < kRows; ++i) a[i] = image + rows[smaller(first + i, count - 1)];
    Vec sums[kRows][Vectors];
    UNROLLED for (int i = 0; i < kRows; ++i) {
      UNROLLED for (int v = 0; v < Vectors; ++v) sums[i][v] = Vec{};
    }
    for (int64_t k = 0; k < depth; ++k) {
      const int64_t column = columns[k];
      UNROLLED for (int i = 0; i < kRows; ++i) {
        UNROLLED for (int v = 0; v < Vectors; ++v) sums[i][v] += a[i][column] * b[2 * k + v];
      }
    }
    UNROLLED for (int i = 0; i < kRows; ++i) {
      UNROLLED for (int v = 0; v < Vectors; ++v) {
        if (first + i < count) use(first + i, v, sums[i][v]);
      }
    }
  }
}

// One thread's padded copy of an image, with the offsets into it.
struct Convolution {
  static int64_t scratch_bytes(const ImageProblem& p) {
    const int64_t taps = 9 * p.inputs, padded = (p.height + 2) * (p.width + 2) * p.inputs;
    return sizeof(Vec) * 2 * (taps + kStrip) + 8 * (taps + p.height * p.width) + 4 * padded;
  }

  Convolution(const ImageProblem& p, void* scratch)
      : p(p), taps(9 * p.inputs), pixels(p.height * p.width), row((p.width + 2) * p.inputs) {
    packed = static_cast<Vec*>(scratch);
    tap_offsets = reinterpret_cast<int64_t*>(packed + 2 * (taps + kStrip));
    pixel_offsets = tap_offsets + taps;
    padded = reinterpret_cast<float*>(pixel_offsets + pixels);
    for (int64_t i = 0, *to = tap_offsets; i < 3; ++i) {
      for (int64_t j = 0; j < 3 * p.inputs; ++j) *to++ = i * row + j;
    }
    for (int64_t i = 0, *to = pixel_offsets; i < p.height; ++i) {
      for (int64_t j = 0; j < p.width; ++j) *to++ = i * row + j * p.inputs;
    }
    __builtin_memset(padded, 0, sizeof(float) * (p.height + 2) * row);
  }

  void read(int64_t image) {
    const int64_t length = p.width * p.inputs;
    for (int64_t i = 0; i < p.height; ++i) {
      const float* from = p.x + (image * p.height + i) * length;
      float* to = padded + (i + 1) * row + p.inputs;
      for (int64_t j = 0; j < length; j += kLanes) {
        const Vec values = load(from + j, length - j);
        store(to + j, p.relu ? positive(values) : values, length - j);
      }
    }
  }

  // Multiplies by the tile of `b` [depth, outputs] that starts at `channel`, and calls
  // use(row, channel, lanes, sum) on each vector of the result, [count, outputs] at row + channel.
  template <class Use>
  ALWAYS_INLINE void multiply(const int64_t* rows, int64_t count, const int64_t* columns,
                              int64_t depth, const float* b, int64_t channel, Use use) {
    const int64_t outputs = p.outputs, lanes = smaller(outputs - channel, kTile);
    for (int64_t k = 0; k < depth; ++k) load_row(packed + 2 * k, b + k * outputs + channel, lanes);
    const auto place = [=](int64_t i, int v, Vec sum) __attribute__((always_inline)) {
      use(i * outputs, channel + v * kLanes, lanes - v * kLanes, sum);
    };
    if (lanes > kLanes) product<2>(padded, rows, count, columns, depth, packed, place);
    else product<1>(padded, rows, count, columns, depth, packed, place);
  }

  const ImageProblem& p;
  const int64_t taps, pixels, row;
  Vec* packed;
  int64_t *tap_offsets, *pixel_offsets;
  float* padded;
};

#define ON_SUM [=](int64_t row, int64_t channel, int lanes, Vec sum) __attribute__((always_inline))

void convolve(const ImageProblem& p, int64_t image, void* scratch) {
  Convolution c(p, scratch);
  c.read(image);
  float* y = p.y + image * c.pixels * p.outputs;
  const float* bias = p.bias;
  for (int64_t tile = 0; tile < p.outputs; tile += kTile) {
    c.multiply(c.pixel_offsets, c.pixels, c.tap_offsets, c.taps, p.other, tile, ON_SUM {
      store(y + row + channel, bias ? sum + load(bias + channel, lanes) : sum, lanes);
    });
  }
}

// y is [blocks, taps + 1, outputs]: each block's gradient of the kernel, then of the bias.
void kernel_gradient(const ImageProblem& p, int64_t block, void* scratch) {
  Convolution c(p, scratch);
  float* total = p.y + block * (c.taps + 1) * p.outputs;
  __builtin_memset(total, 0, sizeof(float) * (c.taps + 1) * p.outputs);
  const auto add = ON_SUM {
    store(total + row + channel, load(total + row + channel, lanes) + sum, lanes);
  };
  const int64_t end = (block + 1) * p.count / p.blocks;
  for (int64_t image = block * p.count / p.blocks; image < end; ++image) {
    c.read(image);
    for (int64_t first = 0; first < c.pixels; first += kStrip) {
      const int64_t pixels = smaller(c.pixels - first, kStrip);
      const float* d_y = p.other + (image * c.pixels + first) * p.outputs;
      for (int64_t tile = 0; tile < p.outputs; tile += kTile) {
        c.multiply(c.tap_offsets, c.taps, c.pixel_offsets + first, pixels, d_y, tile, add);
        for (int64_t v = 0, channel = tile; v < 2 && channel < p.outputs; ++v, channel += kLanes) {
          Vec sum = {};
          for (int64_t k = 0; k < pixels; ++k) sum += c.packed[2 * k + v];
          add(c.taps * p.outputs, channel, p.outputs - channel, sum);
        }
      }
    }
  }
}

int64_t no_scratch(const ImageProblem&) { return 0; }

// For each vector of a pooled image, calls body(its index, its lanes, for_taps). In turn,
// for_taps(visit) calls visit(tap, index) on those of the window's nine that lie in the image.
template <class Body>
ALWAYS_INLINE void for_windows(const ImageProblem& p, int64_t image, Body body) {
  const int64_t height = p.height, width = p.width, channels = p.inputs;
  const int64_t rows = (height + 1) / 2, columns = (width + 1) / 2;
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < columns; ++j) {
      for (int64_t c = 0; c < channels; c += kLanes) {
        body(((image * rows + i) * columns + j) * channels + c, channels - c, [=](auto visit) {
          UNROLLED for (int tap = 0; tap < 9; ++tap) {
            const int64_t y = 2 * i + tap / 3 - 1, x = 2 * j + tap % 3 - 1;
            if (y < 0 || y >= height || x < 0 || x >= width) continue;
            visit(splat(tap), ((image * height + y) * width + x) * channels + c);
          }
        });
      }
    }
  }
}

void pool(const ImageProblem& p, int64_t image, void*) {
  for_windows(p, image, [p](int64_t window, int lanes, auto for_taps) {
    Vec top = splat(-__builtin_inff()), winner = splat(4);
    for_taps([&](Vec tap, int64_t at) {
      const Vec value = load(p.x + at, lanes);
      const IntVec wins = (value > top) | (value != value);  // The first of equals, or a NaN.
      top = wins ? value : top, winner = wins ? tap : winner;
    });
    store(p.y + window, top, lanes);
    store(p.winners + window, winner, lanes);
  });
}

void pool_backward(const ImageProblem& p, int64_t image, void*) {
  const int64_t size = p.height * p.width * p.inputs;
  __builtin_memset(p.y + image * size, 0, sizeof(float) * size);
  for_windows(p, image, [p](int64_t window, int lanes, auto for_taps) {
    const Vec d_top = load(p.x + window, lanes), winner = load(p.other + window, lanes);
    for_taps([&](Vec tap, int64_t at) {
      store(p.y + at, load(p.y + at, lanes) + (winner == tap ? d_top : Vec{}), lanes);
    });
  });
}

}  // namespace
}  // namespace srwm_smt
