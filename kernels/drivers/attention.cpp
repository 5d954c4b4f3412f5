#include "drivers/attention.h"

#include <algorithm>
#include <cfloat>
#include <cstring>
#include <limits>
#include <numbers>

#include "drivers/rotary.h"
#include "drivers/sequences.h"

namespace qk {
namespace {

// Keys are taken this many at a time, from position 0, so that a group's scores stay in the first-level cache.
constexpr int64_t kKeySlab = 256;
// Up to this many groups of queries share each pass over the keys.
constexpr int64_t kMostTaskGroups = 8;
constexpr int64_t kTaskValues = 8 << 10;

// One KV head of one sequence: keys as [key panel][head_dim][width], then values as [dimension panel][key][width].
struct History {
  static int64_t floats(int64_t room, int64_t head_dim, int64_t width) {
    return checked_product({room, head_dim + round_up(head_dim, width)});
  }

  float* keys;
  float* values;
  int64_t room;  // keys, in whole panels
};

struct Sequence {
  int64_t first_token, tokens;
  int64_t first_position;
  int64_t first_key;  // where its first token lies in the history
  float* histories;
  int64_t room;
};

// A query is one head of one token. Those that share a KV head are counted token by token, and fill groups together.
struct Task {
  const Sequence* sequence;
  int64_t kv_head, first_query, end_query;
};

// The running softmax of a group of queries.
struct GroupState {
  float *queries, *outputs, *totals, *peaks;
  int64_t first_query;
  int rows;
};

class Pass {
 public:
  Pass(const FloatKernels& kernels, const Attention& layer, const float* qkv, float* out)
      : kernels_(kernels),
        layer_(layer),
        qkv_(qkv),
        out_(out),
        width_(2 * kernels.lanes),
        dim_(layer.head_dim),
        dim_panels_(ceil_div(dim_, width_)),
        sharing_(layer.heads / layer.kv_heads),
        turn_count_(layer.frequencies ? layer.frequencies->size() : 0) {}

  void run(Pool& pool, const std::vector<int64_t>& offsets, const int32_t* positions, const KvCache* cache) {
    lay_out(offsets, positions, cache);
    const int64_t tokens = offsets.back();
    const Buffer turns = transient_buffer(checked_product({tokens, 2 * turn_count_, sizeof(float)}));
    turns_ = reinterpret_cast<float*>(turns.get());
    // Whole panels of keys, so that two threads seldom write to one cache line.
    const int64_t grain = round_up(ceil_div(kTaskValues, 2 * layer_.kv_heads * dim_), width_);
    pool.run_ranges(tokens, grain, [&](int64_t begin, int64_t end) {
      auto index = std::upper_bound(offsets.begin(), offsets.end(), begin) - offsets.begin() - 1;
      for (int64_t token = begin; token < end; ++token) {
        if (token == offsets[index + 1]) ++index;
        remember(sequences_[index], token - offsets[index], !cache);
      }
    });
    const std::vector<Task> tasks = split(tokens, pool.threads());
    pool.run(int64_t(tasks.size()), [&](int64_t index) { attend(tasks[index]); });
  }

 private:
  void lay_out(const std::vector<int64_t>& offsets, const int32_t* positions, const KvCache* cache) {
    int64_t total_room = 0;
    for (size_t index = 0; index + 1 < offsets.size(); ++index) {
      const int64_t first = offsets[index], tokens = offsets[index + 1] - first, position = positions[first];
      for (int64_t token = 0; token < tokens; ++token) {
        if (cache) checked_index(position + token, cache->capacity, "Position");
        require(positions[first + token] == position + token, "Positions must be consecutive within a sequence.");
      }
      const int64_t room = round_up(cache ? cache->capacity : tokens, width_);
      sequences_.push_back({first, tokens, position, cache ? position : 0, nullptr, room});
      total_room += room;
    }
    histories_ =
        cache ? cache->data
              : transient_buffer(checked_product({layer_.kv_heads, History::floats(total_room, dim_, width_), 4}));
    float* next = reinterpret_cast<float*>(histories_.get());
    for (Sequence& sequence : sequences_) {
      sequence.histories = next;
      next += layer_.kv_heads * History::floats(sequence.room, dim_, width_);
    }
  }

