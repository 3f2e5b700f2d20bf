// Runs a cell along time, forwards and backwards. setup.py compiles this file once for each
// instruction set, and names the result through KERNELS.
//
// The forward pass keeps W once a chunk. The backward pass replays a chunk from that snapshot,
// keeping each W in scratch memory, and walks back through it. Undoing the writes instead would
// save the replay, but it cannot cross a reset, and it loses the early W of a head that grows.
#include "cells.h"
#include "delta_rule.h"
#include "images.h"

namespace srwm_smt {
namespace {

constexpr int kPrefetchSteps = 4;  // A head's rows lie too far apart for the hardware to guess.

// One head over one block of the batch.
template <class Cell>
class Task {
 public:
  static int64_t scratch_bytes(const Problem& p) {
    const Cell cell{p};
    const int64_t matrix = cell.shape().rows * cell.shape().stride, steps = kept_steps(p);
    const int64_t tapes = steps * cell.tape_size() + vectors_for(steps);
    return sizeof(Vec) * ((steps + 4) * matrix + tapes + cell.work_size());
  }

  Task(const Problem& p, int64_t task, void* scratch)
      : p_(p), cell_{p}, block_(task / p.heads), head_(task % p.heads) {
    const int64_t group_size = p.batch / p.w0_count, blocks_in_group = p.blocks / p.w0_count;
    const int64_t group = block_ / blocks_in_group, place = block_ % blocks_in_group;
    first_ = group * group_size + place * group_size / blocks_in_group;
    end_ = group * group_size + (place + 1) * group_size / blocks_in_group;
    w0_ = static_cast<Vec*>(scratch);
    g_ = w0_ + size();
    d_w0_ = g_ + size();
    work_ = d_w0_ + size();
    scales_ = work_ + cell_.work_size();
    tapes_ = scales_ + vectors_for(kept_steps(p));
    history_ = tapes_ + kept_steps(p) * cell_.tape_size();
    load_matrix(w0_, nullptr, at(p.w0, group));
  }

  void forward() {
    for (int64_t example = first_; example < end_; ++example) {
      Vec* w = history_;
      load_matrix(w, w0_, at(p_.state, example));
      for (int64_t begin = 0; begin < p_.length; begin += p_.chunk) {
        if (begin && p_.snapshots) store_matrix(snapshot(example, begin), w, nullptr);
        run_chunk</*Keep=*/false>(example, begin);
      }
      store_matrix(at(p_.last_state, example), w, w0_);
    }
  }

  void backward() {
    load_matrix(d_w0_, nullptr, nullptr);
    for (int64_t example = first_; example < end_; ++example) {
      load_matrix(g_, nullptr, at(p_.d_last_state, example));
      // The last state is W − w0.
      if (p_.d_last_state) for (int i = 0; i < size(); ++i) d_w0_[i] -= g_[i];
      for (int64_t begin = (p_.length - 1) / p_.chunk * p_.chunk; begin >= 0; begin -= p_.chunk) {
        if (begin) load_matrix(history_, nullptr, snapshot(example, begin));
        else load_matrix(history_, w0_, at(p_.state, example));
        run_chunk</*Keep=*/true>(example, begin);
        transpose_chunk(example, begin);
      }
      for (int i = 0; i < size(); ++i) d_w0_[i] += g_[i];
      if (p_.d_state) store_matrix(at(p_.d_state, example), g_, nullptr);
    }
    if (p_.d_w0) store_matrix(at(p_.d_w0, block_), d_w0_, nullptr);
  }

 private:
  static int64_t kept_steps(const Problem& p) {
    return p.y ? 1 : p.chunk < p.length ? p.chunk : p.length;
  }
  int size() const { return cell_.shape().rows * cell_.shape().stride; }
  int steps_from(int64_t begin) const {
    return p_.chunk < p_.length - begin ? p_.chunk : p_.length - begin;
  }
  int64_t position(int64_t example, int64_t t) const {
    return (example * p_.length + t) * p_.heads + head_;
  }
  bool resets(int64_t example, int64_t t) const {
    return p_.reset && p_.reset[example * p_.length + t];
  }
  bool shrinks(int64_t example, int64_t t) const {
    return p_.radius && (!p_.mask || p_.mask[example * p_.length + t]);
  }
  // This head's matrix in an array of [·, heads, matrix].
  template <class Float>
  Float* at(Float* matrices, int64_t index) const {
    return matrices ? matrices + (index * p_.heads + head_) * p_.d * p_.columns : nullptr;
  }
  float* snapshot(int64_t example, int64_t begin) const {
    const int64_t count = (p_.length - 1) / p_.chunk;
    const int64_t index = (example * p_.heads + head_) * count + begin / p_.chunk - 1;
    return p_.snapshots + index * p_.d * p_.columns;
  }

