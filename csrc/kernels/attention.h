// Paged attention over chains and trees.
//
// A query's arithmetic is fixed by absolute positions alone. A score is one lane's sum over the
// dimensions; the softmax is updated once for each aligned segment; values are added one position
// after another. A tree node gathers its ancestors into the places that they would have in a chain.
// Entries that a query does not see may hold anything: their scores are overwritten, and their
// values are not read.
#pragma once

static_assert(kPageTokens == kGroup, "scores and values share one kernel, kGroup columns wide");

FORERUN_INLINE Floats load_entry(const float* from) { return load<Floats>(from); }
FORERUN_INLINE Floats load_entry(const uint16_t* from) { return widen(load<Halves>(from)); }
FORERUN_INLINE void store_entry(float* to, Floats value) { store(to, value); }
FORERUN_INLINE void store_entry(uint16_t* to, Floats value) {
  store(to, narrow(smaller(splat(65504.0f), larger(splat(-65504.0f), value))));
}

template <class Entry>
FORERUN_INLINE Entry* keys_in(const HeadView& head, int page) {
  return reinterpret_cast<Entry*>(head.data + page * head.page_stride);
}

template <class Entry>
FORERUN_INLINE Entry* values_in(const HeadView& head, int page, int dimension) {
  return keys_in<Entry>(head, page) + (head.key_dim + dimension) * kPageTokens;
}

template <class Entry>
void store_token(const HeadView& head, int entry, const float* key, const float* value) {
  const int page = entry / kPageTokens, token = entry % kPageTokens;
  Entry* keys = keys_in<Entry>(head, page) + token;
  for (int i = 0; i < head.head_dim; i += kLanes) {
    const int left = head.head_dim - i;
    Entry lanes[kLanes];
    store_entry(lanes, load_some(key + i, left));
    for (int lane = 0; lane < smaller(kLanes, head.key_dim - i); ++lane)
      keys[(i + lane) * kPageTokens] = lanes[lane];
    store_entry(values_in<Entry>(head, page, i / kGroup * kGroup) + token * kGroup + i % kGroup,
                load_some(value + i, left));
  }
}

struct Strided {
  float* data;
  int stride;

  FORERUN_INLINE float* operator[](int row) const { return data + row * stride; }
  FORERUN_INLINE Strided from(int row, int column) const { return {(*this)[row] + column, stride}; }
};

// results[row] (+)= the sum over i < count of factors[row][i] * entries[i], kGroup columns wide.
template <int Rows, bool Add, class Entry>
__attribute__((noinline)) void weigh_tile(Strided results, Strided factors, const Entry* entries,
                                          int count, ReadAhead ahead) {
  Floats sums[Rows][kGroupVectors];
  FORERUN_UNROLL
  for (int row = 0; row < Rows; ++row) {
    FORERUN_UNROLL
    for (int v = 0; v < kGroupVectors; ++v)
      sums[row][v] = Add ? load<Floats>(results[row] + v * kLanes) : Floats{};
  }
  for (int i = 0; i < count; ++i) {
    ahead.step();
    FORERUN_UNROLL
    for (int v = 0; v < kGroupVectors; ++v) {
      const Floats entry = load_entry(entries + i * kGroup + v * kLanes);
      FORERUN_UNROLL
      for (int row = 0; row < Rows; ++row)
        sums[row][v] = multiply_add(entry, splat(factors[row][i]), sums[row][v]);
    }
  }
  FORERUN_UNROLL
  for (int row = 0; row < Rows; ++row) {
    FORERUN_UNROLL
    for (int v = 0; v < kGroupVectors; ++v) store(results[row] + v * kLanes, sums[row][v]);
  }
}

template <class Entry>
class Attention {
 public:
  explicit Attention(const AttentionTask& task)
      : task_(task),
        head_(task.head),
        tiles_((task.queries + kTile - 1) / kTile),
        vectors_{task.scratch, head_.padded_dim},
        results_{task.scratch + kMaxQueries * head_.padded_dim, head_.padded_dim} {}

  void run() {
    const int start = read_queries();
    if (task_.ancestors) score_tree();
    for (segment_ = start / kSegmentTokens * kSegmentTokens; segment_ < end_;
         segment_ += kSegmentTokens) {
      const int stop = smaller(end_, segment_ + kSegmentTokens);
      for (int at = larger(segment_, start / kPageTokens * kPageTokens); at < stop;
           at += kPageTokens)
        score_page(at, scores().from(0, at - segment_));
      for (int i = 0; i < task_.queries; ++i) update_softmax(i);
      for (int tile = 0; tile < tiles_; ++tile) add_tile_values(tile);
    }
    write_results();
  }

