// The delta rule in chunks of a few steps, as matrix products; ../chunked.py has the equations.
//
// With Γᵢ the decay from the start of a chunk through step i, the gated rule is the plain one with
// the reads kᵢΓᵢ and qᵢΓᵢ and the write key kᵢ / Γᵢ, and the last Γ scales the result. So that the
// quotient cannot overflow, a chunk ends before Γ gets too small. It also ends before a reset.
// Sums over earlier steps are triangular loops, so that no step sees a later one, even as 0 · NaN.
#pragma once

#include "matrix.h"
#include "task.h"

namespace srwm_smt {
namespace {

// D is the head size if known at compile time, or 0.
template <int D>
class DeltaRuleTask : public Task {
 public:
  DeltaRuleTask(const Problem& p, int64_t task, void* scratch) : Task(p, task, scratch) {
    const int64_t kept = p.y ? kChunk : longest_segment();
    const int square = kLanes * (key() > value() ? key() : value());
    state_ = take(d_k(), value()), across_ = take(square, vectors_for(kChunk));
    results_ = take(2 * kChunk, value());
    reads_ = take(2 * kept, key()), scores_ = take(2 * kept, vectors_for(kChunk));
    write_keys_ = take(kept, key()), decays_ = take(kept, key());
    errors_ = take(kept, value()), written_ = take(kept, value());
    if (p.y) return;
    g_ = take(d_k(), value()), g_transposed_ = take(kLanes * value(), key());
    d_scores_ = take(2 * kChunk, vectors_for(kChunk));
    d_reads_ = take(2 * kChunk, key()), d_write_keys_ = take(kChunk, key());
    d_decay_ = take(1, key())[0];
    starts_ = reinterpret_cast<int*>(take(1, vectors_for(kept + 1)).data);
    history_ = take(kept * kLanes * value(), key());  // Few chunks are short, so most is untouched.
  }

  void forward() {
    for (int64_t example = first_; example < end_; ++example) {
      load_matrix(state_, at(p_.state, example));
      for (int64_t begin = 0; begin < p_.length; begin += p_.chunk) {
        if (begin && p_.snapshots) store_matrix(snapshot(example, begin), state_);
        for (int64_t t = begin, end = end_of(begin); t < end;) {
          if (resets(example, t)) load_matrix(state_, nullptr);
          t += advance</*Keep=*/false>(example, t, end, 0);
        }
      }
      store_matrix(at(p_.last_state, example), state_);
    }
  }

  void backward() {
    for (int64_t example = first_; example < end_; ++example) {
      load_matrix(g_, at(p_.d_last_state, example));
      for (int64_t begin = last_segment(); begin >= 0; begin -= p_.chunk) {
        load_matrix(state_, begin ? snapshot(example, begin) : at(p_.state, example));
        int count = starts_[0] = 0;
        for (int64_t t = begin, end = end_of(begin); t < end; starts_[++count] = t - begin) {
          if (resets(example, t)) load_matrix(state_, nullptr);
          transpose(kept_state(count), state_, d_k(), value());
          t += advance</*Keep=*/true>(example, t, end, t - begin);
        }
        while (count--) {
          const int slot = starts_[count];
          retreat(example, begin + slot, starts_[count + 1] - slot, slot, kept_state(count));
          if (resets(example, begin + slot)) load_matrix(g_, nullptr);
        }
      }
      if (p_.d_state) store_matrix(at(p_.d_state, example), g_);
    }
  }

 private:
  static constexpr int kChunk = D ? 8 : 16;  // Work within a chunk grows as its square.
  // A stronger decay in one step counts as this one, 4e-18, which float32 cannot tell from it.
  static constexpr float kLeastLogDecay = -40, kLeastDecay = 1e-18f;
  enum Input { kQ, kK, kV, kBeta, kLogDecay };

