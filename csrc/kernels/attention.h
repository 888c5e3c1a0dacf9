// Paged attention over chains and trees.
//
// A query's arithmetic is fixed by absolute positions alone. A score is one lane's sum over the
// dimensions; the softmax is updated once for each aligned segment; values are added one position
// after another. Each aligned span has a softmax of its own, and they are folded together in order,
// whether one thread took them or many. A tree node gathers its ancestors into the places that they
// would have in a chain. Entries that a query does not see may hold anything: their scores are
// overwritten, and their values are not read.
#pragma once

// Scores are in bits, so that a weight is a power of two.
constexpr float kBitsInNat = 1.44269504f;

// For powers of at most 0, within 3 ulp. Gives exactly 0 below -115, as `exponential` does. Each
// stage takes all the vectors, since one's chain is too long for the processor to look past.
template <int Count>
FORERUN_INLINE void to_powers_of_two(Floats (&values)[Count]) {
  constexpr float kTerms[] = {0.00967151281f, 0.0555073374f, 0.240222421f, 0.693146978f, 1};
  Floats shifted[Count], rests[Count];
  FORERUN_UNROLL
  for (int i = 0; i < Count; ++i) {
    const Floats power = values[i] < -115.0f ? splat(-127.0f) : values[i];
    shifted[i] = power + (kRounder + 127);  // whose low bits are a float's exponent
    rests[i] = power - (shifted[i] - (kRounder + 127));
    values[i] = splat(0.00132647272f);
  }
  FORERUN_UNROLL
  for (float term : kTerms) {
    FORERUN_UNROLL
    for (int i = 0; i < Count; ++i) values[i] = multiply_add(values[i], rests[i], splat(term));
  }
  FORERUN_UNROLL
  for (int i = 0; i < Count; ++i) values[i] *= Floats(Words(shifted[i]) << 23);
}

FORERUN_INLINE Floats power_of_two(Floats value) {
  Floats values[] = {value};
  to_powers_of_two(values);
  return values[0];
}

struct Strided {
  float* data;
  int stride;

  FORERUN_INLINE float* operator[](int row) const { return data + row * stride; }
  FORERUN_INLINE Strided from(int row, int column) const { return {(*this)[row] + column, stride}; }
};

// results[row] (+)= the sum over i < count of factors[row][i] * entries[i], kGroup columns wide.
// Each step fetches `ahead_bytes` more from `ahead`, as a `ReadAhead` does.
template <int Rows, bool Add, class Entry>
__attribute__((noinline)) void weigh_tile(Strided results, Strided factors, const Entry* entries,
                                          int count, uintptr_t ahead, int ahead_bytes) {
  // A tall tile takes fewer columns at a time, and widens each entry for more rows.
  constexpr int kVectors = Rows * kGroupVectors <= kAttentionSums ? kGroupVectors : 2;
  constexpr int kRounds = kGroupVectors / kVectors, kLines = sizeof(Entry) > 2 ? 2 : 1;
  const int stride = (ahead_bytes + kRounds - 1) / kRounds;
  for (int column = 0; column < kGroup; column += kVectors * kLanes) {
    Floats sums[Rows][kVectors];
    FORERUN_UNROLL
    for (int row = 0; row < Rows; ++row) {
      FORERUN_UNROLL
      for (int v = 0; v < kVectors; ++v)
        sums[row][v] = Add ? load<Floats>(results[row] + column + v * kLanes) : Floats{};
    }
    _Pragma("GCC unroll 2") for (ptrdiff_t i = 0; i < count; ++i, ahead += stride) {
      for (int line = 0; line < kLines; ++line)
        __builtin_prefetch(reinterpret_cast<const void*>(ahead + 64 * line), 0, 2);
      FORERUN_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Floats entry = load_entry(entries + i * kGroup + column + v * kLanes);
        FORERUN_UNROLL
        for (int row = 0; row < Rows; ++row)
          sums[row][v] = multiply_add(entry, splat(factors[row][i]), sums[row][v]);
      }
    }
    FORERUN_UNROLL
    for (int row = 0; row < Rows; ++row) {
      FORERUN_UNROLL
      for (int v = 0; v < kVectors; ++v) store(results[row] + column + v * kLanes, sums[row][v]);
    }
  }
}

template <class Entry>
class Attention {
 public:
  explicit Attention(const AttentionTask& task)
      : task_(task),
        head_(task.head),
        tiles_((task.queries + kTile - 1) / kTile),
        ahead_bytes_((kLineBytes + tiles_ - 1) / tiles_),
        vectors_{task.scratch, head_.padded_dim},
        results_{task.scratch + kMaxQueries * head_.padded_dim, head_.padded_dim},
        folded_{task.scratch + 2 * kMaxQueries * head_.padded_dim, head_.padded_dim} {}