  // Advances from history_[0]: in place, or with Keep, into history_[1], history_[2], ...
  template <bool Keep>
  void run_chunk(int64_t example, int64_t begin) {
    const Cell cell = cell_;
    for (int i = 0, steps = steps_from(begin); i < steps; ++i) {
      const int64_t t = begin + i, slot = Keep ? i : 0;
      if (t + kPrefetchSteps < p_.length) cell.prefetch(position(example, t + kPrefetchSteps));
      Vec *w = history_ + slot * size(), *new_w = w + Keep * size();
      cell.step(position(example, t), resets(example, t) ? w0_ : w, new_w,
                tapes_ + slot * cell.tape_size(), work_);
      if (shrinks(example, t)) floats(scales_)[slot] = shrink(new_w, w0_, size(), p_.radius);
    }
  }

  void transpose_chunk(int64_t example, int64_t begin) {
    const Cell cell = cell_;
    for (int i = steps_from(begin) - 1; i >= 0; --i) {
      const bool reset = resets(example, begin + i);
      const Vec* w = history_ + int64_t{i} * size();
      if (shrinks(example, begin + i)) {
        transpose_shrink(w + size(), w0_, g_, d_w0_, size(), p_.radius, floats(scales_)[i]);
      }
      cell.transpose(position(example, begin + i), reset ? w0_ : w, w + size(), g_,
                     tapes_ + i * cell.tape_size(), work_);
      if (reset) for (int j = 0; j < size(); ++j) d_w0_[j] += g_[j], g_[j] = Vec{};
    }
  }

  // Calls body(index of a vector in the padded matrix, its offset in the array, floats left).
  template <class Body>
  ALWAYS_INLINE void for_vectors(Body body) const {
    const Shape shape = cell_.shape();
    int offset = 0;
    for (int row = 0; row < shape.rows; ++row) {
      UNROLLED for (int s = 0; s < Cell::kBlocks; ++s) {
        const int start = row * shape.stride + cell_.block_start(s), width = cell_.block_width(s);
        for (int j = 0; j < width; j += kLanes) body(start + j / kLanes, offset + j, width - j);
        offset += width;
      }
    }
  }

  // to = base + from, where null is zero.
  void load_matrix(Vec* to, const Vec* base, const float* from) const {
    for (int i = 0; i < size(); ++i) to[i] = base ? base[i] : Vec{};
    if (from) for_vectors([&](int i, int offset, int left) { to[i] += load(from + offset, left); });
  }

  // to = from − base, where null is zero.
  void store_matrix(float* to, const Vec* from, const Vec* base) const {
    for_vectors([&](int i, int offset, int left) {
      store(to + offset, base ? from[i] - base[i] : from[i], left);
    });
  }

  const Problem p_;
  const Cell cell_;
  const int64_t block_, head_;
  int64_t first_, end_;
  Vec *w0_, *g_, *d_w0_, *work_, *scales_, *tapes_, *history_;
};

template <int D>
using SrwmTask = Task<SrwmCell<D>>;

template <template <int> class Task, bool Backward>
struct Pass {
  template <int D>
  static void run_sized(const Problem& p, int64_t task, void* scratch) {
    Task<D> sized(p, task, scratch);
    Backward ? sized.backward() : sized.forward();
  }

  // The papers' head size gets code of its own, with every loop unrolled.
  static void run(const Problem& p, int64_t task, void* scratch) {
    (p.d == 16 && p.d_out == 16 ? run_sized<16> : run_sized<0>)(p, task, scratch);
  }

  static constexpr Kernel<Problem> kernel = {Task<0>::scratch_bytes, run};
};

}  // namespace

const Kernels KERNELS = {Pass<SrwmTask, false>::kernel,
                         Pass<SrwmTask, true>::kernel,
                         Pass<DeltaRuleTask, false>::kernel,
                         Pass<DeltaRuleTask, true>::kernel,
                         {{Convolution::scratch_bytes, convolve},
                          {Convolution::scratch_bytes, kernel_gradient},
                          {no_scratch, pool},
                          {no_scratch, pool_backward}}};

}  // namespace srwm_smt