  int d_k() const { return D ? D : p_.d; }
  int d_v() const { return D ? D : p_.d_out; }
  int key() const { return vectors_for(d_k()); }
  int value() const { return vectors_for(d_v()); }
  // The same rows, with a stride that the compiler knows if it knows D.
  Rows keys(Rows x, int64_t first = 0) const { return strided(x, key()).from(first); }
  Rows values(Rows x, int64_t first = 0) const { return strided(x, value()).from(first); }
  Rows steps(Rows x, int64_t first = 0) const { return strided(x, vectors_for(kChunk)).from(first); }
  static Rows strided(Rows x, int vectors) { return {x.data, padded_stride(vectors)}; }
  Rows kept_state(int chunk) const { return keys(history_, int64_t{chunk} * kLanes * value()); }

  Rows take(int64_t rows, int vectors) {
    return {Task::take(rows * padded_stride(vectors)), padded_stride(vectors)};
  }

  void load_matrix(Rows to, const float* from) const {
    for (int i = 0; i < d_k(); ++i) {
      if (from) load_row(to[i], from + i * d_v(), d_v());
      else for (int j = 0; j < value(); ++j) to[i][j] = Vec{};
    }
  }
  void store_matrix(float* to, Rows from) const {
    for (int i = 0; i < d_k(); ++i) store_row(to + i * d_v(), from[i], d_v());
  }

  // Γ after the step at `position`, from that before it. Returns its least entry.
  ALWAYS_INLINE float decay(Vec* after, const Vec* before, int64_t position) const {
    const float* g = p_.inputs[kLogDecay] + position * p_.decay_width;
    const auto through = [&](Vec x, int j) {
      const Vec share = exp_negative(larger(splat(kLeastLogDecay), x));
      return before ? before[j] * share : share;
    };
    if (p_.decay_width == 1) {
      const Vec all = through(splat(*g), 0);
      for (int j = 0; j < key(); ++j) after[j] = all;
      return all[0];
    }
    Vec negated = splat(-1);
    for (int j = 0; j < key(); ++j) {
      after[j] = through(load(g + j * kLanes, d_k() - j * kLanes), j);
      negated = larger(-after[j], negated);
    }
    return -lane_max(negated)[0];
  }

  // Reads the keys and queries of the chunk that starts at step t, and returns its length.
  ALWAYS_INLINE int gather(int64_t example, int64_t t, int64_t end, int slot) const {
    const Rows reads = keys(reads_, 2 * slot), decays = keys(decays_, slot);
    int n = 0;
    for (; n < kChunk && t + n < end && !(n && resets(example, t + n)); ++n) {
      const int64_t now = position(example, t + n);
      if (p_.decay_width && decay(decays[n], n ? decays[n - 1] : nullptr, now) < kLeastDecay) break;
      Vec *k = reads[2 * n], *q = reads[2 * n + 1], *write_key = keys(write_keys_, slot)[n];
      load_row(k, p_.inputs[kK] + now * d_k(), d_k());
      load_row(q, p_.inputs[kQ] + now * d_k(), d_k());
      for (int j = 0; j < key(); ++j) {
        write_key[j] = p_.decay_width ? k[j] / decays[n][j] : k[j];
        if (p_.decay_width) k[j] *= decays[n][j], q[j] *= decays[n][j];
      }
    }
    return n;
  }

