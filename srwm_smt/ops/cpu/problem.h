// What ffi.cc hands to the kernels, which are compiled once for each instruction set.
#pragma once

#include <cstdint>

namespace srwm_smt {

// One call. Arrays are row-major float32; a null pointer is an array that is absent or unwanted.
// A matrix is [d, columns], and a task runs one head over one block of the batch.
struct Problem {
  int64_t batch, length, heads, d, d_out, columns;
  int64_t gates, writes;  // SRWM only. Bit s of `writes` lets block s of y, q, k, b change.
  float radius;           // SRWM only. If not 0, W − w0 shrinks to within it after each step.
  int64_t unit_heads;     // SRWM only. The first heads, whose keys have unit length.
  int64_t decay_width;    // Delta rule only: 0, 1 or d.
  int64_t chunk;          // Steps between snapshots.
  int64_t w0_count;       // The batch is this many equal groups, each with its own w0.
  int64_t blocks;         // A multiple of w0_count: no block spans two groups.

  const float* inputs[5];  // x, or q, k, v, beta, log decay: [batch, length, heads, ...]
  const float* w0;         // [w0_count, heads, matrix]; null for the delta rule
  const float* state;      // [batch, heads, matrix]
  const bool* reset;       // [batch, length]
  const bool* mask;        // [batch, length]. The inputs are zero where it is false.
  float* snapshots;        // [batch, heads, chunks - 1, matrix]: W at the end of each chunk

  float* y;           // [batch, length, heads, d_out]
  float* last_state;  // as `state`

  const float* d_y;
  const float* d_last_state;
  float* d_inputs[5];
  float* d_w0;  // [blocks, heads, matrix], so that the sum does not depend on the threads
  float* d_state;
};

enum ImageOperation { kConvolve, kKernelGradient, kPool, kPoolBackward, kImageOperations };

// One call on images [count, height, width, channels], which is their size before any pooling.
// A task fills one of the `blocks` entries along the first axis of y.
struct ImageProblem {
  int64_t count, height, width, inputs, outputs, blocks;
  bool relu;  // Convolve max(x, 0).

  const float* x;      // The images; for kPoolBackward, the cotangent of the pooled ones.
  const float* other;  // By operation: the kernel, the output's cotangent, nothing, the winners.
  const float* bias;   // [outputs]
  float* y;
  float* winners;  // As y: which of a window's nine values was the largest.
};

// One pass of the gated cell. A task runs one of the batch's `blocks`, and sizes are whole vectors.
struct GatedProblem {
  int64_t batch, length, memory, input, hidden, blocks;
  int64_t truncate;  // If not 0, no gradient passes from a multiple of it to the step before.

  const float* start;  // [batch, memory]
  const float* x;      // [batch, length, input]
  const float *first, *second, *first_bias, *second_bias;
  float* memories;  // [batch, length, memory]
  float* saved;     // [batch, length, hidden + 2 memory]

  const float* d_memories;
  float *d_start, *d_x;
  float *d_first, *d_second;  // [blocks, rows + 1, columns]: the last row is the bias's.
};

// One pass of a layer that treats each row alone. A task runs one of the rows' `blocks`.
struct RowProblem {
  int64_t rows, inputs, outputs, blocks;
  bool relu;  // Take max(x, 0).

  const float* x;        // [rows, inputs]
  const float* weights;  // [inputs, outputs], transposed in a backward pass; or a norm's scales
  const float* bias;     // [outputs]
  const float* other;    // [rows, outputs]: added to y, or in a backward pass y's cotangent
  float* y;              // Or x's cotangent.
  float* d_weights;      // [blocks, weights' rows + 1, outputs]: the last row is the bias's.
};

template <class P>
struct Kernel {
  int64_t (*scratch_bytes)(const P&);
  // `scratch` is aligned to 64 bytes and belongs to this thread.
  void (*run)(const P&, int64_t task, void* scratch);
};

// Each pair is the forward pass and the backward one.
struct Kernels {
  Kernel<Problem> srwm[2], bounded_srwm[2], delta_rule[2];
  Kernel<ImageProblem> images[kImageOperations];
  Kernel<GatedProblem> gated[2];
  Kernel<RowProblem> dense[2], norm[2];
};

extern const Kernels kernels_portable, kernels_avx2, kernels_avx512;

}  // namespace srwm_smt
