// The XLA custom calls: buffers in, the choice of instruction set, and threads.
//
// operators.py says what each buffer is. An empty buffer stands for an absent one. Under vmap
// every buffer gains the same leading axes, which here just lengthen the batch.
#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstdlib>
#include <memory>
#include <mutex>

#include "problem.h"
#include "xla/ffi/api/ffi.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace srwm_smt {
namespace {

namespace ffi = xla::ffi;

// Below this many matrix entries times steps, waking another thread costs more than it saves.
constexpr int64_t kWorkPerThread = 1 << 18;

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

// Tasks that any thread may claim. A helper that starts late finds none, and touches no buffer.
struct Job {
  Job(const Problem& problem, Kernel kernel)
      : problem(problem), kernel(kernel), tasks(problem.blocks * problem.heads) {}

  // Returns false, having claimed nothing, if there is no memory to work in.
  bool work() {
    if (next >= tasks) return true;
    const size_t bytes = (kernel.scratch_bytes(problem) + 63) / 64 * 64;
    void* scratch = std::aligned_alloc(64, bytes);
    if (!scratch) return false;
    int64_t count = 0;
    for (int64_t first; (first = next.fetch_add(grain)) < tasks;) {
      for (int64_t task = first; task < std::min(first + grain, tasks); ++task, ++count) {
        kernel.run(problem, task, scratch);
      }
    }
    std::free(scratch);
    const std::lock_guard<std::mutex> lock(mutex);
    if ((done += count) == tasks) finished.notify_one();
    return true;
  }

  const Problem problem;
  const Kernel kernel;
  const int64_t tasks;
  int64_t grain = 1, done = 0;
  std::atomic<int64_t> next{0};
  std::mutex mutex;
  std::condition_variable finished;
};

// The caller works too, and waits only for tasks that are running, so a busy pool cannot block it.
ffi::Error run(const Problem& p, Kernel kernel, ffi::ThreadPool& pool) {
  const auto job = std::make_shared<Job>(p, kernel);
  const int64_t work = p.batch * p.length * p.heads * p.d * p.columns;
  const int64_t threads =
      std::max<int64_t>(1, std::min({pool.num_threads(), job->tasks, work / kWorkPerThread}));
  // Neighbouring heads share cache lines, so a thread takes several at once where it can.
  job->grain = std::clamp<int64_t>(job->tasks / (4 * threads), 1, p.heads);
  for (int64_t i = 1; i < threads; ++i) pool.Schedule([job] { job->work(); });
  const bool had_memory = job->work();
  const int64_t claimed = std::min(job->next.exchange(job->tasks), job->tasks);
  std::unique_lock<std::mutex> lock(job->mutex);
  job->finished.wait(lock, [&] { return job->done == claimed; });
  if (had_memory || claimed == job->tasks) return ffi::Error::Success();
  return ffi::Error(ffi::ErrorCode::kResourceExhausted, "srwm_smt: no memory for the CPU kernel");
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

ffi::Error call(ffi::ThreadPool pool, ffi::RemainingArgs arguments, ffi::RemainingRets results,
                bool backward, int64_t instruction_set, int64_t chunk, int64_t blocks,
                int64_t d_out, int64_t gates, int64_t writes) {
  const bool srwm = gates > 0;
  const int input_count = srwm ? 1 : 4;
  Buffers buffers{arguments, results};
  Problem p = {};

  const ffi::AnyBuffer first = buffers.argument();
  if (!first.element_count()) return ffi::Error::Success();
  p.inputs[0] = data(first);
  for (int i = 1; i < input_count; ++i) p.inputs[i] = data(buffers.argument());
  p.length = from_end(first, 3), p.heads = from_end(first, 2), p.d = from_end(first, 1);
  p.batch = first.element_count() / (p.length * p.heads * p.d);
  p.d_out = d_out, p.gates = gates, p.writes = writes, p.chunk = chunk;
  p.columns = srwm ? d_out + 2 * p.d + gates : d_out;
  p.blocks = blocks * (p.batch / from_end(first, 4));

  const ffi::AnyBuffer w0 = buffers.argument();
  p.w0 = data(w0);
  p.w0_count = p.w0 ? w0.element_count() / (p.heads * p.d * p.columns) : 1;
  p.state = data(buffers.argument());
  p.reset = data<bool>(buffers.argument());

  const Kernels& kernels = kernels_for(instruction_set);
  if (!backward) {
    p.y = data(buffers.result());
    p.last_state = data(buffers.result());
    p.snapshots = data(buffers.result());
    return run(p, srwm ? kernels.srwm_forward : kernels.delta_rule_forward, pool);
  }
  p.snapshots = data(buffers.argument());
  p.d_y = data(buffers.argument());
  p.d_last_state = data(buffers.argument());
  for (int i = 0; i < input_count; ++i) p.d_inputs[i] = data(buffers.result());
  p.d_w0 = data(buffers.result());
  p.d_state = data(buffers.result());
  return run(p, srwm ? kernels.srwm_backward : kernels.delta_rule_backward, pool);
}

XLA_FFI_DEFINE_HANDLER(kHandler, call,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::ThreadPool>()
                           .RemainingArgs()
                           .RemainingRets()
                           .Attr<bool>("backward")
                           .Attr<int64_t>("instruction_set")
                           .Attr<int64_t>("chunk")
                           .Attr<int64_t>("blocks")
                           .Attr<int64_t>("d_out")
                           .Attr<int64_t>("gates")
                           .Attr<int64_t>("writes"));

}  // namespace
}  // namespace srwm_smt

EXPORT XLA_FFI_Error* srwm_smt_recurrence(XLA_FFI_CallFrame* frame) {
  return srwm_smt::kHandler(frame);
}
EXPORT int srwm_smt_instruction_set() { return srwm_smt::best_instruction_set(); }
