// Recurrent layers. A prompt, a draft and a commit all take the same steps, one token at a time, so
// a state's bits do not depend on how its tokens were cut into passes.
#pragma once

// log(1 + exp(x)) is max(x, 0) + 2 atanh(z), where z = e / (2 + e) is at most a third.
FORERUN_INLINE Floats softplus(Floats x) {
  const Floats e = exponential(-magnitude(x)), z = e / (2.0f + e);
  Floats series{};
  for (int power = 15; power > 0; power -= 2)
    series = multiply_add(series, z * z, splat(2.0f / power));
  return multiply_add(series, z, larger(x, Floats{}));
}

FORERUN_INLINE void copy_floats(const float* from, int count, float* to) {
  __builtin_memmove(to, from, count * sizeof(float));
}

// The state is the latest inputs, so a step only moves pointers to them.
void convolve(const ConvTask& task) {
  static const float kNoInput[kConvChannels] = {};
  const int past = task.taps - 1, count = task.channels;
  const float* rows[kMaxTaps];
  for (const RecurrentStep* step = task.steps; step != task.end; ++step) {
    for (int tap = 0; tap < past; ++tap)
      rows[tap] = step->load == kCarry ? rows[tap + 1]
                  : step->load == kZeros
                      ? kNoInput
                      : task.states + step->load * task.state_stride + tap * task.width;
    float* logged = step->log < 0 ? nullptr : task.log + step->log * task.log_stride;
    rows[past] = step->token < 0 ? logged : task.input + step->token * task.width;
    if (step->token >= 0) {
      float* output = task.output + step->token * task.width;
      for (int i = 0; i < count; i += kLanes) {
        Floats sum = load_some(task.weights + task.taps * task.width + i, count - i);
        for (int tap = 0; tap <= past; ++tap)
          sum = multiply_add(load_some(rows[tap] + i, count - i),
                             load_some(task.weights + tap * task.width + i, count - i), sum);
        store_some(output + i, task.activation == Activation::silu ? silu(sum) : sum, count - i);
      }
      if (logged) copy_floats(rows[past], count, logged);
    }
    for (int tap = 0; step->save >= 0 && tap < past; ++tap)
      copy_floats(rows[tap + 1], count,
                  task.states + step->save * task.state_stride + tap * task.width);
  }
}

FORERUN_INLINE float dot(const float* left, const float* right, int count) {
  Floats sum{};
  for (int i = 0; i < count; i += kLanes)
    sum = multiply_add(load_some(left + i, count - i), load_some(right + i, count - i), sum);
  return sum_of_lanes(sum);
}

FORERUN_INLINE void to_length(const float* input, int count, float length, float* output) {
  const float scale = length / __builtin_sqrtf(dot(input, input, count) + 1e-6f);
  for (int i = 0; i < count; i += kLanes)
    store_some(output + i, load_some(input + i, count - i) * scale, count - i);
}

void prepare_delta_row(const DeltaLayout& at, const float* qkv, const float* gates,
                       const float* rates, const float* biases, float* row) {
  const int keys = at.key_heads * at.key_dim;
  for (int head = 0; head < at.key_heads; ++head) {
    const int start = head * at.key_dim;
    to_length(qkv + start, at.key_dim, 1 / __builtin_sqrtf(at.key_dim), row + at.queries + start);
    to_length(qkv + keys + start, at.key_dim, 1, row + start);
    row[at.overlaps + head] = dot(row + at.queries + start, row + start, at.key_dim);
  }
  copy_floats(qkv + 2 * keys, at.value_heads * at.value_dim, row + at.values);
  for (int i = 0; i < at.value_heads; i += kLanes) {
    const int left = at.value_heads - i;
    const Floats time =
        softplus(load_some(gates + at.value_heads + i, left) + load_some(biases + i, left));
    const Floats power = -load_some(rates + i, left) * time;
    // A decay that leaves nothing would fill the state with subnormals, which are slow.
    store_some(row + at.decays + i, power < -30.0f ? Floats{} : exponential(power), left);
    store_some(row + at.betas + i, sigmoid(load_some(gates + i, left)), left);
  }
}

// A head's value columns are independent, so a tile of them stays in L1 through all the steps. Two
// vectors give the four running sums that hide a multiply-add's latency.
constexpr int kTileVectors = 2, kTileColumns = kTileVectors * kLanes;

// The next tile is fetched over this many sweeps, at about the pace of memory.
constexpr int kAheadSweeps = 4, kAheadBytes = kTileColumns * sizeof(float) / kAheadSweeps;

struct Readout {
  Floats by_key[kTileVectors], by_query[kTileVectors];
};

