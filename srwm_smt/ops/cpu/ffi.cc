// The XLA custom calls: buffers in, and the choice of instruction set.
//
// The Python files here say what each buffer is. An empty buffer stands for an absent one.
#include <algorithm>

#include "jobs.h"
#include "problem.h"
#include "xla/ffi/api/ffi.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace srwm_smt {
namespace {

// 0: portable, 1: AVX2, 2: AVX-512.
int best_instruction_set() {
#if defined(HAS_X86_KERNELS)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
  return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") ? 2 : 1;
#else
  return 0;
#endif
}

const Kernels& kernels_for([[maybe_unused]] int64_t limit) {
#if defined(HAS_X86_KERNELS)
  const int64_t level = std::min<int64_t>(limit, best_instruction_set());
  if (level > 0) return level == 2 ? kernels_avx512 : kernels_avx2;
#endif
  return kernels_portable;
}

// Hands out a call's buffers in order.
struct Buffers {
  ffi::RemainingArgs arguments;
  ffi::RemainingRets results;
  size_t next_argument = 0, next_result = 0;

  ffi::AnyBuffer argument() { return arguments.get<ffi::AnyBuffer>(next_argument++).value(); }
  ffi::AnyBuffer result() { return *results.get<ffi::AnyBuffer>(next_result++).value(); }
};

template <class T = float>
T* data(const ffi::AnyBuffer& buffer) {
  return buffer.element_count() ? static_cast<T*>(buffer.untyped_data()) : nullptr;
}

int64_t from_end(const ffi::AnyBuffer& buffer, int axis) {
  return buffer.dimensions()[buffer.dimensions().size() - axis];
}

// Under vmap every buffer gains the same leading axes, which here just lengthen the batch.
ffi::Error recurrence(ffi::ThreadPool pool, ffi::RemainingArgs arguments,
                      ffi::RemainingRets results, int64_t instruction_set, bool backward,
                      int64_t chunk, int64_t blocks, int64_t d_out, int64_t gates, int64_t writes,
                      int64_t unit_heads, int64_t decay_width, float radius) {
  const bool srwm = gates > 0;
  const int input_count = srwm ? 1 : 5;
  Buffers buffers{arguments, results};
  Problem p = {};

  const ffi::AnyBuffer first = buffers.argument();
  if (!first.element_count()) return ffi::Error::Success();
  p.inputs[0] = data(first);
  for (int i = 1; i < input_count; ++i) p.inputs[i] = data(buffers.argument());
  p.length = from_end(first, 3), p.heads = from_end(first, 2), p.d = from_end(first, 1);
  p.batch = first.element_count() / (p.length * p.heads * p.d);
  p.d_out = d_out, p.gates = gates, p.writes = writes, p.radius = radius, p.chunk = chunk;
  p.unit_heads = unit_heads, p.decay_width = decay_width;
  p.columns = srwm ? d_out + 2 * p.d + gates : d_out;
  p.blocks = blocks * (p.batch / from_end(first, 4));

  const ffi::AnyBuffer w0 = buffers.argument();
  p.w0 = data(w0);
  p.w0_count = p.w0 ? w0.element_count() / (p.heads * p.d * p.columns) : 1;
  p.state = data(buffers.argument());
  p.reset = data<bool>(buffers.argument());
  p.mask = data<bool>(buffers.argument());

  const Kernels& kernels = kernels_for(instruction_set);
  // Neighbouring heads share cache lines, so a thread takes several at once where it can.
  const Tasks tasks{p.blocks * p.heads, p.batch * p.length * p.heads * p.d * p.columns, p.heads};
  const auto kernel = (!srwm ? kernels.delta_rule : radius ? kernels.bounded_srwm : kernels.srwm)[backward];
  if (!backward) {
    p.y = data(buffers.result());
    p.last_state = data(buffers.result());
    p.snapshots = data(buffers.result());
    return run(p, kernel, tasks, pool);
  }
  p.snapshots = data(buffers.argument());
  p.d_y = data(buffers.argument());
  p.d_last_state = data(buffers.argument());
  for (int i = 0; i < input_count; ++i) p.d_inputs[i] = data(buffers.result());
  p.d_w0 = data(buffers.result());
  p.d_state = data(buffers.result());
  return run(p, kernel, tasks, pool);
}

ffi::Error images(ffi::ThreadPool pool, ffi::RemainingArgs arguments, ffi::RemainingRets results,
                  int64_t instruction_set, int64_t operation, bool relu) {
  Buffers buffers{arguments, results};
  const ffi::AnyBuffer x = buffers.argument(), other = buffers.argument(), y = buffers.result();
  ImageProblem p = {};
  p.x = data(x), p.other = data(other), p.bias = data(buffers.argument()), p.y = data(y);
  p.relu = relu, p.inputs = from_end(x, 1), p.outputs = from_end(y, 1);
  const ffi::AnyBuffer& unpooled = operation == kPoolBackward ? y : x;
  p.count = from_end(x, 4), p.height = from_end(unpooled, 3), p.width = from_end(unpooled, 2);
  p.blocks = y.dimensions()[0];
  if (operation == kPool) p.winners = data(buffers.result());
  const int64_t work = p.count * p.height * p.width * p.inputs * p.outputs;
  return run(p, kernels_for(instruction_set).images[operation], {p.blocks, work, 1}, pool);
}

ffi::Error gated(ffi::ThreadPool pool, ffi::RemainingArgs arguments, ffi::RemainingRets results,
                 int64_t instruction_set, bool backward, int64_t blocks, int64_t truncate) {
  Buffers buffers{arguments, results};
  const ffi::AnyBuffer start = buffers.argument(), x = buffers.argument(), first = buffers.argument();
  GatedProblem p = {};
  p.batch = from_end(x, 3), p.length = from_end(x, 2), p.input = from_end(x, 1);
  p.memory = from_end(start, 1), p.hidden = from_end(first, backward ? 2 : 1);
  p.blocks = blocks, p.truncate = truncate;
  p.start = data(start), p.x = data(x), p.first = data(first), p.second = data(buffers.argument());
  const Kernels& kernels = kernels_for(instruction_set);
  const Tasks tasks{blocks, p.batch * p.length * p.memory * p.hidden, 1};
  if (!backward) {
    p.first_bias = data(buffers.argument()), p.second_bias = data(buffers.argument());
    p.memories = data(buffers.result()), p.saved = data(buffers.result());
    return run(p, kernels.gated[0], tasks, pool);
  }
  p.memories = data(buffers.argument()), p.saved = data(buffers.argument());
  p.d_memories = data(buffers.argument());
  p.d_start = data(buffers.result()), p.d_x = data(buffers.result());
  p.d_first = data(buffers.result()), p.d_second = data(buffers.result());
  return run(p, kernels.gated[1], tasks, pool);
}

ffi::Error rows(ffi::ThreadPool pool, ffi::RemainingArgs arguments, ffi::RemainingRets results,
                int64_t instruction_set, bool backward, bool norm, bool relu, int64_t blocks) {
  Buffers buffers{arguments, results};
  const ffi::AnyBuffer x = buffers.argument(), weights = buffers.argument();
  RowProblem p = {};
  p.rows = from_end(x, 2), p.inputs = from_end(x, 1), p.blocks = blocks, p.relu = relu;
  p.outputs = norm ? p.inputs : weights.element_count() / p.inputs;
  p.x = data(x), p.weights = data(weights), p.bias = data(buffers.argument());
  p.other = data(buffers.argument()), p.y = data(buffers.result()), p.d_weights = data(buffers.result());
  const Kernels& kernels = kernels_for(instruction_set);
  const int64_t work = p.rows * p.inputs * (norm ? 4 : p.outputs / 4 + 1);
  return run(p, (norm ? kernels.norm : kernels.dense)[backward], {blocks, work, 1}, pool);
}

auto bind() {
  return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets().Attr<int64_t>("instruction_set");
}

XLA_FFI_DEFINE_HANDLER(kGated, gated,
                       bind().Attr<bool>("backward").Attr<int64_t>("blocks").Attr<int64_t>("truncate"));

XLA_FFI_DEFINE_HANDLER(kRows, rows,
                       bind().Attr<bool>("backward").Attr<bool>("norm").Attr<bool>("relu").Attr<int64_t>("blocks"));

XLA_FFI_DEFINE_HANDLER(kImages, images, bind().Attr<int64_t>("operation").Attr<bool>("relu"));

XLA_FFI_DEFINE_HANDLER(kRecurrence, recurrence,
                       bind()
                           .Attr<bool>("backward")
                           .Attr<int64_t>("chunk")
                           .Attr<int64_t>("blocks")
                           .Attr<int64_t>("d_out")
                           .Attr<int64_t>("gates")
                           .Attr<int64_t>("writes")
                           .Attr<int64_t>("unit_heads")
                           .Attr<int64_t>("decay_width")
                           .Attr<float>("radius"));

}  // namespace
}  // namespace srwm_smt

EXPORT XLA_FFI_Error* srwm_smt_recurrence(XLA_FFI_CallFrame* frame) {
  return srwm_smt::kRecurrence(frame);
}
EXPORT XLA_FFI_Error* srwm_smt_images(XLA_FFI_CallFrame* frame) { return srwm_smt::kImages(frame); }
EXPORT XLA_FFI_Error* srwm_smt_gated(XLA_FFI_CallFrame* frame) { return srwm_smt::kGated(frame); }
EXPORT XLA_FFI_Error* srwm_smt_rows(XLA_FFI_CallFrame* frame) { return srwm_smt::kRows(frame); }
EXPORT int srwm_smt_instruction_set() { return srwm_smt::best_instruction_set(); }