  // Runs one chunk from step t, and returns its length. Its work goes to the rows from `slot`.
  // Row 2i of `reads`, `scores` and `results` is for step i's key, and the next for its query.
  template <bool Keep>
  int advance(int64_t example, int64_t t, int64_t end, int slot) const {
    const int n = gather(example, t, end, slot);
    const Rows reads = keys(reads_, 2 * slot), write_keys = keys(write_keys_, slot);
    const Rows scores = steps(scores_, 2 * slot), written = values(written_, slot);
    const Rows state = values(state_), results = values(results_), across = steps(across_);
    transpose(across, write_keys, n, key());
    product(2 * n, vectors_for(n), d_k(), plain(reads), across,
            FINISH(i, j, sum) { scores[i][j] = sum; });
    product(Keep ? n : 2 * n, value(), d_k(), plain(Keep ? reads.every_other() : reads), state,
            FINISH(i, j, sum) { results[Keep ? 2 * i : i][j] = sum; });

    for (int i = 0; i < n; ++i) {
      const int64_t now = position(example, t + i), ahead = now + n * p_.heads;
      if (t + i + n < p_.length) {
        prefetch(p_.inputs[kQ], ahead, d_k()), prefetch(p_.inputs[kK], ahead, d_k());
        prefetch(p_.inputs[kV], ahead, d_v()), prefetch(p_.inputs[kBeta], ahead, 1);
        prefetch(p_.inputs[kLogDecay], ahead, p_.decay_width);
        if (!Keep) prefetch(p_.y, ahead, d_v());
      }
      const float *v = p_.inputs[kV] + now * d_v(), beta = p_.inputs[kBeta][now];
      combine<1>(value(), i, plain(scores.from(2 * i)), written, FINISH(, j, sum) {
        const Vec error = load(v + j * kLanes, d_v() - j * kLanes) - (results[2 * i][j] + sum);
        if (Keep) values(errors_, slot)[i][j] = error;
        written[i][j] = beta * error;
      });
      if (Keep) continue;
      float* y = p_.y + now * d_v();
      combine<1>(value(), i + 1, plain(scores.from(2 * i + 1)), written, FINISH(, j, sum) {
        store(y + j * kLanes, results[2 * i + 1][j] + sum, d_v() - j * kLanes);
      });
    }

    if (Keep && t + n == end) return n;
    const float* last = p_.decay_width ? floats(keys(decays_, slot)[n - 1]) : nullptr;
    product(d_k(), value(), n, transposed(write_keys), written,
            FINISH(i, j, sum) { state[i][j] = (last ? last[i] : 1) * (state[i][j] + sum); });
    return n;
  }

  // The transpose of a chunk of n steps: turns g from the cotangent of the state after it into
  // that of the state before, whose transpose is `before`.
  void retreat(int64_t example, int64_t t, int n, int slot, Rows before) const {
    const Rows reads = keys(reads_, 2 * slot), write_keys = keys(write_keys_, slot);
    const Rows scores = steps(scores_, 2 * slot), written = values(written_, slot);
    const Rows g = values(g_), g_transposed = keys(g_transposed_), d_results = values(results_);
    const Rows d_scores = steps(d_scores_), d_reads = keys(d_reads_), across = steps(across_);
    const Rows d_write_keys = keys(d_write_keys_);
    before = keys(before);
    if (p_.decay_width) {
      const float* last = floats(keys(decays_, slot)[n - 1]);
      for (int i = 0; i < d_k(); ++i) {
        const float share = last[i];
        for (int j = 0; j < value(); ++j) g[i][j] *= share;
      }
    }
    product(n, value(), d_k(), plain(write_keys), g,
            FINISH(i, j, sum) { d_results[2 * i][j] = sum; });
    for (int i = n - 1; i >= 0; --i) {
      const int64_t now = position(example, t + i);
      if (const int64_t ahead = now - n * p_.heads; t + i >= n) {
        prefetch(p_.d_y, ahead, d_v()), prefetch(p_.d_inputs[kV], ahead, d_v());
        prefetch(p_.d_inputs[kQ], ahead, d_k()), prefetch(p_.d_inputs[kK], ahead, d_k());
        prefetch(p_.d_inputs[kBeta], ahead, 1);
      }
      load_row(d_results[2 * i + 1], p_.d_y + now * d_v(), d_v());
      const float beta = p_.inputs[kBeta][now];
      float* d_value = p_.d_inputs[kV] + now * d_v();
      Vec d_beta = {};
      const int row = 2 * i + 1;
      const Factor later = transposed(scores.from(row), i);
      combine<1>(value(), 2 * n - row, later, d_results.from(row), FINISH(, j, sum) {
        const Vec d_written = d_results[2 * i][j] + sum;
        d_beta += d_written * values(errors_, slot)[i][j];
        store(d_value + j * kLanes, beta * d_written, d_v() - j * kLanes);
        d_results[2 * i][j] = -beta * d_written;
      });
      p_.d_inputs[kBeta][now] = lane_sum(d_beta)[0];
    }

    transpose(across, written, n, value());
    product(2 * n, vectors_for(n), d_v(), plain(d_results), across,
            FINISH(i, j, sum) { d_scores[i][j] = sum; });
    product(2 * n, key(), d_v(), plain(d_results), before,
            FINISH(i, j, sum) { d_reads[i][j] = sum; });
    transpose(g_transposed, g, d_k(), value());
    product(n, key(), d_v(), plain(written), g_transposed,
            FINISH(i, j, sum) { d_write_keys[i][j] = sum; });
    if (p_.decay_width) {
      // The first step's d log-decay is the product of the state before with its cotangent.
      for (int j = 0; j < key(); ++j) d_decay_[j] = Vec{};
      add_products(d_decay_, g_transposed, before, d_v());
      add_products(d_decay_, reads, d_reads, 2 * n);
    }
    for (int i = 0; i < n; ++i) {
      combine<2>(key(), i, plain(d_scores.from(2 * i)), write_keys,
                 FINISH(r, j, sum) { d_reads[2 * i + r][j] += sum; });
      const int row = 2 * i + 2;
      combine<1>(key(), 2 * n - row, transposed(d_scores.from(row), i), reads.from(row),
                 FINISH(, j, sum) { d_write_keys[i][j] += sum; });
      scatter(position(example, t + i), i, slot);
    }
    if (!t && !p_.d_state) return;
    product(d_k(), value(), 2 * n, transposed(reads), d_results,
            FINISH(i, j, sum) { g[i][j] += sum; });
  }