// One sweep of a tile: adds a token's correction to it, reads it out for the next token, or both.
template <bool kUpdates, bool kReads>
__attribute__((noinline)) Readout sweep(const float* from, float* to, int key_dim, float decay,
                                        const float* key, const Floats* deltas,
                                        const float* next_key, const float* next_query,
                                        uintptr_t ahead) {
  Floats delta[kTileVectors] = {}, by_key[kTileVectors] = {}, by_query[kTileVectors] = {};
  for (int v = 0; kUpdates && v < kTileVectors; ++v) delta[v] = deltas[v];
  _Pragma("GCC unroll 4") for (ptrdiff_t i = 0; i < key_dim; ++i) {
    if (kUpdates) __builtin_prefetch(reinterpret_cast<const void*>(ahead + i * kAheadBytes), 0, 2);
    // Before the stores, which the compiler must assume to change them.
    const Floats own = splat(kUpdates ? key[i] : 0), next = splat(kReads ? next_key[i] : 0),
                 query = splat(kReads ? next_query[i] : 0);
    FORERUN_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      Floats state = load<Floats>(from + i * kTileColumns + v * kLanes);
      if constexpr (kUpdates) {
        state = multiply_add(own, delta[v], state * decay);
        store(to + i * kTileColumns + v * kLanes, state);
      }
      if constexpr (kReads) {
        by_key[v] = multiply_add(next, state, by_key[v]);
        by_query[v] = multiply_add(query, state, by_query[v]);
      }
    }
  }
  Readout sums;
  for (int v = 0; v < kTileVectors; ++v) sums.by_key[v] = by_key[v], sums.by_query[v] = by_query[v];
  return sums;
}

// The gated delta rule (Yang et al., arXiv 2412.06464), with S the state, a the decay and b beta:
//   d = b (v - a S'k),  S <- a S + k d',  output = S'q = a (old S)'q + (k.q) d.
// By the last form, a node with no child never updates the state.
void delta_rule(const DeltaTask& task) {
  const DeltaLayout& at = *task.layout;
  const int key_dim = at.key_dim, keys = task.key_head * key_dim,
            tile_floats = key_dim * kTileColumns;
  const auto row_of = [&](const RecurrentStep* step) {
    return step->token < 0 ? task.log + step->log * task.log_stride
                           : task.rows + step->token * at.width;
  };
  // The log has no queries, and a replay has no output.
  const auto query_of = [&](const RecurrentStep* step) {
    return row_of(step) + keys + (step->token < 0 ? 0 : at.queries);
  };
  for (int column = 0; column < at.value_dim; column += kTileColumns) {
    float* const tiles = task.states + column * key_dim;
    const auto tile_of = [&](int state) {
      return state < task.state_count
                 ? tiles + state * task.state_stride
                 : task.scratch + size_t(1 + state - task.state_count) * tile_floats;
    };
    const int values = task.head * at.value_dim + column;
    const float* state = nullptr;
    Readout sums{};
    const int first = task.steps == task.end ? 0 : larger(task.steps->load, 0);
    const uintptr_t next_tile = reinterpret_cast<uintptr_t>(tiles + first * task.state_stride) +
                                tile_floats * sizeof(float);
    int sweeps = 0;
    for (const RecurrentStep* step = task.steps; step != task.end; ++step) {
      if (task.end - step > 2) {  // a prompt's rows lie too far apart for the processor to foresee
        const float *later = row_of(step + 2), *query = query_of(step + 2);
        for (int i = 0; i < key_dim; i += 16)
          __builtin_prefetch(later + keys + i), __builtin_prefetch(query + i);
        for (int i = 0; i <= kTileColumns; i += 16)
          __builtin_prefetch(later + at.values + values + i);
        // A store that missed would hold up all those of the next sweep.
        for (int i = 0; step[2].token >= 0 && i < kTileColumns; i += 16)
          __builtin_prefetch(task.output + step[2].token * task.output_stride + values + i, 1);
        __builtin_prefetch(later + at.decays + task.head);
        __builtin_prefetch(later + at.betas + task.head);
      }
      const float *row = row_of(step), *key = row + keys;
      if (step->load != kCarry) {
        if (step->load == kZeros) __builtin_memset(task.scratch, 0, tile_floats * sizeof(float));
        state = step->load == kZeros ? task.scratch : tile_of(step->load);
        sums = sweep<false, true>(state, nullptr, key_dim, 0, nullptr, nullptr, key, query_of(step),
                                  0);
      }
      const float decay = row[at.decays + task.head], beta = row[at.betas + task.head];
      Floats delta[kTileVectors];
      FORERUN_UNROLL
      for (int v = 0; v < kTileVectors; ++v) {
        const int place = values + v * kLanes, left = at.value_dim - column - v * kLanes;
        delta[v] = (load_some(row + at.values + place, left) - sums.by_key[v] * decay) * beta;
        if (step->token < 0) continue;
        store_some(task.output + step->token * task.output_stride + place,
                   multiply_add(splat(row[at.overlaps + task.key_head]), delta[v],
                                sums.by_query[v] * decay),
                   left);
      }
      const uintptr_t ahead = next_tile + sweeps * key_dim * kAheadBytes;
      float* updated = step->save < 0 ? task.scratch : tile_of(step->save);
      if (step + 1 != task.end && step[1].load == kCarry)
        sums = sweep<true, true>(state, updated, key_dim, decay, key, delta,
                                 row_of(step + 1) + keys, query_of(step + 1), ahead);
      else if (step->save >= 0)
        sweep<true, false>(state, updated, key_dim, decay, key, delta, nullptr, nullptr, ahead);
      state = updated;
      if (step + 1 != task.end && step[1].load == kCarry)
        sweeps = smaller(sweeps + 1, kAheadSweeps - 1);
    }
  }
}
