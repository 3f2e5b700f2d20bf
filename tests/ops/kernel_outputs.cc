// Runs both recurrences, forwards and backwards, on fixed inputs, and writes all results as floats.
// It needs no XLA, so that an emulator can run it.
#include <cstdio>
#include <cstdlib>
#include <list>
#include <vector>

#include "problem.h"

using namespace srwm_smt;

std::list<std::vector<float>> inputs, results;

float* drawn(int64_t count, float low, float high) {
  static uint32_t seed = 1;
  for (float& x : inputs.emplace_back(count)) {
    seed = seed * 1664525 + 1013904223;
    x = low + (high - low) * (seed >> 8) / (1 << 24);
  }
  return inputs.back().data();
}

float* result(int64_t count) { return results.emplace_back(count).data(); }

void run(const Problem& p, Kernel<Problem> kernel) {
  void* scratch = std::aligned_alloc(64, (kernel.scratch_bytes(p) / 64 + 1) * 64);
  for (int64_t task = 0; task < p.blocks * p.heads; ++task) kernel.run(p, task, scratch);
  std::free(scratch);
}

void both_passes(bool srwm, int d, int d_out, int decay_width, float radius) {
  Problem p = {};
  p.batch = p.blocks = p.heads = 2, p.length = 70, p.chunk = 64, p.w0_count = 1;
  p.d = d, p.d_out = d_out, p.columns = srwm ? d_out + 2 * d + 4 : d_out;
  p.gates = 4 * srwm, p.writes = 15, p.unit_heads = 1, p.radius = radius, p.decay_width = decay_width;
  const int64_t steps = p.batch * p.length * p.heads, matrix = d * p.columns;
  const int widths[5] = {d, d, d_out, 1, decay_width}, count = srwm ? 1 : decay_width ? 5 : 4;
  const float lows[5] = {-0.2f, -0.2f, -1, 0, -1}, highs[5] = {0.2f, 0.2f, 1, 1, 0};
  for (int i = 0; i < count; ++i) p.inputs[i] = drawn(steps * widths[i], lows[i], highs[i]);
  static bool reset[140];
  reset[75] = true, p.reset = reset;
  if (srwm) p.w0 = drawn(p.heads * matrix, -0.4f, 0.4f);
  p.state = drawn(4 * matrix, -0.1f, 0.1f);
  p.y = result(steps * d_out), p.last_state = result(4 * matrix), p.snapshots = result(4 * matrix);
  const auto* passes = !srwm ? KERNELS.delta_rule : radius ? KERNELS.bounded_srwm : KERNELS.srwm;
  run(p, passes[0]);

  p.y = p.last_state = nullptr;
  p.d_y = drawn(steps * d_out, -1, 1), p.d_last_state = drawn(4 * matrix, -1, 1);
  for (int i = 0; i < count; ++i) p.d_inputs[i] = result(steps * widths[i]);
  p.d_state = result(4 * matrix), p.d_w0 = srwm ? result(4 * matrix) : nullptr;
  run(p, passes[1]);
}

int main() {
  both_passes(true, 16, 16, 0, 0);
  both_passes(true, 5, 19, 0, 1);
  both_passes(false, 16, 16, 0, 0);
  both_passes(false, 64, 64, 1, 0);
  both_passes(false, 21, 35, 21, 0);
  for (const auto& array : results) {
    for (float x : array) std::printf("%.9g ", x);
    std::printf("\n");
  }
}
