#include "drivers/attention.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "drivers/fetch_list.h"
#include "drivers/sequences.h"
#include "isa/attention_table.h"

namespace qk {
namespace {

// Up to this many groups of queries share each pass over the keys.
constexpr int64_t kMostTaskGroups = 8;
constexpr int64_t kTaskValues = 8 << 10, kTasksPerThread = 16;
// Where each thread gets this many heads, of no more tokens than the second-level cache holds, a task is a whole head.
constexpr int64_t kLeastOwnHeads = 6, kMostOwnTokens = 1024;

int64_t history_floats(int64_t room, int64_t head_dim, int64_t width) {
  return checked_product({room, head_dim + round_up(head_dim, width)});
}

struct Sequence {
  int64_t first_token, tokens;
  int64_t first_key;  // where its first token lies in the KV cache
  int64_t room, room_before;
  int64_t keys;  // how many of its tokens are keys; the rest are padding
};

// A query is one head of one token. Those that share a KV head are counted token by token, and fill groups together.
struct Task {
  const Sequence* sequence;
  int64_t kv_head, first, end;  // queries, or tokens
};

class Pass {
 public:
  Pass(const FloatKernels& floats, const Attention& layer, const float* qkv, float* out)
      : floats_(floats),
        kernels_(*floats.attention),
        layer_(layer),
        qkv_(qkv),
        out_(out),
        width_(2 * floats.lanes),
        dim_(layer.head_dim),
        stride_((layer.heads + 2 * layer.kv_heads) * dim_),
        sharing_(layer.heads / layer.kv_heads),
        rope_pairs_(layer.frequencies ? layer.frequencies->size() : 0) {}

  void run(Pool& pool, const std::vector<int64_t>& offsets, const int32_t* positions, const KvCache* cache,
           const int32_t* key_counts) {
    lay_out(offsets, positions, cache, key_counts);
    const int64_t tokens = offsets.back();
    compute_cos_sin(pool, tokens, positions);
    const auto short_enough = [](const Sequence& sequence) { return sequence.tokens <= kMostOwnTokens; };
    const int64_t heads = int64_t(sequences_.size()) * layer_.kv_heads;
    whole_heads_ = !cache && heads >= kLeastOwnHeads * pool.threads() &&
                   std::all_of(sequences_.begin(), sequences_.end(), short_enough);
    if (whole_heads_) {
      return pool.run(heads,
                      [&](int64_t head) { whole_head(sequences_[head / layer_.kv_heads], head % layer_.kv_heads); });
    }
    histories_ = cache ? cache->data : transient_buffer(checked_product({floats_before(total_room_), sizeof(float)}));
    if (cache) clear_skipped(*cache);
    const int64_t groups = tokens * layer_.heads / kGroupRows / (kTasksPerThread * pool.threads());
    const std::vector<Task> tasks =
        split(sharing_, kGroupRows * std::clamp<int64_t>(groups, 1, kMostTaskGroups), false);
    // With a task for each head, as in decoding, the thread that will read a new key is the one to write it.
    if (int64_t(tasks.size()) == heads) return run_tasks(pool, tasks, &Pass::remember_and_attend);
    run_tasks(pool, split(1, round_up(ceil_div(kTaskValues, 2 * dim_), width_), true), &Pass::remember);
    run_tasks(pool, tasks, &Pass::attend);
  }

 private:
  void run_tasks(Pool& pool, const std::vector<Task>& tasks,
                 void (Pass::*body)(const Task&, const History&) const) const {
    pool.run(int64_t(tasks.size()), [&](int64_t index) {
      const Task& task = tasks[index];
      (this->*body)(task, shared_history(*task.sequence, task.kv_head));
    });
  }

  void lay_out(const std::vector<int64_t>& offsets, const int32_t* positions, const KvCache* cache,
               const int32_t* key_counts) {
    for (size_t index = 0; index + 1 < offsets.size(); ++index) {
      const int64_t first = offsets[index], tokens = offsets[index + 1] - first, position = positions[first];
      for (int64_t token = 0; token < tokens; ++token) {
        if (cache) checked_index(position + token, cache->capacity, "Position");
        require(positions[first + token] == position + token, "Positions must be consecutive within a sequence.");
      }
      const int64_t room = round_up(cache ? cache->capacity : tokens, width_);
      const int64_t keys = key_counts ? std::clamp<int64_t>(key_counts[index], 1, tokens) : tokens;
      sequences_.push_back({first, tokens, cache ? position : 0, room, total_room_, keys});
      total_room_ += room;
    }
  }

