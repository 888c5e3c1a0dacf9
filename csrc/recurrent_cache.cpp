#include "recurrent_cache.h"

namespace forerun {

namespace {

int padded(int floats) { return ceil_div(floats, kGroup) * kGroup; }

DeltaLayout layout_of(const RecurrentShape& shape) {
  const auto within = [](int value, int least, int most) {
    return value >= least && value <= most;
  };
  const int some = shape.value_heads > 0;
  require(within(shape.channels, 1, 1 << 22) && within(shape.taps, 1, kMaxTaps) &&
              within(shape.key_heads, some, 1024) && within(shape.value_heads, 0, 1024) &&
              within(shape.key_dim, some, 1024) && within(shape.value_dim, some, 1024) &&
              (!some || shape.value_heads % shape.key_heads == 0),
          "the recurrent layers' shape is out of range");
  DeltaLayout at{};
  at.key_heads = shape.key_heads, at.value_heads = shape.value_heads;
  at.key_dim = shape.key_dim, at.value_dim = shape.value_dim;
  at.values = at.key_heads * at.key_dim;
  at.decays = at.values + at.value_heads * at.value_dim;
  at.betas = at.decays + at.value_heads;
  at.queries = at.betas + at.value_heads;
  at.overlaps = at.queries + at.values;
  at.width = padded(at.overlaps + at.key_heads);
  return at;
}

// Where a tree's steps would replay a parent that this pass has computed, the parent's tile is set
// aside and loaded instead. That gives the same bits for one sweep a node.
std::vector<RecurrentStep> with_tiles_at_branches(std::span<const RecurrentStep> given,
                                                  int first_tile) {
  std::vector<RecurrentStep> steps;
  int tiles = 0;
  for (size_t at = 0; at < given.size(); ++at) {
    size_t node = at;
    while (node < given.size() && given[node].token < 0 && given[node].save < 0) ++node;
    const auto parent =
        node == at || node == given.size() || given[node].load != kCarry || tiles == kMaxTreeRows
            ? steps.end()
            : std::find_if(steps.begin(), steps.end(), [&](const RecurrentStep& step) {
                return step.log == given[node - 1].log;
              });
    if (parent == steps.end()) {
      steps.push_back(given[at]);
      continue;
    }
    if (parent->save < 0) parent->save = first_tile + tiles++;
    const int state = parent->save;
    steps.push_back(given[at = node]);
    steps.back().load = state;
  }
  return steps;
}

}  // namespace

// A layer's state is its heads and then the convolution's inputs. A row of its log is the
// convolution's input and then the part of a prepared row that lies before the queries.
RecurrentCache::RecurrentCache(std::shared_ptr<Cpu> cpu, RecurrentShape shape, int layers,
                               int states, int log_rows)
    : cpu_(std::move(cpu)),
      shape_(shape),
      layout_(layout_of(shape)),
      layers_(layers),
      states_(states),
      log_rows_(log_rows),
      head_floats_(size_t(shape.key_dim) * padded(shape.value_dim)),
      state_floats_(head_floats_ * shape.value_heads + padded((shape.taps - 1) * shape.channels)),
      log_floats_(size_t(shape.channels) + layout_.queries) {
  require(
      layers > 0 && layers <= 4096 && states > 0 && log_rows > 0 &&
          std::max(double(state_floats_) * states, double(log_floats_) * log_rows) * layers < 1e13,
      "the recurrent cache's size is out of range");
  state_memory_.reserve(sizeof(float) * (state_floats_ * layers * states + 1));
  log_memory_.reserve(sizeof(float) * log_floats_ * layers * log_rows);
}

void RecurrentCache::check(std::span<const RecurrentStep> steps, int tokens) const {
  require(steps.empty() || steps[0].load != kCarry, "a sequence's first step must load a state");
  for (const RecurrentStep& step : steps)
    require(step.token < tokens && step.log < log_rows_ && (step.token >= 0 || step.log >= 0) &&
                step.load >= kCarry && step.load < states_ && step.save < states_,
            "a recurrent step lies outside the batch or the cache");
}

ConvTask RecurrentCache::conv_task(int layer, int block,
                                   std::span<const RecurrentStep> steps) const {
  const int first = block * kConvChannels;
  ConvTask task{};
  task.steps = steps.data(), task.end = steps.data() + steps.size();
  task.taps = shape_.taps, task.width = shape_.channels;
  task.channels = std::min(kConvChannels, shape_.channels - first);
  task.states = state_memory_.data<float>() + layer * state_floats_ +
                head_floats_ * shape_.value_heads + first;
  task.log = log_memory_.data<float>() + layer * log_floats_ + first;
  task.state_stride = state_floats_ * layers_, task.log_stride = log_floats_ * layers_;
  return task;
}

DeltaTask RecurrentCache::delta_task(int layer, int head, std::span<const RecurrentStep> steps,
                                     int thread) const {
  const int heads = shape_.key_heads;
  DeltaTask task{};
  task.steps = steps.data(), task.end = steps.data() + steps.size();
  task.layout = &layout_, task.head = head, task.state_count = states_;
  task.key_head = shape_.tiled_heads ? head % heads : head / (shape_.value_heads / heads);
  task.states = state_memory_.data<float>() + layer * state_floats_ + head * head_floats_;
  task.log = log_memory_.data<float>() + layer * log_floats_ + shape_.channels;
  task.state_stride = state_floats_ * layers_, task.log_stride = log_floats_ * layers_;
  task.scratch = cpu_->scratch.data<float>() + thread * scratch_floats();
  return task;
}

// Tiles for each thread, and then the prepared rows.
void RecurrentCache::reserve_scratch(int tokens) {
  cpu_->scratch.reserve(sizeof(float) *
                        (cpu_->pool.threads() * scratch_floats() + size_t(tokens) * layout_.width));
}

void RecurrentCache::convolve(int layer, const Batch& batch, const float* input,
                              const float* weights, Activation activation, float* output) {
  const int blocks = conv_blocks();
  // By block, so that a long chunk beside many decodes is still shared out evenly.
  cpu_->pool.run(blocks * batch.slots, [&](int index, int) {
    const int block = index / batch.slots, first = block * kConvChannels;
    ConvTask task = conv_task(layer, block, batch.steps_of(index % batch.slots));
    task.input = input + first, task.weights = weights + first, task.output = output + first;
    task.activation = activation;
    cpu_->kernels.convolve(task);
  });
}

void RecurrentCache::delta_rule(int layer, const Batch& batch, const float* qkv, const float* gates,
                                const float* rates, const float* biases, float* output) {
  reserve_scratch(batch.tokens);
  float* rows = cpu_->scratch.data<float>() + cpu_->pool.threads() * scratch_floats();
  const int heads = shape_.value_heads;
  cpu_->for_rows(int(batch.steps.size()), shape_.channels, [&](int index) {
    const RecurrentStep& step = batch.steps[index];
    if (step.token < 0) return;
    const size_t token = step.token, logged = size_t(step.log) * layers_ + layer;
    float* row = rows + token * layout_.width;
    cpu_->kernels.prepare_delta_row(layout_, qkv + token * shape_.channels,
                                    gates + token * 2 * heads, rates, biases, row);
    if (step.log >= 0)
      std::copy_n(row, layout_.queries,
                  log_memory_.data<float>() + logged * log_floats_ + shape_.channels);
  });
  std::vector<std::vector<RecurrentStep>> steps;
  for (int slot = 0; slot < batch.slots; ++slot)
    steps.push_back(with_tiles_at_branches(batch.steps_of(slot), states_));
  cpu_->pool.run(heads * batch.slots, [&](int index, int thread) {
    DeltaTask task = delta_task(layer, index / batch.slots, steps[index % batch.slots], thread);
    task.rows = rows, task.output = output, task.output_stride = size_t(heads) * shape_.value_dim;
    cpu_->kernels.delta_rule(task);
  });
}

void RecurrentCache::replay(std::span<const RecurrentStep> steps) {
  check(steps, 0);
  std::lock_guard lock(cpu_->busy);
  reserve_scratch(0);
  const int heads = shape_.value_heads, per_layer = heads + conv_blocks();
  cpu_->pool.run(layers_ * per_layer, [&](int index, int thread) {
    const int layer = index / per_layer, part = index % per_layer;
    if (part < heads)
      cpu_->kernels.delta_rule(delta_task(layer, part, steps, thread));
    else
      cpu_->kernels.convolve(conv_task(layer, part - heads, steps));
  });
}

}  // namespace forerun
