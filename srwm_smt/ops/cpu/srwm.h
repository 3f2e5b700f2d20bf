// Runs the SRWM's cell along time, forwards and backwards. A replay keeps each step's W.
#pragma once

#include "srwm_cell.h"
#include "task.h"

namespace srwm_smt {
namespace {

template <int D, bool Bounded>
class SrwmTask : public Task {
 public:
  SrwmTask(const Problem& p, int64_t task, void* scratch)
      : Task(p, task, scratch), cell_{p, head_ < p.unit_heads} {
    const int64_t kept = p.y ? 1 : longest_segment();
    w0_ = take(size()), g_ = take(size()), d_w0_ = take(size()), work_ = take(cell_.work_size());
    scales_ = take(vectors_for(2 * kept)), tapes_ = take(kept * cell_.tape_size());
    reads_ = take(2 * kept * cell_.key()), d_reads_ = take(2 * kept * cell_.shape().stride);
    history_ = take((kept + 1) * size());
  }

  void forward() {
    load_matrix(w0_, nullptr, at(p_.w0, group_));
    for (int64_t example = first_; example < end_; ++example) {
      Vec* w = history_;
      load_matrix(w, base(), at(p_.state, example));
      for (int64_t begin = 0; begin < p_.length; begin += p_.chunk) {
        if (begin && p_.snapshots) store_matrix(snapshot(example, begin), w, nullptr);
        run_segment</*Keep=*/false>(example, begin);
      }
      store_matrix(at(p_.last_state, example), w, base());
    }
  }

  void backward() {
    load_matrix(w0_, nullptr, at(p_.w0, group_));
    load_matrix(d_w0_, nullptr, nullptr);
    for (int64_t example = first_; example < end_; ++example) {
      load_matrix(g_, nullptr, at(p_.d_last_state, example));
      if (p_.d_last_state) add_to_base(-1);
      for (int64_t begin = last_segment(); begin >= 0; begin -= p_.chunk) {
        if (begin) load_matrix(history_, nullptr, snapshot(example, begin));
        else load_matrix(history_, base(), at(p_.state, example));
        run_segment</*Keep=*/true>(example, begin);
        transpose_segment(example, begin);
      }
      add_to_base(1);
      if (p_.d_state) store_matrix(at(p_.d_state, example), g_, nullptr);
    }
    if (p_.d_w0) store_matrix(at(p_.d_w0, block_), d_w0_, nullptr);
  }

 private:
  using Cell = SrwmCell<D, Bounded>;
  static constexpr int kPrefetchSteps = 4;
  static constexpr float kLeastScale = 1e-6f;  // A smaller c is multiplied in, lest w overflow.

  int size() const { return cell_.shape().rows * cell_.shape().stride; }
  // The cell's w is the state plus this.
  const Vec* base() const { return Bounded ? nullptr : w0_; }
  void add_to_base(float sign) {
    for (int i = 0; !Bounded && i < size(); ++i) d_w0_[i] += sign * g_[i];
  }
  // 1 / r², or 0 where the step does not shrink.
  float tightness(int64_t example, int64_t t) const {
    return Bounded && (!p_.mask || p_.mask[example * p_.length + t]) ? 1 / (p_.radius * p_.radius) : 0;
  }
  // The c that step i of a segment took, and the c that it left.
  float& taken(int i) const { return floats(scales_)[2 * i]; }
  float& left(int i) const { return floats(scales_)[2 * i + 1]; }
  bool settles(int i, int steps, float c) const { return Bounded && (i + 1 == steps || c < kLeastScale); }

  // Advances from history_[0]: in place, or with Keep, into history_[1], history_[2], ...
  template <bool Keep>
  void run_segment(int64_t example, int64_t begin) {
    const Cell cell = cell_;
    float c = 1, growth = 1;  // c⁻²
    for (int i = 0, steps = end_of(begin) - begin; i < steps; ++i) {
      const int64_t t = begin + i, slot = Keep ? i : 0;
      if (t + kPrefetchSteps < p_.length) cell.prefetch(position(example, t + kPrefetchSteps));
      Vec *w = history_ + slot * size(), *new_w = w + Keep * size();
      if (resets(example, t)) load_matrix(w, base(), nullptr), c = growth = 1;
      const float squares = cell.step(position(example, t), {w, w0_, c}, new_w, tapes_ + slot * cell.tape_size(), work_);
      if constexpr (!Bounded) continue;
      growth += squares * tightness(example, t);
      taken(slot) = c, left(slot) = c = 1 / __builtin_sqrtf(growth);
      if (!settles(i, steps, c)) continue;
      for (int j = 0; j < size(); ++j) new_w[j] *= c;
      c = growth = 1;
    }
  }

  void transpose_segment(int64_t example, int64_t begin) {
    const Cell cell = cell_;
    const int steps = end_of(begin) - begin, stride = cell.shape().stride, key = cell.key();
    float d_growth = 0;
    for (int i = steps - 1; i >= 0; --i) {
      const int64_t t = begin + i, at = position(example, t);
      if (i >= kPrefetchSteps) cell.prefetch_transpose(position(example, t - kPrefetchSteps));
      const Vec* w = history_ + int64_t{i} * size();
      if (const float c = left(i); settles(i, steps, c)) {
        const float along = dot(g_, w + size(), size())[0], inward = along * tightness(example, t);
        for (int j = 0; j < size(); ++j) g_[j] = c * (g_[j] - inward * w[size() + j]);
        d_growth = -c * c / 2 * along;
      }
      const float weight = i && !settles(i - 1, steps, left(i - 1)) ? tightness(example, t - 1) : 0;
      Vec *tape = tapes_ + i * cell.tape_size(), *d_reads = d_reads_ + Bounded * 2 * i * stride;
      cell.transpose(at, {w, w0_, Bounded ? taken(i) : 1}, g_, tape, work_, d_reads, d_growth, weight);
      if constexpr (Bounded) {
        load_row(reads_ + 2 * i * key, p_.inputs[0] + at * cell.d(), cell.d());
        for (int j = 0; j < key; ++j) reads_[(2 * i + 1) * key + j] = cell.open(tape).difference[j];
      }
      if (resets(example, t)) add_to_base(1), load_matrix(g_, nullptr, nullptr), d_growth = 0;
    }
    if constexpr (Bounded) {  // Every read took w0 too.
      const Rows d_w0 = {d_w0_, stride};
      product(cell.d(), stride, 2 * steps, transposed({reads_, key}), {d_reads_, stride},
              FINISH(i, j, sum) { d_w0[i][j] += sum; });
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
  Vec *w0_, *g_, *d_w0_, *work_, *scales_, *tapes_, *reads_, *d_reads_, *history_;
};

}  // namespace
}  // namespace srwm_smt
