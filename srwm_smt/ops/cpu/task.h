// What the two recurrences' tasks share: one head's place in the arrays, and scratch memory.
//
// A forward pass keeps the matrix once a segment of `Problem::chunk` steps. A backward pass replays
// a segment from that snapshot, keeping its work, and walks back through it. Undoing the writes
// would save the replay, but it cannot cross a reset, and it loses the early matrix of a head that
// grows or decays.
#pragma once

#include "problem.h"
#include "products.h"

namespace srwm_smt {
namespace {

// One head over one block of the batch.
class Task {
 public:
  int64_t used_bytes() const { return used_; }

 protected:
  // With no scratch, the task only counts what it would take.
  Task(const Problem& p, int64_t task, void* scratch)
      : p_(p), block_(task / p.heads), head_(task % p.heads), scratch_(static_cast<char*>(scratch)) {
    const int64_t group_size = p.batch / p.w0_count, blocks_in_group = p.blocks / p.w0_count;
    const int64_t place = block_ % blocks_in_group;
    group_ = block_ / blocks_in_group;
    first_ = group_ * group_size + place * group_size / blocks_in_group;
    end_ = group_ * group_size + (place + 1) * group_size / blocks_in_group;
  }

  Vec* take(int64_t vectors) {
    Vec* taken = scratch_ ? reinterpret_cast<Vec*>(scratch_ + used_) : nullptr;
    used_ += (vectors * sizeof(Vec) + 63) / 64 * 64;
    return taken;
  }

  int64_t longest_segment() const { return end_of(0); }
  int64_t last_segment() const { return (p_.length - 1) / p_.chunk * p_.chunk; }
  int64_t end_of(int64_t segment) const {
    return segment + p_.chunk < p_.length ? segment + p_.chunk : p_.length;
  }
  int64_t position(int64_t example, int64_t t) const {
    return (example * p_.length + t) * p_.heads + head_;
  }
  bool resets(int64_t example, int64_t t) const {
    return p_.reset && p_.reset[example * p_.length + t];
  }
  // This head's matrix in an array of [·, heads, matrix].
  template <class Float>
  Float* at(Float* matrices, int64_t index) const {
    return matrices ? matrices + (index * p_.heads + head_) * p_.d * p_.columns : nullptr;
  }
  float* snapshot(int64_t example, int64_t segment) const {
    const int64_t count = (p_.length - 1) / p_.chunk;
    const int64_t index = (example * p_.heads + head_) * count + segment / p_.chunk - 1;
    return p_.snapshots + index * p_.d * p_.columns;
  }

  // A head's rows lie too far apart for the hardware to guess.
  static ALWAYS_INLINE void prefetch(const float* array, int64_t position, int width) {
    for (int i = 0; i < width; i += 16) __builtin_prefetch(array + position * width + i, 0, 2);
  }

  const Problem p_;
  const int64_t block_, head_;
  int64_t group_, first_, end_;

 private:
  char* const scratch_;
  int64_t used_ = 0;
};

}  // namespace
}  // namespace srwm_smt