  void run() {
    read_queries();
    if (task_.ancestors && end_ > task_.cached) score_tree();
    if (!task_.partials) start_folding();
    for (int span = task_.first_span; span < task_.end_span; ++span) {
      attend_span(span * kSpanTokens);
      for (int i = 0; i < task_.queries; ++i) {
        const Softmax own = {queries_[i].largest, sum_of_lanes(queries_[i].total)};
        if (task_.partials) {
          store(partial(span, i), own);
          __builtin_memcpy(partial(span, i) + 2, results_[i], head_.padded_dim * sizeof(float));
        } else {
          fold(i, own, results_[i]);
        }
      }
    }
    if (!task_.partials) write_results();
  }

  void merge() {
    start_folding();
    for (int span = task_.first_span; span < task_.end_span; ++span)
      for (int i = 0; i < task_.queries; ++i)
        fold(i, load<Softmax>(partial(span, i)), partial(span, i) + 2);
    write_results();
  }

 private:
  static constexpr int kTile = kAttentionTileRows;
  static constexpr int kRun = 4 * kLanes;  // of scores that become weights together
  static_assert(kMaxQueries % kLanes == 0 && kSegmentTokens % kRun == 0);
  static constexpr int kLineBytes = kGroup * sizeof(Entry);
  static constexpr int kTreeWidth = kMaxTreeRows + kPageTokens;

  struct Softmax {
    float largest, total;
  };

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

  float* partial(int span, int i) const {
    return task_.partials + (span - task_.first_span) * task_.span_stride +
           i * (head_.padded_dim + 2);
  }

  void read_queries() {
    start_ = task_.stored;
    // Rows lie too far apart for the processor to foresee.
    for (int i = 0; i < task_.queries; ++i)
      for (int d = 0; d < head_.head_dim; d += 64 / sizeof(float)) {
        __builtin_prefetch(task_.input + offset_of(i, task_.input_stride) + d, 0, 2);
        __builtin_prefetch(task_.output + offset_of(i, task_.output_stride) + d, 0, 2);
      }
    for (int i = 0; i < task_.queries; ++i) {
      const int row = (task_.first_query + i) / task_.group;
      Query& query = queries_[i];
      query.start = task_.mask_offsets[2 * row];
      query.straight_end = query.end = task_.mask_offsets[2 * row + 1];
      if (task_.ancestors) {
        query.ancestors = task_.ancestors + row * task_.tree_depth;
        int position = task_.cached;
        while (position < query.end && place_of(query, position) == position) ++position;
        query.straight_end = smaller(position, query.end);
      }
      start_ = smaller(start_, query.start);
      end_ = larger(end_, query.end);
      for (int d = 0; d < head_.padded_dim; d += kGroup) {
        Floats group[kGroupVectors];
        load_turned<Entry>(task_.input + offset_of(i, task_.input_stride), head_.head_dim, d,
                           group);
        for (int v = 0; v < kGroupVectors; ++v)
          store(vectors_[i] + d + v * kLanes, group[v] * (task_.scale * kBitsInNat));
      }
    }
    end_ = smaller(end_, task_.end_span * kSpanTokens);
  }

  void attend_span(int first) {
    for (int i = 0; i < task_.queries; ++i)
      queries_[i].total = Floats{}, queries_[i].largest = -kInfinity;
    __builtin_memset(results_.data, 0, task_.queries * head_.padded_dim * sizeof(float));
    for (segment_ = larger(first, start_ / kSegmentTokens * kSegmentTokens);
         segment_ < smaller(end_, first + kSpanTokens); segment_ += kSegmentTokens) {
      for (int at = segment_start(start_ / kPageTokens * kPageTokens); at < segment_end(end_);
           at += kPageTokens)
        score_page(at, scores().from(0, at - segment_), value_scales_ + (at - segment_));
      update_softmaxes();
      for (int tile = 0; tile < tiles_; ++tile) add_tile_values(tile);
    }
  }

  void start_folding() {
    for (int i = 0; i < task_.queries; ++i)
      softmaxes_[i] =
          task_.sinks ? Softmax{task_.sinks[(task_.first_query + i) % task_.group] * kBitsInNat, 1}
                      : Softmax{-kInfinity, 0};
    __builtin_memset(folded_.data, 0, task_.queries * head_.padded_dim * sizeof(float));
  }

