// Shares a kernel's tasks among XLA's threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstdlib>
#include <memory>
#include <mutex>

#include "problem.h"
#include "xla/ffi/api/ffi.h"

namespace srwm_smt {
namespace {

namespace ffi = xla::ffi;

// Below this much work, waking another thread costs more than it saves.
constexpr int64_t kWorkPerThread = 1 << 18;

struct Tasks {
  int64_t count;
  int64_t work;          // Of all tasks: matrix entries times the steps or pixels that use them.
  int64_t most_at_once;  // How many neighbouring tasks a thread may claim together.
};

// Tasks that any thread may claim. A helper that starts late finds none, and touches no buffer.
template <class P>
struct Job {
  Job(const P& problem, Kernel<P> kernel, int64_t tasks)
      : problem(problem), kernel(kernel), tasks(tasks) {}

  // Returns false, having claimed nothing, if there is no memory to work in.
  bool work() {
    if (next >= tasks) return true;
    void* scratch = std::aligned_alloc(64, (kernel.scratch_bytes(problem) / 64 + 1) * 64);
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

  const P problem;
  const Kernel<P> kernel;
  const int64_t tasks;
  int64_t grain = 1, done = 0;
  std::atomic<int64_t> next{0};
  std::mutex mutex;
  std::condition_variable finished;
};

// The caller works too, and waits only for tasks that are running, so a busy pool cannot block it.
template <class P>
ffi::Error run(const P& problem, Kernel<P> kernel, Tasks tasks, ffi::ThreadPool& pool) {
  const auto job = std::make_shared<Job<P>>(problem, kernel, tasks.count);
  const int64_t threads =
      std::max<int64_t>(1, std::min({pool.num_threads(), job->tasks, tasks.work / kWorkPerThread}));
  job->grain = std::clamp<int64_t>(job->tasks / (4 * threads), 1, tasks.most_at_once);
  for (int64_t i = 1; i < threads; ++i) pool.Schedule([job] { job->work(); });
  const bool had_memory = job->work();
  const int64_t claimed = std::min(job->next.exchange(job->tasks), job->tasks);
  std::unique_lock<std::mutex> lock(job->mutex);
  job->finished.wait(lock, [&] { return job->done == claimed; });
  if (had_memory || claimed == job->tasks) return ffi::Error::Success();
  return ffi::Error(ffi::ErrorCode::kResourceExhausted, "srwm_smt: no memory for the CPU kernel");
}

}  // namespace
}  // namespace srwm_smt