  std::vector<Task> split(int64_t tokens, int threads) const {
    const int64_t groups = tokens * layer_.heads / kGroupRows;
    const int64_t queries = std::clamp<int64_t>(groups / (16 * threads), 1, kMostTaskGroups) * kGroupRows;
    std::vector<Task> tasks;
    for (const Sequence& sequence : sequences_) {
      for (int64_t kv_head = 0; kv_head < layer_.kv_heads; ++kv_head) {
        for (int64_t first = 0, end = sequence.tokens * sharing_; first < end; first += queries) {
          tasks.push_back({&sequence, kv_head, first, std::min(end, first + queries)});
        }
      }
    }
    return tasks;
  }

  History history(const Sequence& sequence, int64_t kv_head) const {
    float* keys = sequence.histories + kv_head * sequence.room * (dim_ + dim_panels_ * width_);
    return {keys, keys + sequence.room * dim_, sequence.room};
  }

  // Head `index` of a token's queries, keys and values.
  const float* head(int64_t token, int64_t index) const {
    return qkv_ + (token * (layer_.heads + 2 * layer_.kv_heads) + index) * dim_;
  }

  // A query or key, normed and turned to its position in `room` where the layer does either.
  const float* placed(int64_t token, int64_t index, const std::optional<Norm>& norm, float* room) const {
    const float* x = head(token, index);
    if (!norm && !turn_count_) return x;
    if (norm) {
      kernels_.norm(norm->view(), x, room, dim_);
    } else {
      std::copy_n(x, dim_, room);
    }
    apply_turns(turns_ + token * 2 * turn_count_, turn_count_, room);
    return room;
  }

  // Stores a token's keys and values. Padding is zeroed where the history is not a cache, which starts so.
  void remember(const Sequence& sequence, int64_t index, bool pad) const {
    thread_local Scratch head_room;
    float* room = head_room.get<float>(dim_);
    const int64_t token = sequence.first_token + index, key = sequence.first_key + index, lane = key % width_;
    rotary_turns(sequence.first_position + index, floats_or_null(layer_.frequencies), turn_count_, layer_.rotary_gain,
                 turns_ + token * 2 * turn_count_);
    for (int64_t kv_head = 0; kv_head < layer_.kv_heads; ++kv_head) {
      const History past = history(sequence, kv_head);
      const float* keys = placed(token, layer_.heads + kv_head, layer_.key_norm, room);
      float* column = past.keys + (key - lane) * dim_ + lane;
      for (int64_t at = 0; at < dim_; ++at) column[at * width_] = keys[at];
      if (pad && index + 1 == sequence.tokens) {
        for (int64_t at = 0; at < dim_; ++at) std::fill_n(column + at * width_ + 1, width_ - 1 - lane, 0.0f);
      }
      const float* values = head(token, layer_.heads + layer_.kv_heads + kv_head);
      for (int64_t at = 0; at < dim_; at += width_) {
        float* row = past.values + at * past.room + key * width_;
        std::fill(std::copy_n(values + at, std::min(width_, dim_ - at), row), row + width_, 0.0f);
      }
    }
  }

  // The keys that a sequence's query sees.
  std::pair<int64_t, int64_t> visible(const Sequence& sequence, int64_t query) const {
    const int64_t own = sequence.first_key + query / sharing_;
    return {layer_.window ? std::max<int64_t>(0, own - *layer_.window + 1) : 0,
            layer_.causal ? own + 1 : sequence.first_key + sequence.tokens};
  }