  void fold(int i, Softmax own, const float* results) {
    if (own.total == 0) return;  // it saw none of the span
    Softmax& all = softmaxes_[i];
    const float largest = larger(all.largest, own.largest);
    const Floats before = power_of_two(splat(all.largest - largest));
    const Floats share = power_of_two(splat(own.largest - largest));
    all = {largest, all.total * before[0] + own.total * share[0]};
    for (int d = 0; d < head_.padded_dim; d += kLanes)
      store(folded_[i] + d,
            load<Floats>(folded_[i] + d) * before + load<Floats>(results + d) * share);
  }

  // Scores the page that starts at `place`, and fetches its values meanwhile.
  void score_page(int place, Strided results, float* value_scales) {
    const int page = page_at(place);
    if constexpr (kScaled<Entry>) {
      __builtin_prefetch(sizes_in(head_, page, false));
      __builtin_prefetch(sizes_in(head_, page, true));
    }
    if (head_.key_dim)
      score_keys(keys_in<Entry>(head_, page), values_in<Entry>(head_, page, 0), results);
    else
      score_latent_page(place, results);
    for (int token = 0; kScaled<Entry> && token < kPageTokens; token += kLanes) {
      store(value_scales + token, scales_from(sizes_in(head_, page, true) + token));
      const Floats scales = scales_from(sizes_in(head_, page, false) + token);
      for (int i = 0; i < task_.queries; ++i)
        store(results[i] + token, load<Floats>(results[i] + token) * scales);
    }
  }