  void compute_cos_sin(Pool& pool, int64_t tokens, const int32_t* positions) {
    if (!rope_pairs_) return;
    cos_sin_ = transient_buffer(checked_product({tokens, 2 * rope_pairs_, sizeof(float)}));
    pool.run_ranges(tokens, kTaskValues / (4 * rope_pairs_), [&](int64_t token, int64_t end) {
      for (; token < end; ++token) {
        kernels_.cos_sin(positions[token], layer_.frequencies->floats(), rope_pairs_, layer_.rotary_gain,
                         cos_sin(token));
      }
    });
  }

  // Runs of `size` items of each KV head, where a token has `per_token`. Runs `by_key` end where the KV cache's do.
  std::vector<Task> split(int64_t per_token, int64_t size, bool by_key) const {
    std::vector<Task> tasks;
    for (const Sequence& sequence : sequences_) {
      const int64_t end = sequence.tokens * per_token, shift = by_key ? sequence.first_key % size : 0;
      for (int64_t kv_head = 0; kv_head < layer_.kv_heads; ++kv_head) {
        for (int64_t first = -shift; first < end; first += size) {
          tasks.push_back({&sequence, kv_head, std::max<int64_t>(first, 0), std::min(end, first + size)});
        }
      }
    }
    return tasks;
  }

  int64_t floats_before(int64_t room) const {
    return checked_product({layer_.kv_heads, history_floats(room, dim_, width_)});
  }
  History history(float* data, const Sequence& sequence) const {
    return {data, data + sequence.room * dim_, sequence.room, dim_};
  }
  History shared_history(const Sequence& sequence, int64_t kv_head) const {
    float* own = reinterpret_cast<float*>(histories_.get()) + floats_before(sequence.room_before);
    return history(own + kv_head * history_floats(sequence.room, dim_, width_), sequence);
  }
  float* cos_sin(int64_t token) const { return reinterpret_cast<float*>(cos_sin_.get()) + token * 2 * rope_pairs_; }

  // Head `index` of a token's queries, keys and values.
  const float* head(int64_t token, int64_t index) const { return qkv_ + token * stride_ + index * dim_; }

  // A query or key after the QK norm and RoPE. It is written to `room` if the layer has either.
  const float* placed(int64_t token, int64_t index, const std::optional<Norm>& norm, float* room) const {
    const float* x = head(token, index);
    if (norm) floats_.norm(norm->view(), x, room, dim_);
    if (rope_pairs_) kernels_.rope(cos_sin(token), rope_pairs_, norm ? room : x, room, dim_);
    return norm || rope_pairs_ ? room : x;
  }

  void remember(const Task& task, const History& past) const {
    thread_local Scratch keys_room;
    const Sequence& sequence = *task.sequence;
    const int64_t index = layer_.heads + task.kv_head;
    float* room = layer_.key_norm || rope_pairs_ ? keys_room.get<float>(width_ * dim_) : nullptr;
    for (int64_t at = task.first, count; at < task.end; at += count) {
      const int64_t token = sequence.first_token + at, key = sequence.first_key + at;
      count = std::min(task.end - at, width_ - key % width_);
      for (int64_t row = 0; room && row < count; ++row) placed(token + row, index, layer_.key_norm, room + row * dim_);
      kernels_.remember(past, {room ? room : head(token, index), head(token, index + layer_.kv_heads),
                               room ? dim_ : stride_, stride_, key, int(count)});
    }
  }

  // Positions that a caller skipped hold zeros.
  void clear_skipped(const KvCache& cache) const {
    for (size_t index = 0; index < sequences_.size(); ++index) {
      const Sequence& sequence = sequences_[index];
      const int64_t length = (*cache.lengths)[index].exchange(sequence.first_key + sequence.tokens);
      const std::vector<float> zeros(length < sequence.first_key ? dim_ : 0);
      for (int64_t key = length; key < sequence.first_key; ++key) {
        for (int64_t kv_head = 0; kv_head < layer_.kv_heads; ++kv_head) {
          kernels_.remember(shared_history(sequence, kv_head), {zeros.data(), zeros.data(), 0, 0, key, 1});
        }
      }
    }
  }

  void remember_and_attend(const Task& task, const History& past) const {
    remember({task.sequence, task.kv_head, 0, task.sequence->tokens}, past);
    for (int64_t first = task.first, size = kMostTaskGroups * kGroupRows; first < task.end; first += size) {
      attend({task.sequence, task.kv_head, first, std::min(task.end, first + size)}, past);
    }
  }