 private:
  static constexpr int kTile = kAttentionTileRows;
  static constexpr int kLineBytes = kGroup * sizeof(Entry);
  static constexpr int kTreeSpan = kMaxTreeRows + kPageTokens;

  struct Query {
    Floats total;
    float largest;
    int start, end;
    int straight_end;  // positions below this lie in the cache where they would in a chain
    const int32_t* ancestors;
  };

  Strided scores() { return {scores_, kSegmentTokens}; }
  int page_at(int place) const { return task_.pages[place / kPageTokens]; }
  int tree_page_start() const { return task_.cached / kPageTokens * kPageTokens; }
  int place_of(const Query& query, int position) const {
    return task_.cached + query.ancestors[position - task_.cached];
  }
  int segment_start(int position) const { return larger(position, segment_); }
  int segment_end(int position) const { return smaller(position, segment_ + kSegmentTokens); }

  size_t offset_of(int i, size_t stride) const {
    const int index = task_.first_query + i;
    return index / task_.group * stride + index % task_.group * head_.head_dim;
  }

  // Returns the first position that any query sees.
  int read_queries() {
    int start = task_.stored;
    for (int i = 0; i < task_.queries; ++i) {
      const int row = (task_.first_query + i) / task_.group;
      Query& query = queries_[i];
      query = {Floats{}, -kInfinity, task_.mask_offsets[2 * row], task_.mask_offsets[2 * row + 1],
               0,        nullptr};
      query.straight_end = query.end;
      if (task_.sinks)
        query.total[0] = 1, query.largest = task_.sinks[(task_.first_query + i) % task_.group];
      if (task_.ancestors) {
        query.ancestors = task_.ancestors + row * task_.tree_depth;
        int position = task_.cached;
        while (position < query.end && place_of(query, position) == position) ++position;
        query.straight_end = smaller(position, query.end);
      }
      start = smaller(start, query.start);
      end_ = larger(end_, query.end);
      const float* input = task_.input + offset_of(i, task_.input_stride);
      for (int d = 0; d < head_.padded_dim; d += kLanes) {
        const int left = head_.head_dim - d;
        store(vectors_[i] + d, left > 0 ? load_some(input + d, left) * task_.scale : Floats{});
        store(results_[i] + d, Floats{});
      }
    }
    return start;
  }

  // Scores the page that starts at `place`, and fetches its values meanwhile.
  void score_page(int place, Strided results) {
    const int page = page_at(place);
    if (head_.key_dim)
      return score_keys(keys_in<Entry>(head_, page), values_in<Entry>(head_, page, 0), results);
    // A latent page has only values, which are turned into keys as they are needed.
    float* keys = task_.scratch + 2 * kMaxQueries * head_.padded_dim;
    for (int d = 0; d < head_.padded_dim; d += kLanes) {
      const Entry* values = values_in<Entry>(head_, page, d / kGroup * kGroup) + d % kGroup;
      for (int token = 0; token < kPageTokens; token += kLanes) {
        Words square[kLanes];
        FORERUN_UNROLL
        for (int i = 0; i < kLanes; ++i)
          square[i] = Words(load_entry(values + (token + i) * kGroup));
        transpose(square);
        FORERUN_UNROLL
        for (int i = 0; i < kLanes; ++i) store(keys + (d + i) * kPageTokens + token, square[i]);
      }
    }
    const int next = place + kPageTokens < end_ ? page_at(place + kPageTokens) : page;
    score_keys(keys, values_in<Entry>(head_, next, 0), results);
  }

  template <class Key>
  void score_keys(const Key* keys, const Entry* fetched, Strided results) {
    const auto next = reinterpret_cast<uintptr_t>(fetched);
    for (int tile = 0; tile < tiles_; ++tile) {
      with_rows<kTile>(task_.queries - tile * kTile, [&](auto height) {
        weigh_tile<height.value, false>(
            results.from(tile * kTile, 0), vectors_.from(tile * kTile, 0), keys, head_.head_dim,
            ReadAhead::share(next, head_.head_dim, kLineBytes, tile, tiles_));
      });
    }
  }

  void score_tree() {
    for (int place = tree_page_start(); place < task_.stored; place += kPageTokens)
      score_page(place, {tree_scores_ + (place - tree_page_start()), kTreeSpan});
  }