  // It has only values, which are turned into keys as they are needed.
  void score_latent_page(int place, Strided results) {
    const int page = page_at(place);
    float* keys = task_.scratch + 3 * kMaxQueries * head_.padded_dim;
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
        weigh_tile<height.value, false>(results.from(tile * kTile, 0),
                                        vectors_.from(tile * kTile, 0), keys, head_.head_dim,
                                        next + tile * head_.head_dim * ahead_bytes_, ahead_bytes_);
      });
    }
  }

  void score_tree() {
    for (int place = tree_page_start(); place < task_.stored; place += kPageTokens)
      score_page(place, {tree_scores_ + (place - tree_page_start()), kTreeWidth},
                 tree_scales_ + (place - tree_page_start()));
  }

  // Turns the segment's scores into weights, and rescales what earlier segments gave. Each stage
  // takes all the queries, so that none waits for its own largest score.
  void update_softmaxes() {
    alignas(64) float shrinks[kMaxQueries] = {};
    for (int i = 0; i < task_.queries; ++i) shrinks[i] = raise_largest(i);
    for (int i = 0; i < task_.queries; i += kLanes)
      store(shrinks + i, power_of_two(load<Floats>(shrinks + i)));
    for (int i = 0; i < task_.queries; ++i) weigh_scores(i, shrinks[i]);
  }

  // Hides the scores that it does not see, up to whole runs. Returns the old largest less the new.
  FORERUN_INLINE float raise_largest(int i) {
    Query& query = queries_[i];
    const int start = segment_start(query.start) - segment_,
              end = segment_end(query.end) - segment_;
    if (start >= end) return 0;
    float* row = scores()[i];
    for (int j = larger(start, query.straight_end - segment_); j < end; ++j)
      row[j] = tree_scores_[i * kTreeWidth + place_of(query, segment_ + j) - tree_page_start()];
    Floats top = splat(query.largest);
    for (int run = start / kRun * kRun; run < end; run += kRun) {
      const bool is_whole = run >= start && run + kRun <= end;
      FORERUN_UNROLL
      for (int j = run; j < run + kRun; j += kLanes) {
        Floats own = load<Floats>(row + j);
        if (!is_whole) {
          const Words places = Words(lane_numbers() + (j - start));
          store(row + j, own = places < uint32_t(end - start) ? own : splat(-kInfinity));
        }
        top = larger(top, own);
      }
    }
    const float old = query.largest;
    return old - (query.largest = largest_lane(top));
  }

  FORERUN_INLINE void weigh_scores(int i, float shrink) {
    Query& query = queries_[i];
    const int start = segment_start(query.start), end = segment_end(query.end);
    if (start >= end) return;
    float *row = scores()[i], *results = results_[i];
    for (int d = 0, dimensions = head_.padded_dim; d < dimensions; d += kLanes)
      store(results + d, load<Floats>(results + d) * shrink);
    Floats total = query.total * shrink;
    const Floats largest = splat(query.largest);
    for (int run = (start - segment_) / kRun * kRun, stop = end - segment_; run < stop;
         run += kRun) {
      Floats weights[kRun / kLanes];
      FORERUN_UNROLL
      for (int v = 0; v < kRun / kLanes; ++v)
        weights[v] = load<Floats>(row + run + v * kLanes) - largest;
      to_powers_of_two(weights);
      FORERUN_UNROLL
      for (int v = 0; v < kRun / kLanes; ++v)
        store(row + run + v * kLanes, weights[v]), total += weights[v];
    }
    query.total = total;
    if constexpr (kScaled<Entry>) scale_weights(query, row, start, end);
  }

  void scale_weights(const Query& query, float* row, int start, int end) const {
    const int straight_end = smaller(end, query.straight_end);
    int at = start - segment_;
    for (; at + kLanes <= straight_end - segment_; at += kLanes)
      store(row + at, load<Floats>(row + at) * load<Floats>(value_scales_ + at));
    for (; at < straight_end - segment_; ++at) row[at] *= value_scales_[at];
    for (int position = larger(start, straight_end); position < end; ++position)
      row[position - segment_] *= tree_scales_[place_of(query, position) - tree_page_start()];
  }

  // The positions that all of a tile's queries see are read once. The rest go query by query, and
  // each query still takes its positions in order.
  void add_tile_values(int tile) {
    const int first = tile * kTile, rows = smaller(kTile, task_.queries - first);
    int start = segment_, end = segment_ + kSegmentTokens;
    for (int i = first; i < first + rows; ++i)
      start = larger(start, queries_[i].start), end = smaller(end, queries_[i].straight_end);
    if (start >= end) start = end = segment_;
    const bool is_whole = end - start == kSegmentTokens;
    for (int i = first; !is_whole && i < first + rows; ++i)
      add_query_values(i, segment_start(queries_[i].start), start);
    with_rows<kTile>(
        rows, [&](auto height) { add_values<height.value>(first, start, start, end - start); });
    for (int i = first; !is_whole && i < first + rows; ++i)
      add_query_values(i, larger(end, queries_[i].start), segment_end(queries_[i].end));
  }

  void add_query_values(int i, int start, int end) {
    const Query& query = queries_[i];
    add_values<1>(i, start, start, smaller(end, query.straight_end) - start);
    for (int position = larger(start, query.straight_end); position < end; ++position)
      add_values<1>(i, position, place_of(query, position), 1);
  }

  // Adds `count` values that lie from `place` on, and fetches the next segment's keys meanwhile, or
  // else the next head's first.
  template <int Rows>
  void add_values(int first, int position, int place, int count) {
    while (count > 0) {
      const int token = place % kPageTokens, run = smaller(count, kPageTokens - token);
      const bool is_last = place + kSegmentTokens >= end_;
      const int later = is_last ? larger(start_, place % kSegmentTokens) : place + kSegmentTokens;
      const auto next = reinterpret_cast<uintptr_t>(keys_in<Entry>(head_, page_at(later))) +
                        is_last * head_.head_stride;
      for (int d = 0; d < head_.padded_dim; d += kGroup)
        weigh_tile<Rows, true>(results_.from(first, d), scores().from(first, position - segment_),
                               values_in<Entry>(head_, page_at(place), d) + token * kGroup, run,
                               next + d * kLineBytes + first / kTile * run * ahead_bytes_,
                               ahead_bytes_);
      position += run, place += run, count -= run;
    }
  }

  void write_results() {
    for (int i = 0; i < task_.queries; ++i) {
      const float scale = softmaxes_[i].total == 0 ? 0 : 1 / softmaxes_[i].total;
      float* output = task_.output + offset_of(i, task_.output_stride);
      for (int d = 0; d < head_.head_dim; d += kGroup) {
        Floats group[kGroupVectors];
        load_turned<Entry>(folded_[i], head_.head_dim, d, group);
        for (int v = 0, at = d; v < kGroupVectors && at < head_.head_dim; ++v, at += kLanes)
          store_some(output + at, group[v] * scale, head_.head_dim - at);
      }
    }
  }

  const AttentionTask& task_;
  const HeadView& head_;
  const int tiles_, ahead_bytes_;
  const Strided vectors_, results_, folded_;
  int segment_ = 0, start_ = 0, end_ = 0;
  Query queries_[kMaxQueries];
  Softmax softmaxes_[kMaxQueries];
  alignas(64) float value_scales_[kSegmentTokens], tree_scales_[kTreeWidth];
  alignas(64) float scores_[kMaxQueries * kSegmentTokens];
  alignas(64) float tree_scores_[kMaxQueries * kTreeWidth];
};

template <class Entry>
void attend(const AttentionTask& task) {
  Attention<Entry>(task).run();
}

template <class Entry>
void merge(const AttentionTask& task) {
  Attention<Entry>(task).merge();
}