  void whole_head(const Sequence& sequence, int64_t kv_head) const {
    thread_local Scratch room;
    const History past = history(room.get<float>(history_floats(sequence.room, dim_, width_)), sequence);
    remember_and_attend({&sequence, kv_head, 0, sequence.tokens * sharing_}, past);
  }

  // Calls body(group, row, token of the sequence, head) for each of a task's queries.
  template <class Body>
  void each_query(const Task& task, QueryGroup* group, Body body) const {
    int64_t token = task.first / sharing_, shared = task.first % sharing_;
    for (int64_t query = task.first, row = 0; query < task.end; ++query) {
      body(*group, int(row), token, task.kv_head * sharing_ + shared);
      if (++shared == sharing_) shared = 0, ++token;
      if (++row == kGroupRows) row = 0, ++group;
    }
  }

  // Heads lie a token apart. For a group's tokens, these list where its results go, and what this thread is likely to
  // read next: the same tokens of the next head, or else later queries.
  void list_ahead(const Task& task, FetchList& inputs, FetchList& results) const {
    const int64_t first_head = task.kv_head * sharing_, floats = std::min<int64_t>(sharing_, kGroupRows) * dim_;
    const int64_t later = (task.end - task.first) / sharing_, next_key = layer_.heads + task.kv_head + 1;
    for (int64_t token = 0, tokens = ceil_div(kGroupRows, sharing_); token < tokens; ++token) {
      results.add((token * layer_.heads + first_head) * dim_, floats);
      if (whole_heads_ && task.kv_head + 1 < layer_.kv_heads) {
        inputs.add(token * stride_ + (first_head + sharing_) * dim_, floats);
        inputs.add(token * stride_ + next_key * dim_, dim_);
        inputs.add(token * stride_ + (next_key + layer_.kv_heads) * dim_, dim_);
      } else {
        inputs.add((token + later) * stride_ + first_head * dim_, floats);
      }
    }
  }

  void attend(const Task& task, const History& past) const {
    thread_local Scratch room;
    const Sequence& sequence = *task.sequence;
    const int64_t count = ceil_div(task.end - task.first, kGroupRows), scratch_floats = 2 * kGroupRows * kKeySlab;
    const int64_t group_floats = kGroupRows * round_up(dim_, std::max<int64_t>(kChunk, width_));
    float* scratch = room.get<float>(scratch_floats + 2 * count * group_floats + dim_);
    float* next = scratch + scratch_floats;
    const int64_t max_distance = layer_.relative_bias ? layer_.relative_bias->shape[1] / 2 : -1;
    QueryGroup groups[kMostTaskGroups];
    for (QueryGroup* group = groups; group < groups + count; ++group, next += 2 * group_floats) {
      group->started = false;
      group->queries = next;
      group->outputs = next + group_floats;
      group->max_distance = max_distance;
      group->softcap = float(layer_.softcap * std::numbers::log2e);
    }
    const float gain = float(layer_.scale * std::numbers::log2e);
    each_query(task, groups, [&](QueryGroup& group, int row, int64_t token, int64_t index) {
      const int64_t own = group.own[row] = sequence.first_key + token;
      group.rows = row + 1;
      group.first_seen[row] = layer_.window ? std::max<int64_t>(0, own - *layer_.window + 1) : 0;
      group.end_seen[row] = layer_.causal ? own + 1 : sequence.first_key + sequence.keys;
      if (layer_.lookahead) group.end_seen[row] = std::min(group.end_seen[row], own + 1 + *layer_.lookahead);
      if (max_distance >= 0)
        group.bias[row] = layer_.relative_bias->floats() + index * (2 * max_distance + 1) + max_distance;
      kernels_.set_query(group, row, placed(sequence.first_token + token, index, layer_.query_norm, next), dim_, gain);
    });
    const int64_t end = groups[count - 1].end_seen[groups[count - 1].rows - 1];
    FetchList inputs, results;
    if (sequence.tokens > kGroupRows) list_ahead(task, inputs, results);
    for (int64_t slab = groups[0].first_seen[0] / kKeySlab * kKeySlab; slab < end; slab += kKeySlab) {
      const int64_t chunks = std::min(kKeySlab, end - slab) * dim_ / (width_ * kChunk);
      Scattered prefetches[2] = {inputs.over(chunks), results.over(chunks)};
      for (int64_t group = 0; group < count; ++group) {
        const int64_t token = sequence.first_token + (task.first + group * kGroupRows) / sharing_;
        inputs.aim(prefetches[0], head(token, 0));
        results.aim(prefetches[1], out_ + token * layer_.heads * dim_);
        kernels_.advance(groups[group], past, slab, scratch, prefetches);
      }
      inputs.clear();
      results.clear();
    }
    each_query(task, groups, [&](QueryGroup& group, int row, int64_t token, int64_t index) {
      const float* sinks = floats_or_null(layer_.sinks);
      const float sink_weight = sinks ? std::exp2(sinks[index] * std::numbers::log2e_v<float> - group.peaks[row]) : 0;
      kernels_.result(group, row, dim_, sink_weight,
                      out_ + ((sequence.first_token + token) * layer_.heads + index) * dim_);
    });
  }