  void attend(const Task& task) const {
    thread_local Scratch room;
    const int64_t groups = ceil_div(task.end_query - task.first_query, kGroupRows);
    const int64_t query_floats = kGroupRows * round_up(dim_, kChunk), output_floats = kGroupRows * dim_panels_ * width_;
    const int64_t state_floats = query_floats + output_floats + (kGroupRows + 1) * kMostLanes;
    float* scores = room.get<float>(2 * kGroupRows * kKeySlab + groups * state_floats + dim_);
    float *next = scores + 2 * kGroupRows * kKeySlab, *head_room = next + groups * state_floats;
    GroupState states[kMostTaskGroups];
    for (int64_t group = 0; group < groups; ++group, next += state_floats) {
      const int64_t first = task.first_query + group * kGroupRows;
      float *outputs = next + query_floats, *totals = outputs + output_floats;
      states[group] = {next,   outputs,
                       totals, totals + kGroupRows * kMostLanes,
                       first,  int(std::min<int64_t>(kGroupRows, task.end_query - first))};
      start(task, states[group], head_room);
    }
    const int64_t begin = visible(*task.sequence, task.first_query).first;
    const int64_t end = visible(*task.sequence, task.end_query - 1).second;
    for (int64_t slab = begin / kKeySlab * kKeySlab; slab < end; slab += kKeySlab) {
      for (int64_t group = 0; group < groups; ++group) advance(task, states[group], slab, scores);
    }
    for (int64_t group = 0; group < groups; ++group) finish(task, states[group]);
  }

  // A query's token, and its head among all.
  std::pair<int64_t, int64_t> locate(const Task& task, int64_t query) const {
    return {task.sequence->first_token + query / sharing_, task.kv_head * sharing_ + query % sharing_};
  }

  void start(const Task& task, const GroupState& state, float* head_room) const {
    const float gain = float(layer_.scale * std::numbers::log2e);
    for (int row = 0; row < state.rows; ++row) {
      const auto [token, index] = locate(task, state.first_query + row);
      const float* query = placed(token, index, layer_.query_norm, head_room);
      for (int64_t at = 0; at < dim_; at += kChunk) {
        std::transform(query + at, query + std::min(dim_, at + kChunk), state.queries + at * kGroupRows + row * kChunk,
                       [=](float value) { return value * gain; });
      }
    }
    std::fill(state.outputs, state.peaks, 0.0f);
    std::fill_n(state.peaks, kGroupRows, -FLT_MAX);
  }

  void advance(const Task& task, const GroupState& state, int64_t slab, float* scores) const {
    const int64_t begin = std::max(slab, visible(*task.sequence, state.first_query).first / width_ * width_);
    const int64_t end = std::min(slab + kKeySlab, visible(*task.sequence, state.first_query + state.rows - 1).second);
    if (begin >= end) return;
    const History past = history(*task.sequence, task.kv_head);
    const int64_t panels = ceil_div(end - begin, width_), tile_floats = kGroupRows * width_;
    float* weights = scores + kGroupRows * kKeySlab;
    for (int64_t panel = 0; panel < panels; ++panel) {
      product(state.queries, past.keys + (begin + panel * width_) * dim_, dim_, state.rows, false,
              scores + panel * tile_floats);
    }
    for (int row = 0; row < state.rows; ++row) {
      adjust(task, state.first_query + row, begin, begin + panels * width_, scores + row * width_);
    }
    kernels_.softmax_step({scores, panels, state.rows, weights, state.peaks, state.totals, state.outputs, dim_panels_});
    for (int64_t panel = 0; panel < dim_panels_; ++panel) {
      product(weights, past.values + (panel * past.room + begin) * width_, end - begin, state.rows, true,
              state.outputs + panel * tile_floats);
    }
  }

  void product(const float* group, const float* panel, int64_t depth, int rows, bool accumulate, float* sums) const {
    Tile tile{};
    tile.inputs = reinterpret_cast<const uint8_t*>(group);
    tile.weights = reinterpret_cast<const uint8_t*>(panel);
    tile.sums = sums;
    tile.blocks = 1;
    tile.span = depth;
    tile.accumulate = accumulate;
    kernels_.tile[int(Storage::f32)](tile, rows);
  }