  // Turns the segment's scores into weights, and rescales what earlier segments gave.
  void update_softmax(int i) {
    Query& query = queries_[i];
    const int start = segment_start(query.start), end = segment_end(query.end);
    if (start >= end) return;
    float* row = scores()[i];
    for (int position = larger(start, query.straight_end); position < end; ++position)
      row[position - segment_] =
          tree_scores_[i * kTreeSpan + place_of(query, position) - tree_page_start()];
    const int first = (start - segment_) / kLanes * kLanes, stop = end - segment_;
    for (int j = first; j < start - segment_; ++j) row[j] = -kInfinity;
    for (int j = stop; j % kLanes; ++j) row[j] = -kInfinity;

    Floats top = splat(query.largest);
    for (int j = first; j < stop; j += kLanes) top = larger(top, load<Floats>(row + j));
    const float largest = largest_lane(top);
    if (largest != query.largest) {
      const Floats shrink = exponential(splat(query.largest - largest));
      query.largest = largest;
      query.total *= shrink;
      for (int d = 0; d < head_.padded_dim; d += kLanes)
        store(results_[i] + d, load<Floats>(results_[i] + d) * shrink);
    }
    Floats total = query.total;
    for (int j = first; j < stop; j += kLanes) {
      const Floats weight = exponential(load<Floats>(row + j) - largest);
      store(row + j, weight);
      total += weight;
    }
    query.total = total;
  }

  // The positions that all of a tile's queries see are read once. The rest go query by query, and
  // each query still takes its positions in order.
  void add_tile_values(int tile) {
    const int first = tile * kTile, rows = smaller(kTile, task_.queries - first);
    int start = segment_, end = segment_ + kSegmentTokens;
    for (int i = first; i < first + rows; ++i)
      start = larger(start, queries_[i].start), end = smaller(end, queries_[i].straight_end);
    if (start >= end) start = end = segment_;
    for (int i = first; i < first + rows; ++i)
      add_query_values(i, segment_start(queries_[i].start), start);
    with_rows<kTile>(
        rows, [&](auto height) { add_values<height.value>(first, start, start, end - start); });
    for (int i = first; i < first + rows; ++i)
      add_query_values(i, larger(end, queries_[i].start), segment_end(queries_[i].end));
  }

  void add_query_values(int i, int start, int end) {
    const Query& query = queries_[i];
    add_values<1>(i, start, start, smaller(end, query.straight_end) - start);
    for (int position = larger(start, query.straight_end); position < end; ++position)
      add_values<1>(i, position, place_of(query, position), 1);
  }

  // Adds `count` values that lie from `place` on, and fetches the next segment's keys meanwhile.
  template <int Rows>
  void add_values(int first, int position, int place, int count) {
    while (count > 0) {
      const int token = place % kPageTokens, run = smaller(count, kPageTokens - token);
      const int later = place + kSegmentTokens < end_ ? place + kSegmentTokens : place;
      const auto next = reinterpret_cast<uintptr_t>(keys_in<Entry>(head_, page_at(later)));
      for (int d = 0; d < head_.padded_dim; d += kGroup)
        weigh_tile<Rows, true>(
            results_.from(first, d), scores().from(first, position - segment_),
            values_in<Entry>(head_, page_at(place), d) + token * kGroup, run,
            ReadAhead::share(next + d * kLineBytes, run, kLineBytes, first / kTile, tiles_));
      position += run, place += run, count -= run;
    }
  }

  void write_results() {
    for (int i = 0; i < task_.queries; ++i) {
      const float total = sum_of_lanes(queries_[i].total);
      const float scale = total == 0 ? 0 : 1 / total;
      float* output = task_.output + offset_of(i, task_.output_stride);
      for (int d = 0; d < head_.head_dim; d += kLanes)
        store_some(output + d, load<Floats>(results_[i] + d) * scale, head_.head_dim - d);
    }
  }

  const AttentionTask& task_;
  const HeadView& head_;
  const int tiles_;
  const Strided vectors_, results_;
  int segment_ = 0, end_ = 0;
  Query queries_[kMaxQueries];
  alignas(64) float scores_[kMaxQueries * kSegmentTokens];
  alignas(64) float tree_scores_[kMaxQueries * kTreeSpan];
};

template <class Entry>
void attend(const AttentionTask& task) {
  Attention<Entry>(task).run();
}
