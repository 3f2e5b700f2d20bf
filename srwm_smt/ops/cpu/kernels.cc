// The table of kernels. setup.py compiles this file once for each instruction set, and names the
// result through KERNELS.
#include "delta_rule.h"
#include "dense.h"
#include "gated.h"
#include "images.h"
#include "norm.h"
#include "srwm.h"

namespace srwm_smt {
namespace {

template <int D>
using Published = SrwmTask<D, false>;
template <int D>
using Bounded = SrwmTask<D, true>;

template <template <int> class Sized, bool Backward>
struct Pass {
  // The papers' head size gets code of its own, with its loops unrolled.
  template <class Body>
  static auto with_task(const Problem& p, int64_t task, void* scratch, Body body) {
    if (p.d == 16 && p.d_out == 16) return body(Sized<16>(p, task, scratch));
    return body(Sized<0>(p, task, scratch));
  }

  static int64_t scratch_bytes(const Problem& p) {
    return with_task(p, 0, nullptr, [](auto&& task) { return task.used_bytes(); });
  }

  static void run(const Problem& p, int64_t task, void* scratch) {
    with_task(p, task, scratch, [](auto&& task) { Backward ? task.backward() : task.forward(); });
  }

  static constexpr Kernel<Problem> kernel = {scratch_bytes, run};
};

template <class Task, class P, bool Backward>
constexpr Kernel<P> kPass = {[](const P& p) { return Task(p, 0, nullptr).used_bytes(); },
                             [](const P& p, int64_t number, void* scratch) {
                               Task task(p, number, scratch);
                               Backward ? task.backward() : task.forward();
                             }};

}  // namespace

const Kernels KERNELS = {{Pass<Published, false>::kernel, Pass<Published, true>::kernel},
                         {Pass<Bounded, false>::kernel, Pass<Bounded, true>::kernel},
                         {Pass<DeltaRuleTask, false>::kernel, Pass<DeltaRuleTask, true>::kernel},
                         {{Convolution::scratch_bytes, convolve},
                          {Convolution::scratch_bytes, kernel_gradient},
                          {no_scratch, pool},
                          {no_scratch, pool_backward}},
                         {kPass<GatedTask, GatedProblem, false>, kPass<GatedTask, GatedProblem, true>},
                         {kPass<DenseTask, RowProblem, false>, kPass<DenseTask, RowProblem, true>},
                         {kPass<NormTask, RowProblem, false>, kPass<NormTask, RowProblem, true>}};

}  // namespace srwm_smt