  const FloatKernels& floats_;
  const AttentionKernels& kernels_;
  const Attention& layer_;
  const float* qkv_;
  float* out_;
  const int64_t width_, dim_, stride_, sharing_, rope_pairs_;
  std::vector<Sequence> sequences_;
  int64_t total_room_ = 0;
  bool whole_heads_ = false;
  Buffer cos_sin_, histories_;
};

}  // namespace

void Attention::check() const {
  require(0 < head_dim && head_dim <= 4096, "A head cannot have ", head_dim, " dimensions.");
  require(0 < kv_heads && 0 < heads && heads <= INT32_MAX && heads % kv_heads == 0, kv_heads,
          " KV heads do not divide ", heads, " heads.");
  require(window.value_or(1) > 0, "A sliding window must hold a key.");
  require(!frequencies || 2 * frequencies->expect(Dtype::f32).size() <= head_dim,
          "The rotary width is past the head's.");
  require(0 <= lookahead.value_or(0) && lookahead.value_or(0) <= INT32_MAX, "A lookahead cannot be negative or huge.");
  if (sinks) sinks->expect(Dtype::f32, {heads});
  if (query_norm) query_norm->check_width(head_dim);
  if (key_norm) key_norm->check_width(head_dim);
  if (relative_bias) {
    const Shape& shape = relative_bias->expect_rank(Dtype::f32, 2).shape;
    require(shape[0] == heads && shape[1] % 2 == 1, "A relative bias must be [heads, an odd number], not ", shape, ".");
  }
}

KvCache::KvCache(const Engine& engine, const Attention& layer, int64_t sequences, int64_t capacity)
    : sequences(sequences),
      capacity(capacity),
      kv_heads(layer.kv_heads),
      head_dim(layer.head_dim),
      lanes(engine.kernels().floats->lanes) {
  layer.check();
  require(capacity > 0, "A cache must have room for a token.");
  const int64_t room = round_up(checked_product({capacity}), 2 * lanes);
  data = transient_buffer(
      checked_product({sequences, kv_heads, history_floats(room, head_dim, 2 * lanes), sizeof(float)}));
  lengths = std::make_shared<std::vector<std::atomic<int64_t>>>(sequences);
}

Tensor attention(const Engine& engine, const Tensor& qkv, const Attention& layer, const Tensor& offsets,
                 const Tensor& positions, const std::optional<KvCache>& cache, const OptionalTensor& key_counts) {
  layer.check();
  const FloatKernels* kernels = engine.kernels().floats;
  const int64_t tokens = qkv.expect_rows((layer.heads + 2 * layer.kv_heads) * layer.head_dim).shape[0];
  const int64_t count = offsets.expect_rank(Dtype::i32, 1).shape[0] - 1;
  if (cache) {
    require(cache->sequences == count, "This cache holds ", cache->sequences, " sequences, not ", count, ".");
    require(cache->kv_heads == layer.kv_heads && cache->head_dim == layer.head_dim && cache->lanes == kernels->lanes,
            "This cache was made for another layer or backend.");
  }
  if (key_counts) {
    key_counts->expect(Dtype::i32, {count});
    require(!cache && !layer.causal && !layer.window,
            "Key counts are for attention with no cache, causal mask or window.");
  }
  positions.expect(Dtype::i32, {tokens});
  const Tensor y = Tensor::empty({tokens, layer.heads * layer.head_dim});
  engine.submit([=](Pool& pool) {
    Pass(*kernels, layer, qkv.floats(), y.floats())
        .run(pool, read_offsets(offsets, tokens), positions.ints(), cache ? &*cache : nullptr,
             key_counts ? key_counts->ints() : nullptr);
  });
  return y;
}

}  // namespace qk
