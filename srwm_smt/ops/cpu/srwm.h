// Runs the SRWM's cell along time, forwards and backwards. A replay keeps each step's W.
#pragma once

#include "srwm_cell.h"
#include "task.h"

namespace srwm_smt {
namespace {

template <int D>
class SrwmTask : public Task {
 public:
  SrwmTask(const Problem& p, int64_t task, void* scratch) : Task(p, task, scratch), cell_{p} {
    const int64_t kept = p.y ? 1 : longest_segment();
    w0_ = take(size()), g_ = take(size()), d_w0_ = take(size()), work_ = take(cell_.work_size());
    scales_ = take(vectors_for(kept)), tapes_ = take(kept * cell_.tape_size());
    history_ = take((kept + 1) * size());
  }

  void forward() {
    load_matrix(w0_, nullptr, at(p_.w0, group_));
    for (int64_t example = first_; example < end_; ++example) {
      Vec* w = history_;
      load_matrix(w, w0_, at(p_.state, example));
      for (int64_t begin = 0; begin < p_.length; begin += p_.chunk) {
        if (begin && p_.snapshots) store_matrix(snapshot(example, begin), w, nullptr);
        run_segment</*Keep=*/false>(example, begin);
      }
      store_matrix(at(p_.last_state, example), w, w0_);
    }
  }

  void backward() {
    load_matrix(w0_, nullptr, at(p_.w0, group_));
    load_matrix(d_w0_, nullptr, nullptr);
    for (int64_t example = first_; example < end_; ++example) {
      load_matrix(g_, nullptr, at(p_.d_last_state, example));
      // The last state is W − w0.
      if (p_.d_last_state) for (int i = 0; i < size(); ++i) d_w0_[i] -= g_[i];
      for (int64_t begin = last_segment(); begin >= 0; begin -= p_.chunk) {
        if (begin) load_matrix(history_, nullptr, snapshot(example, begin));
        else load_matrix(history_, w0_, at(p_.state, example));
        run_segment</*Keep=*/true>(example, begin);
        transpose_segment(example, begin);
      }
      for (int i = 0; i < size(); ++i) d_w0_[i] += g_[i];
      if (p_.d_state) store_matrix(at(p_.d_state, example), g_, nullptr);
    }
    if (p_.d_w0) store_matrix(at(p_.d_w0, block_), d_w0_, nullptr);
  }

 private:
  using Cell = SrwmCell<D>;
  static constexpr int kPrefetchSteps = 4;

  int size() const { return cell_.shape().rows * cell_.shape().stride; }
  bool shrinks(int64_t example, int64_t t) const {
    return p_.radius && (!p_.mask || p_.mask[example * p_.length + t]);
  }

  // Advances from history_[0]: in place, or with Keep, into history_[1], history_[2], ...
  template <bool Keep>
  void run_segment(int64_t example, int64_t begin) {
    const Cell cell = cell_;
    for (int i = 0, steps = end_of(begin) - begin; i < steps; ++i) {
      const int64_t t = begin + i, slot = Keep ? i : 0;
      if (t + kPrefetchSteps < p_.length) cell.prefetch(position(example, t + kPrefetchSteps));
      Vec *w = history_ + slot * size(), *new_w = w + Keep * size();
      cell.step(position(example, t), resets(example, t) ? w0_ : w, new_w,
                tapes_ + slot * cell.tape_size(), work_);
      if (shrinks(example, t)) floats(scales_)[slot] = shrink(new_w, w0_, size(), p_.radius);
    }
  }

  void transpose_segment(int64_t example, int64_t begin) {
    const Cell cell = cell_;
    for (int i = end_of(begin) - begin - 1; i >= 0; --i) {
      const bool reset = resets(example, begin + i);
      if (i >= kPrefetchSteps) cell.prefetch_transpose(position(example, begin + i - kPrefetchSteps));
      const Vec* w = history_ + int64_t{i} * size();
      if (shrinks(example, begin + i)) {
        transpose_shrink(w + size(), w0_, g_, d_w0_, size(), p_.radius, floats(scales_)[i]);
      }
      cell.transpose(position(example, begin + i), reset ? w0_ : w, g_,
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

  const Cell cell_;
  Vec *w0_, *g_, *d_w0_, *work_, *scales_, *tapes_, *history_;
};

}  // namespace
}  // namespace srwm_smt
