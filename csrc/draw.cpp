#include "draw.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>
#include <numeric>

#include "require.h"

namespace forerun {

namespace {

constexpr uint64_t kOddStride = 0x9e3779b97f4a7c15;
// Noise lies between -3.7 and 36.8, so a token this far below the likeliest can never win.
constexpr float kHopeless = 41;
constexpr float kNegligible = 8;  // a guess this far below the likeliest is not worth a row

// SplitMix64's output function (Steele, Lea and Flood, 2014).
uint64_t scramble(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

uint64_t stream_of(uint64_t seed, uint64_t position) {
  return scramble(scramble(seed + kOddStride) + position * kOddStride);
}

uint64_t random_bits(uint64_t stream, int token) {
  return scramble(stream + (token + 1ull) * kOddStride);
}

// 52 bits and a half, so the uniform number is exact and strictly between 0 and 1.
double gumbel(uint64_t bits) {
  return -std::log(-std::log1p(-(double(bits >> 12) + 0.5) * 0x1p-52));
}

// At least gumbel(bits), without a logarithm.
double gumbel_bound(uint64_t bits) { return (std::countl_zero(bits) + 1) * std::numbers::ln2; }

struct Candidate {
  float logit;
  int token;
};

bool likelier(const Candidate& a, const Candidate& b) {
  return a.logit > b.logit || (a.logit == b.logit && a.token < b.token);
}

// A row of logits in fixed chunks, so that no result depends on how many threads share them.
class Row {
 public:
  Row(const Drawing& with, std::span<const float> logits)
      : kernels(with.kernels), logits(logits), cpu_(with.cpu) {
    require(!logits.empty() && logits.size() <= 1 << 24, "the row of logits is empty or too long");
    // The caller holds the GIL, so it must not wait for a pass.
    if (cpu_) lock_ = std::unique_lock(cpu_->busy, std::try_to_lock);
  }

  int size() const { return static_cast<int>(logits.size()); }

  // What `body(first, end)` gives for each chunk.
  template <class Body>
  auto scan(const Body& body) const {
    constexpr int kChunk = 8192;
    std::vector<decltype(body(0, 0))> results(ceil_div(size(), kChunk));
    const auto take = [&](int chunk, int) {
      results[chunk] = body(chunk * kChunk, std::min(size(), (chunk + 1) * kChunk));
    };
    if (lock_)
      cpu_->pool.run(static_cast<int>(results.size()), take);
    else
      for (size_t chunk = 0; chunk < results.size(); ++chunk) take(static_cast<int>(chunk), 0);
    return results;
  }

  int argmax() const {
    const std::vector<int> found = scan(
        [&](int first, int end) { return first + kernels.argmax(&logits[first], end - first); });
    int best = found[0];
    for (int token : found)
      if (logits[token] > std::fmax(logits[best], -INFINITY)) best = token;
    return best;
  }

  double exponentials(float shift, float scale, float* output) const {
    const std::vector<double> totals = scan([&](int first, int end) {
      return kernels.exponentials(&logits[first], end - first, shift, scale, output + first);
    });
    return std::accumulate(totals.begin(), totals.end(), 0.0);
  }

  const Kernels& kernels;
  const std::span<const float> logits;

 private:
  Cpu* cpu_;
  std::unique_lock<std::mutex> lock_;
};

// Leaves the least likely of them last.
void keep_likeliest(std::vector<Candidate>& candidates, size_t count) {
  std::nth_element(candidates.begin(), candidates.begin() + (count - 1), candidates.end(),
                   likelier);
  candidates.resize(count);
}

// The `count` likeliest of the tokens whose logit reaches `floor`.
std::vector<Candidate> likeliest(const Row& row, float floor, size_t count) {
  const auto in_chunk = [&](int token, int end) {
    std::vector<Candidate> kept;
    for (float bar = floor; token < end;) {
      token += row.kernels.skip_below(&row.logits[token], end - token, bar);
      for (const int stop = std::min(token + kGroup, end); token < stop; ++token)
        if (row.logits[token] >= bar) kept.push_back({row.logits[token], token});
      if (kept.size() >= 2 * count + 16) keep_likeliest(kept, count), bar = kept.back().logit;
    }
    return kept;
  };
  std::vector<Candidate> all;
  for (const auto& own : row.scan(in_chunk)) all.insert(all.end(), own.begin(), own.end());
  if (all.size() > count) keep_likeliest(all, count);
  return all;
}

// Keeps the fewest likeliest candidates whose weights reach `needed`, by halving without a sort.
void keep_nucleus(std::vector<Candidate>& candidates, const float* weights, double needed) {
  auto low = candidates.begin(), high = candidates.end();
  while (high - low > 1) {
    const auto middle = low + (high - low) / 2;
    std::nth_element(low, middle, high, likelier);
    double mass = 0;
    for (auto it = low; it != middle; ++it) mass += weights[it->token];
    if (mass >= needed) {
      high = middle;
    } else {
      needed -= mass, low = middle;
    }
  }
  candidates.erase(high, candidates.end());
}

float* scratch(size_t count) {
  thread_local std::vector<float> floats;
  floats.resize(count);
  return floats.data();
}

std::vector<Candidate> filter(const Row& row, float top, float floor, const Filters& filters) {
  const size_t count = filters.top_k ? filters.top_k : row.size();
  if (filters.top_p >= 1) return likeliest(row, floor, count);
  float* weights = scratch(row.size());
  double total = row.exponentials(top, 1 / filters.temperature, weights);
  const bool narrowed = filters.top_k || filters.min_p > 0;
  if (!narrowed) {
    // All the tokens below this weight together lie outside the nucleus.
    const double least = (1.0 - filters.top_p) * total / row.size() / 2;
    floor = std::max(floor, top + filters.temperature * static_cast<float>(std::log(least)));
  }
  std::vector<Candidate> candidates = likeliest(row, floor, count);
  if (narrowed) {
    total = 0;
    for (const Candidate& candidate : candidates) total += weights[candidate.token];
  }
  keep_nucleus(candidates, weights, filters.top_p * total);
  return candidates;
}

void ban_others(std::span<const uint32_t> allowed, std::span<float> logits) {
  for (size_t first = 0; first < logits.size(); first += 32) {
    const auto word = logits.subspan(first, std::min<size_t>(32, logits.size() - first));
    const uint32_t bits = allowed[first / 32];
    if (bits == 0) {
      std::fill(word.begin(), word.end(), -INFINITY);
      continue;
    }
    for (uint32_t banned = ~bits; banned; banned &= banned - 1)
      if (const size_t bit = std::countr_zero(banned); bit < word.size()) word[bit] = -INFINITY;
  }
}

struct Scored {
  double score;
  int token;

  bool operator<(const Scored& other) const {
    return score > other.score || (score == other.score && token < other.token);
  }
};

// The `count` best scores of a draw, the best first; none if the largest logit is not finite.
std::vector<Scored> contenders(const Row& row, const Filters& filters, uint64_t seed,
                               uint64_t position, size_t count) {
  const std::span<const float> logits = row.logits;
  require(filters.temperature >= 0 && std::isfinite(filters.temperature) && filters.top_k >= 0 &&
              filters.min_p >= 0 && filters.min_p <= 1 && filters.top_p >= 0 && filters.top_p <= 1,
          "a sampling filter is out of range");
  const int likeliest_token = row.argmax();
  const float top = logits[likeliest_token];
  if (!std::isfinite(top)) return {};
  if (filters.temperature == 0 && count == 1) return {{top, likeliest_token}};

  const auto rank = [count](std::vector<Scored>& best, Scored scored) {
    best.insert(std::upper_bound(best.begin(), best.end(), scored), scored);
    if (best.size() > count) best.pop_back();
  };
  std::vector<Scored> winners;
  if (filters.temperature == 0) {
    for (const Candidate& candidate : likeliest(row, top - kNegligible, count))
      rank(winners, {candidate.logit, candidate.token});
    return winners;
  }

  const uint64_t stream = stream_of(seed, position);
  const double sharpness = 1.0 / filters.temperature;
  const auto consider = [&](std::vector<Scored>& best, float logit, int token) {
    const double base = (double(logit) - top) * sharpness;
    const uint64_t bits = random_bits(stream, token);
    if (best.size() < count || base + gumbel_bound(bits) >= best.back().score)
      rank(best, {base + gumbel(bits), token});
  };
  const float floor = top + filters.temperature * std::max(-kHopeless, std::log(filters.min_p));
  if (filters.top_k || filters.top_p < 1) {
    for (const Candidate& candidate : filter(row, top, floor, filters))
      consider(winners, candidate.logit, candidate.token);
    return winners;
  }
  const auto in_chunk = [&](int token, int end) {
    std::vector<Scored> best;
    for (; token < end; ++token)
      if (logits[token] >= floor) consider(best, logits[token], token);
    return best;
  };
  for (const auto& own : row.scan(in_chunk))
    for (const Scored& scored : own) rank(winners, scored);
  return winners;
}

}  // namespace

void adjust(const Drawing& with, std::span<const float> logits, const Adjustments& changes,
            float* result) {
  for (const auto& ids : {changes.bias_ids, changes.history})
    for (int32_t token : ids)
      require(token >= 0 && size_t(token) < logits.size(),
              "a token id lies outside the vocabulary");
  require(changes.allowed.empty() || changes.allowed.size() * 32 >= logits.size(),
          "the mask is narrower than the vocabulary");
  require(changes.bias_ids.size() == changes.bias_values.size(), "each bias needs one id");
  Row(with, logits).scan([&](int first, int end) {
    std::copy(logits.begin() + first, logits.begin() + end, result + first);
    if (!changes.allowed.empty())
      ban_others(changes.allowed.subspan(first / 32), {result + first, result + end});
    return end;
  });
  for (size_t i = 0; i < changes.bias_ids.size(); ++i)
    result[changes.bias_ids[i]] += changes.bias_values[i];
  if (changes.history.empty()) return;

  // Bit 0 marks a token that occurred at all, and the rest count it in the reply.
  thread_local std::vector<uint32_t> seen;  // all zeros between calls
  seen.resize(logits.size());
  for (size_t i = 0; i < changes.history.size(); ++i) {
    uint32_t& mark = seen[changes.history[i]];
    mark = (mark | 1) + (i >= changes.prompt_length ? 2 : 0);
  }
  for (int32_t token : changes.history) {
    if (!seen[token]) continue;
    float& logit = result[token];
    logit = logit > 0 ? logit / changes.repetition_penalty : logit * changes.repetition_penalty;
    if (const uint32_t count = seen[token] / 2)
      logit -= count * changes.frequency_penalty + changes.presence_penalty;
    seen[token] = 0;
  }
}

double noise(uint64_t seed, uint64_t position, int token) {
  return gumbel(random_bits(stream_of(seed, position), token));
}

int draw(const Drawing& with, std::span<const float> logits, const Filters& filters, uint64_t seed,
         uint64_t position) {
  const std::vector<Scored> best = contenders(Row(with, logits), filters, seed, position, 1);
  return best.empty() ? -1 : best[0].token;
}

std::vector<std::pair<int, float>> guesses(const Drawing& with, std::span<const float> logits,
                                           const Filters& filters, uint64_t seed, uint64_t position,
                                           int count) {
  constexpr int kRivals = 16;  // enough to tell a flat distribution from a peaked one
  require(count >= 1 && count <= kRivals, "the count of guesses is out of range");
  const std::vector<Scored> best = contenders(Row(with, logits), filters, seed, position, kRivals);
  // Two models differ in their logits, so gaps are compared on that scale at any temperature.
  const double scale = filters.temperature ? filters.temperature : 1;
  const auto weight = [&](const Scored& one) {
    return std::exp((one.score - best[0].score) * scale);
  };
  double total = 0;
  for (const Scored& one : best) total += weight(one);
  std::vector<std::pair<int, float>> result;
  for (size_t i = 0; i < std::min<size_t>(count, best.size()); ++i)
    result.emplace_back(best[i].token, static_cast<float>(weight(best[i]) / total));
  return result;
}

Ranked logprobs(const Drawing& with, std::span<const float> logits, int token, int count) {
  const Row row(with, logits);
  require(token >= 0 && token < row.size(), "a token id lies outside the vocabulary");
  require(count >= 0, "the count of logprobs is negative");
  const float top = logits[row.argmax()];
  const double log_total = std::log(row.exponentials(top, 1, scratch(row.size())));
  const auto logprob = [&](float logit) {
    return static_cast<float>(double(logit) - top - log_total);
  };

  const float own = logits[token];
  const std::vector<int> ahead = row.scan([&](int other, int end) {
    int found = 0;
    for (; other < std::min(token, end); ++other) found += logits[other] >= own;
    for (; other < end; ++other) found += logits[other] > own;
    return found;
  });
  Ranked ranked{{token, logprob(own), std::accumulate(ahead.begin(), ahead.end(), 1)}};
  if (count == 0) return ranked;
  std::vector<Candidate> best = likeliest(row, -INFINITY, count);
  std::sort(best.begin(), best.end(), likelier);
  for (size_t i = 0; i < best.size(); ++i)
    if (best[i].token != token)
      ranked.emplace_back(best[i].token, logprob(best[i].logit), int(i + 1));
  return ranked;
}

}  // namespace forerun
