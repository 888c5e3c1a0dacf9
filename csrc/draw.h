#pragma once

#include <cstdint>
#include <span>
#include <tuple>
#include <vector>

#include "cpu.h"

namespace forerun {

// The threads of `cpu` share a row, if it is given and idle.
struct Drawing {
  const Kernels& kernels;
  Cpu* cpu;
};

// Changes to a row of logits, applied in the order of the members. A ban is never lifted.
struct Adjustments {
  std::span<const int32_t> bias_ids;
  std::span<const float> bias_values;  // minus infinity bans a token
  std::span<const int32_t> history;    // the prompt, then the reply so far
  size_t prompt_length = 0;
  float repetition_penalty = 1, frequency_penalty = 0, presence_penalty = 0;
  std::span<const uint32_t> allowed;  // a bit for each token; empty allows all
};

struct Filters {
  float temperature;  // 0 is greedy
  float min_p;
  int top_k;  // 0 is off
  float top_p;
};

void adjust(const Drawing& with, std::span<const float> logits, const Adjustments& adjustments,
            float* result);

// Gumbel noise, as a function of its three arguments alone.
double noise(uint64_t seed, uint64_t position, int token);

// The argmax of logits / temperature + noise over the tokens that the filters leave, with ties to
// the lower id; -1 if the largest logit is not finite.
int draw(const Drawing& with, std::span<const float> logits, const Filters& filters, uint64_t seed,
         uint64_t position);

// The `count` tokens that come nearest to winning that draw, the winner first, each with a rough
// chance that it would win under a similar model and the same noise.
std::vector<std::pair<int, float>> guesses(const Drawing& with, std::span<const float> logits,
                                           const Filters& filters, uint64_t seed, uint64_t position,
                                           int count);

// (token, logprob, rank) for `token`, and then for the others among the `count` likeliest.
using Ranked = std::vector<std::tuple<int, float, int>>;
Ranked logprobs(const Drawing& with, std::span<const float> logits, int token, int count);

}  // namespace forerun