  // total += the sum of the first `rows` rows of a ⊙ b.
  ALWAYS_INLINE void add_products(Vec* total, Rows a, Rows b, int rows) const {
    for_tiles(key(), TILE(j, width) {
      constexpr int n = decltype(width)::value;
      Vec sums[n] = {};
      for (int i = 0; i < rows; ++i) {
        UNROLLED for (int c = 0; c < n; ++c) sums[c] += a[i][j + c] * b[i][j + c];
      }
      UNROLLED for (int c = 0; c < n; ++c) total[j + c] += sums[c];
    });
  }

  // Writes step i's d_q, d_k and d log-decay, and moves the last on to the next step.
  ALWAYS_INLINE void scatter(int64_t now, int i, int slot) const {
    const Vec *k = keys(reads_, 2 * (slot + i))[0], *q = keys(reads_, 2 * (slot + i))[1];
    const Vec *write_key = keys(write_keys_, slot)[i], *decay = keys(decays_, slot)[i];
    const Vec *d_read = keys(d_reads_)[2 * i], *d_query = keys(d_reads_)[2 * i + 1];
    const Vec* d_write = keys(d_write_keys_)[i];
    // A step's read of its own write is kept apart: no decay comes between them.
    const float own = floats(steps(d_scores_)[2 * i + 1])[i];
    Vec total = {};
    for (int j = 0; j < key(); ++j) {
      const int64_t offset = now * d_k() + j * kLanes, left = d_k() - j * kLanes;
      Vec d_q = d_query[j] + own * write_key[j], d_key = d_write[j] + own * q[j];
      if (p_.decay_width) d_q *= decay[j], d_key = d_key / decay[j] + d_read[j] * decay[j];
      else d_key += d_read[j];
      store(p_.d_inputs[kQ] + offset, d_q, left);
      store(p_.d_inputs[kK] + offset, d_key, left);
      if (!p_.decay_width) continue;
      if (p_.decay_width > 1) store(p_.d_inputs[kLogDecay] + offset, d_decay_[j], left);
      total += d_decay_[j];
      d_decay_[j] += write_key[j] * d_write[j] - k[j] * d_read[j] - q[j] * d_query[j];
    }
    if (p_.decay_width == 1) p_.d_inputs[kLogDecay][now] = lane_sum(total)[0];
  }

  Rows state_, across_, results_, reads_, scores_, write_keys_, decays_, errors_, written_;
  Rows g_, g_transposed_, d_scores_, d_reads_, d_write_keys_, history_;
  Vec* d_decay_;
  int* starts_;
};

}  // namespace
}  // namespace srwm_smt