  // Adds the relative bias to one query's scores for the keys from `begin` to `end`, and hides those it does not see.
  void adjust(const Task& task, int64_t query, int64_t begin, int64_t end, float* scores) const {
    const auto for_keys = [&](int64_t from, int64_t to, auto body) {
      for (int64_t key = std::max(from, begin), count; key < std::min(to, end); key += count) {
        const int64_t lane = key & (width_ - 1);
        count = std::min(width_ - lane, to - key);
        body(key, count, scores + (key - lane - begin) * kGroupRows + lane);
      }
    };
    const auto [first_seen, end_seen] = visible(*task.sequence, query);
    if (layer_.relative_bias) {
      const int64_t reach = layer_.relative_bias->shape[1] / 2, own = task.sequence->first_key + query / sharing_;
      const float* bias = layer_.relative_bias->floats() + locate(task, query).second * (2 * reach + 1) + reach;
      for_keys(first_seen, end_seen, [&](int64_t key, int64_t count, float* run) {
        for (int64_t at = 0; at < count; ++at) {
          run[at] += bias[std::clamp(key + at - own, -reach, reach)] * std::numbers::log2e_v<float>;
        }
      });
    }
    const auto hide = [](int64_t, int64_t count, float* run) {
      std::fill_n(run, count, -std::numeric_limits<float>::infinity());
    };
    for_keys(begin, first_seen, hide);
    for_keys(end_seen, end, hide);
  }

  void finish(const Task& task, const GroupState& state) const {
    for (int row = 0; row < state.rows; ++row) {
      const auto [token, index] = locate(task, state.first_query + row);
      float total = 0;
      for (int lane = 0; lane < kernels_.lanes; ++lane) total += state.totals[row * kernels_.lanes + lane];
      for (int64_t at = 0; at < dim_; at += width_) {
        const float* sums = state.outputs + at * kGroupRows + row * width_;
        std::transform(sums, sums + std::min(width_, dim_ - at), out_ + (token * layer_.heads + index) * dim_ + at,
                       [inverse = 1 / total](float sum) { return sum * inverse; });
      }
    }
  }

  const FloatKernels& kernels_;
  const Attention& layer_;
  const float* qkv_;
  float* out_;
  const int64_t width_, dim_, dim_panels_, sharing_, turn_count_;
  std::vector<Sequence> sequences_;
  Buffer histories_;
  float* turns_ = nullptr;  // for each token, as rotary_turns writes them
};

}  // namespace

void Attention::check() const {
  require(0 < head_dim && head_dim <= 4096, "A head cannot have ", head_dim, " dimensions.");
  require(0 < kv_heads && 0 < heads && heads <= INT32_MAX && heads % kv_heads == 0, kv_heads,
          " KV heads do not divide ", heads, " heads.");
  require(window.value_or(1) > 0, "A sliding window must hold a key.");
  require(!frequencies || 2 * frequencies->expect(Dtype::f32).size() <= head_dim,
          "The rotary width is past the head's.");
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
  const int64_t room = round_up(checked_product({capacity}), 2 * lanes);
  data =
      lasting_buffer(checked_product({sequences, kv_heads, History::floats(room, head_dim, 2 * lanes), sizeof(float)}));
}

Tensor attention(const Engine& engine, const Tensor& qkv, const Attention& layer, const Tensor& offsets,
                 const Tensor& positions, const std::optional<KvCache>& cache) {
  layer.check();
  const FloatKernels* kernels = engine.kernels().floats;
  const int64_t tokens = qkv.expect_rows((layer.heads + 2 * layer.kv_heads) * layer.head_dim).shape[0];
  const int64_t count = offsets.expect_rank(Dtype::i32, 1).shape[0] - 1;
  if (cache) {
    require(cache->sequences == count, "This cache holds ", cache->sequences, " sequences, not ", count, ".");
    require(cache->kv_heads == layer.kv_heads && cache->head_dim == layer.head_dim && cache->lanes == kernels->lanes,
            "This cache was made for another layer or backend.");
  }
  positions.expect(Dtype::i32, {tokens});
  const Tensor y = Tensor::empty({tokens, layer.heads * layer.head_dim});
  engine.submit([=](Pool& pool) {
    Pass(*kernels, layer, qkv.floats(), y.floats())
        .run(pool, read_offsets(offsets, tokens), positions.ints(), cache ? &*cache : nullptr);
  });
  return y;
}

}  // namespace qk
