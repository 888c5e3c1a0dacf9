#include "experts.h"

#include <cmath>
#include <functional>
#include <utility>

namespace forerun {

namespace {

constexpr float kLowest = -3e38f;  // above an expert that is closed or already taken

// Ties go to the lower index.
int take_best(std::span<float> ranks) {
  const auto best = std::max_element(ranks.begin(), ranks.end());
  *best = -INFINITY;
  return static_cast<int>(best - ranks.begin());
}

}  // namespace

Experts::Experts(std::shared_ptr<Cpu> cpu, Routing routing, std::shared_ptr<Matrix> gate_up,
                 std::shared_ptr<Matrix> down)
    : cpu_(std::move(cpu)),
      routing_(std::move(routing)),
      gate_up_(std::move(gate_up)),
      down_(std::move(down)) {
  const int count = gate_up_->count();
  require(&gate_up_->cpu() == cpu_.get() && &down_->cpu() == cpu_.get(),
          "the experts were packed for another backend");
  require(down_->count() == count && down_->inputs() == gate_up_->outputs(),
          "the experts' matrices do not fit each other");
  require(routing_.bias.size() == size_t(count), "each expert needs one bias");
  require(routing_.scales.empty() || routing_.scales.size() == size_t(count),
          "each expert needs one scale");
  require(routing_.groups > 0 && count % routing_.groups == 0 && routing_.chosen_groups > 0 &&
              routing_.chosen_groups <= routing_.groups && routing_.chosen > 0 &&
              routing_.chosen <= count / routing_.groups * routing_.chosen_groups,
          "the routing does not fit the experts");
}

// A group ranks by the sum of its best two.
void Experts::close_weak_groups(std::span<float> ranks) const {
  const size_t size = ranks.size() / routing_.groups;
  std::vector<float> totals, own;
  for (auto first = ranks.begin(); first != ranks.end(); first += size) {
    own.assign(first, first + size);
    std::sort(own.begin(), own.end(), std::greater());
    totals.push_back(std::max(kLowest, size > 1 ? own[0] + own[1] : own[0]));
  }
  for (int i = 0; i < routing_.chosen_groups; ++i) take_best(totals);
  for (size_t expert = 0; expert < ranks.size(); ++expert)
    if (totals[expert / size] != -INFINITY) ranks[expert] = -INFINITY;
}

void Experts::route(const float* scores, Pick* picks) const {
  const int count = gate_up_->count();
  float both[2 * kMaxExperts];
  const std::span<float> chances(both, count), ranks(both + count, count);
  if (routing_.sigmoid) {
    cpu_->kernels.exponentials(scores, count, 0, -1, chances.data());
    for (float& chance : chances) chance = 1 / (1 + chance);
  } else {
    const float top = scores[cpu_->kernels.argmax(scores, count)];
    const float total = cpu_->kernels.exponentials(scores, count, top, 1, chances.data());
    for (float& chance : chances) chance /= total;
  }
  for (int i = 0; i < count; ++i) ranks[i] = std::max(kLowest, chances[i] + routing_.bias[i]);
  if (routing_.chosen_groups < routing_.groups) close_weak_groups(ranks);

  float total = 0;
  for (int i = 0; i < routing_.chosen; ++i) total += chances[picks[i].expert = take_best(ranks)];
  const float scale = routing_.scale / (routing_.normalize ? std::max(total, 1e-12f) : 1);
  for (int i = 0; i < routing_.chosen; ++i) picks[i].weight = chances[picks[i].expert] * scale;
  for (int i = 0; i < routing_.chosen && !routing_.scales.empty(); ++i)
    picks[i].weight *= routing_.scales[picks[i].expert];
}

int Experts::run(const float* input, const float* scores, int rows, const float* residual,
                 float* output) const {
  const int count = gate_up_->count(), chosen = routing_.chosen, width = down_->outputs();
  std::vector<Pick> picks(size_t(rows) * chosen);
  cpu_->for_rows(rows, 16 * count, [&](int row) {
    route(scores + size_t(row) * count, &picks[size_t(row) * chosen]);
  });

  int next[kMaxExperts], used = 0;
  RowGroup all_groups[kMaxExperts];
  std::vector<int> input_rows(picks.size());
  std::fill_n(next, count, 0);
  for (const Pick& pick : picks) ++next[pick.expert];
  for (int expert = 0, place = 0; expert < count; ++expert) {
    if (next[expert]) all_groups[used++] = {expert, place, next[expert]};
    place += std::exchange(next[expert], place);
  }
  for (size_t i = 0; i < picks.size(); ++i)
    input_rows[picks[i].place = next[picks[i].expert]++] = static_cast<int>(i / chosen);

  const std::span groups(all_groups, used);
  const size_t inner_floats = picks.size() * down_->inputs();
  cpu_->expert_rows.reserve(sizeof(float) * (inner_floats + picks.size() * width));
  float* inner = cpu_->expert_rows.data<float>();
  float* results = inner + inner_floats;
  gate_up_->multiply(groups, input, input_rows.data(), nullptr, inner, routing_.glu);
  down_->multiply(groups, inner, nullptr, nullptr, results);

  // In the order of the row's own ranking, which no other row affects.
  cpu_->for_rows(rows, width * chosen, [&](size_t row) {
    float* sum = output + row * width;
    std::copy_n(residual + row * width, width, sum);
    for (const Pick& pick : std::span(picks).subspan(row * chosen, chosen)) {
      const float *result = results + size_t(pick.place) * width, weight = pick.weight;
      for (int i = 0; i < width; ++i) sum[i] += weight * result[i];
    }
  });
  return used;
}

}  // namespace forerun
