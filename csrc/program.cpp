#include "program.h"

#include <chrono>
#include <cmath>
#include <map>

namespace forerun {

Program::Value Program::use(int value) {
  require(result_ < 0, "the program is finished");
  require(value >= 0 && size_t(value) < values_.size(), "no such value");
  require(values_[value].width > 0, "no such value");
  values_[value].last_use = operations_.size();
  return values_[value];
}

void Program::use(const std::shared_ptr<KvCache>& cache, int layer, std::optional<size_t> sliding) {
  require(&cache->cpu() == cpu_.get(), "the cache belongs to another backend");
  require(layer >= 0 && layer < cache->layers(), "the cache has no such layer");
  caches_.emplace(cache, sliding);
}

void Program::use(const std::shared_ptr<RecurrentCache>& cache, int layer) {
  require(&cache->cpu() == cpu_.get(), "the cache belongs to another backend");
  require(layer >= 0 && layer < cache->layers(), "the cache has no such layer");
  recurrent_caches_.insert(cache);
}

int Program::record(const char* kind, int width, bool only_outputs, decltype(Operation::run) run) {
  require(result_ < 0, "the program is finished");
  const int result = static_cast<int>(values_.size());
  values_.push_back({width, only_outputs, operations_.size()});
  operations_.push_back({kind, result, std::move(run)});
  return result;
}

int Program::input(int width) {
  require(width > 0 && !input_width_, "a program takes one input, of positive width");
  input_width_ = width;
  return record("other", width, false, [this](const Batch&, int rows, float* result) {
    std::copy_n(inputs_.rows.data(), rows * input_width_, result);
  });
}

int Program::embed(std::shared_ptr<Matrix> table) {
  require(&table->cpu() == cpu_.get() && !table->gated(), "this matrix cannot embed");
  const int width = table->inputs();
  vocabulary_ = vocabulary_ ? std::min(vocabulary_, table->outputs()) : table->outputs();
  return record("other", width, false, [=, this](const Batch& batch, int rows, float* result) {
    cpu_->for_rows(rows, width, [&](int row) {
      table->read_row(static_cast<int>(batch.ids[row]), result + size_t(row) * width);
    });
  });
}

int Program::rms_norm(int x, std::vector<float> weight, float epsilon) {
  const Value value = use(x);
  const int width = value.width;
  require(weight.size() == size_t(width), "a norm's weight must be as wide as its input");
  return record(
      "other", width, value.only_outputs, [=, this](const Batch&, int rows, float* result) {
        cpu_->for_rows(rows, width, [&](int row) {
          const size_t start = size_t(row) * width;
          cpu_->kernels.rms_norm(data(x) + start, weight.data(), epsilon, width, result + start);
        });
      });
}

int Program::linear(int x, std::shared_ptr<Matrix> matrix, std::optional<int> residual) {
  const Value value = use(x);
  require(&matrix->cpu() == cpu_.get(), "the matrix was packed for another backend");
  require(value.width == matrix->inputs(), "a matrix's input has the wrong width");
  if (residual) {
    const Value added = use(*residual);
    require(added.width == matrix->outputs() && added.only_outputs == value.only_outputs,
            "a residual has the wrong shape");
  }
  const int product =
      record("linear", matrix->outputs(), value.only_outputs,
             [=, this](const Batch&, int rows, float* result) {
               matrix->multiply(data(x), rows, residual ? data(*residual) : nullptr, result);
             });
  if (residual && x != *residual) values_[product].source = *residual;
  return product;
}

int Program::rotations(std::vector<float> frequencies, float scale) {
  const int half = static_cast<int>(frequencies.size());
  require(half > 0 && frequencies.size() <= 2048, "the count of frequencies is out of range");
  return record("other", 2 * half, false, [=, this](const Batch& batch, int rows, float* result) {
    cpu_->for_rows(rows, 64 * half, [&](int row) {
      float* turn = result + size_t(row) * 2 * half;
      for (int i = 0; i < half; ++i) {
        // Rounded to float first, as it was when the models were trained.
        const double angle = static_cast<float>(batch.positions[row]) * frequencies[i];
        turn[i] = static_cast<float>(std::cos(angle)) * scale;
        turn[half + i] = static_cast<float>(std::sin(angle)) * scale;
      }
    });
  });
}

int Program::norm_heads(int x, std::vector<float> weights, int head_dim, float epsilon) {
  const Value value = use(x);
  const size_t width = value.width;
  require(head_dim > 0 && weights.size() % head_dim == 0 && weights.size() <= width,
          "the heads' norms do not fit their input");
  return record("other", value.width, value.only_outputs,
                [=, this](const Batch&, int rows, float* result) {
                  cpu_->for_rows(rows, value.width, [&](int row) {
                    float* line = result + row * width;
                    std::copy_n(data(x) + row * width, width, line);
                    for (size_t at = 0; at < weights.size(); at += head_dim)
                      cpu_->kernels.rms_norm(line + at, &weights[at], epsilon, head_dim, line + at);
                  });
                });
}

int Program::rope(int x, int rotations, int heads, int head_dim, bool interleaved) {
  const Value value = use(x), turns = use(rotations);
  const int width = value.width, pairs = turns.width / 2;
  require(!value.only_outputs && !turns.only_outputs, "RoPE needs a row for each token");
  require(pairs > 0 && head_dim >= 2 * pairs && heads > 0 && heads <= width / head_dim,
          "RoPE's heads do not fit its input");
  const auto rotate = interleaved ? cpu_->kernels.rotate_neighbours : cpu_->kernels.rotate_halves;
  const int rotated =
      record("other", width, false, [=, this](const Batch&, int rows, float* result) {
        cpu_->for_rows(rows, width, [&](int row) {
          float* line = result + size_t(row) * width;
          if (result != data(x)) std::copy_n(data(x) + size_t(row) * width, width, line);
          for (int head = 0; head < heads; ++head)
            rotate(line + head * head_dim, data(rotations) + size_t(row) * turns.width, pairs);
        });
      });
  if (x != rotations) values_[rotated].source = x;
  return rotated;
}

int Program::join_heads(int left, int right, int heads) {
  const Value first = use(left), second = use(right);
  require(first.only_outputs == second.only_outputs, "joined values need the same rows");
  require(heads > 0 && first.width % heads == 0 && second.width % heads == 0,
          "the heads do not fit the joined values");
  const size_t one = first.width / heads, other = second.width / heads;
  return record("other", first.width + second.width, first.only_outputs,
                [=, this](const Batch&, int rows, float* result) {
                  cpu_->for_rows(rows * heads, int(one + other), [&](size_t head) {
                    float* rest =
                        std::copy_n(data(left) + head * one, one, result + head * (one + other));
                    std::copy_n(data(right) + head * other, other, rest);
                  });
                });
}

int Program::slice_heads(int x, int heads, int start, int width) {
  const Value value = use(x);
  require(heads > 0 && value.width % heads == 0 && start >= 0 && width > 0 &&
              width <= value.width / heads - start,
          "the slice does not fit its input");
  const size_t whole = value.width / heads;
  return record("other", heads * width, value.only_outputs,
                [=, this](const Batch&, int rows, float* result) {
                  cpu_->for_rows(rows * heads, width, [&](size_t head) {
                    std::copy_n(data(x) + head * whole + start, width, result + head * width);
                  });
                });
}

int Program::linear_heads(int x, std::shared_ptr<Matrix> matrix) {
  const Value value = use(x);
  require(&matrix->cpu() == cpu_.get(), "the matrix was packed for another backend");
  require(value.width == int64_t{matrix->count()} * matrix->inputs() &&
              int64_t{matrix->count()} * matrix->outputs() <= 1 << 24,
          "the heads do not fit their matrices");
  return record("linear", matrix->count() * matrix->outputs(), value.only_outputs,
                [=, this](const Batch&, int rows, float* result) {
                  matrix->multiply_heads(data(x), rows, result);
                });
}

int Program::soft_cap(int x, float cap) {
  const Value value = use(x);
  require(cap > 0, "a cap must be positive");
  return record("other", value.width, value.only_outputs,
                [=, this](const Batch&, int rows, float* result) {
                  cpu_->for_rows(rows, value.width, [&](size_t row) {
                    cpu_->kernels.soft_cap(data(x) + row * value.width, cap, value.width,
                                           result + row * value.width);
                  });
                });
}

int Program::scale_by_position(int x, int columns, float beta, int period) {
  const Value value = use(x);
  require(!value.only_outputs && columns >= 0 && columns <= value.width && period > 0,
          "the scaling does not fit its input");
  return record("other", value.width, false,
                [=, this](const Batch& batch, int rows, float* result) {
                  cpu_->for_rows(rows, value.width, [&](size_t row) {
                    const float factor =
                        1 + beta * static_cast<float>(std::log1p(batch.positions[row] / period));
                    float* line = result + row * value.width;
                    std::copy_n(data(x) + row * value.width, value.width, line);
                    for (int i = 0; i < columns; ++i) line[i] *= factor;
                  });
                });
}

int Program::experts(int x, int scores, Routing routing, std::shared_ptr<Matrix> gate_up,
                     std::shared_ptr<Matrix> down, int residual) {
  const Value value = use(x), scored = use(scores), added = use(residual);
  require(value.width == gate_up->inputs() && scored.width == gate_up->count() &&
              added.width == down->outputs() && scored.only_outputs == value.only_outputs &&
              added.only_outputs == value.only_outputs,
          "the experts' inputs have the wrong shape");
  const Experts experts(cpu_, std::move(routing), gate_up, down);
  ++expert_layers_;
  return record("experts", added.width, value.only_outputs,
                [=, this](const Batch&, int rows, float* result) {
                  experts_read_ += experts.run(data(x), data(scores), rows, data(residual), result);
                });
}

int Program::recall(std::shared_ptr<States> states) {
  require(!recalled_, "a program recalls once");
  recalled_ = states;
  const size_t width = states->width();
  return record("other", states->width(), false, [=, this](const Batch&, int rows, float* result) {
    for (int row = 0; row < rows; ++row) {
      const int source = inputs_.recalled[row];
      if (source < 0)
        std::fill_n(result + row * width, width, 0.0f);
      else
        std::copy_n((*states)[source], width, result + row * width);
    }
  });
}

void Program::remember(int x, std::shared_ptr<States> states) {
  const Value value = use(x);
  require(!remembered_, "a program remembers once");
  require(!value.only_outputs && value.width == states->width(), "the states have another shape");
  remembered_ = states;
  record("other", 0, false, [=, this](const Batch&, int rows, float*) {
    for (size_t row = 0; row < size_t(rows); ++row)
      std::copy_n(data(x) + row * value.width, value.width, (*states)[inputs_.remembered[row]]);
  });
}

void Program::store(int kv, std::shared_ptr<KvCache> cache, int layer) {
  const Value value = use(kv);
  use(cache, layer);
  require(!value.only_outputs && value.width == cache->stored_heads() * cache->head_dim(),
          "the keys and values do not fit the cache");
  record("attention", 0, false,
         [=, this](const Batch& batch, int, float*) { cache->store(layer, batch, data(kv), 0); });
}

int Program::attention(int qkv, std::shared_ptr<KvCache> cache, int layer, float scale,
                       std::optional<size_t> sliding, bool stores, std::vector<float> sinks) {
  const Value value = use(qkv);
  use(cache, layer, sliding);
  const int query_heads = value.width / cache->head_dim() - stores * cache->stored_heads();
  require(!value.only_outputs && value.width % cache->head_dim() == 0 && query_heads > 0 &&
              query_heads % cache->heads() == 0 &&
              (sinks.empty() || sinks.size() == size_t(query_heads)),
          "attention's input does not fit the cache");
  return record("attention", query_heads * cache->head_dim(), false,
                [=, this](const Batch& batch, int, float* result) {
                  cache->attend(layer, sliding ? batch.sliding[*sliding] : batch, data(qkv),
                                query_heads, scale, stores, sinks.empty() ? nullptr : sinks.data(),
                                result);
                });
}

int Program::add(int left, int right) {
  const Value first = use(left), second = use(right);
  require(first.width == second.width && first.only_outputs == second.only_outputs,
          "added values need the same shape");
  const size_t width = first.width;
  return record("other", first.width, first.only_outputs,
                [=, this](const Batch&, int rows, float* result) {
                  cpu_->for_rows(rows, first.width, [&](size_t row) {
                    const float *x = data(left) + row * width, *y = data(right) + row * width;
                    std::transform(x, x + width, y, result + row * width, std::plus());
                  });
                });
}

int Program::scale(int x, float factor) {
  const Value value = use(x);
  return record("other", value.width, value.only_outputs,
                [=, this](const Batch&, int rows, float* result) {
                  std::transform(data(x), data(x) + size_t(rows) * value.width, result,
                                 [=](float each) { return each * factor; });
                });
}

int Program::geglu(int x) {
  const Value value = use(x);
  require(value.width % 2 == 0, "a gate and its values need the same width");
  const int width = value.width / 2;
  return record("other", width, value.only_outputs,
                [=, this](const Batch&, int rows, float* result) {
                  cpu_->for_rows(rows, value.width, [&](size_t row) {
                    cpu_->kernels.geglu(data(x) + row * value.width, width, result + row * width);
                  });
                });
}

int Program::gate(int x, int gates, Activation activation) {
  const Value value = use(x), gating = use(gates);
  require((gating.width == value.width || gating.width == 1) &&
              gating.only_outputs == value.only_outputs,
          "gates need their input's shape, or one column");
  return record("other", value.width, value.only_outputs,
                [=, this](const Batch&, int rows, float* result) {
                  cpu_->for_rows(rows, value.width, [&](size_t row) {
                    cpu_->kernels.gate(data(x) + row * value.width,
                                       data(gates) + row * gating.width, gating.width == 1,
                                       activation, value.width, result + row * value.width);
                  });
                });
}

int Program::block_conv(int x, int corrections, std::vector<float> weights) {
  const Value value = use(x), given = use(corrections);
  const size_t width = value.width, taps = weights.size() / width;
  require(!value.only_outputs && !given.only_outputs && taps && weights.size() % width == 0 &&
              given.width % taps == 0 && width % (given.width / taps) == 0,
          "the convolution does not fit its input");
  const size_t groups = given.width / taps, each = width / groups;
  return record(
      "other", value.width, false, [=, this](const Batch& batch, int rows, float* result) {
        cpu_->for_rows(rows, value.width, [&](size_t row) {
          const size_t earlier = row - batch.token_starts[batch.slot_of_token[row]];
          float* sums = result + row * width;
          std::fill_n(sums, width, 0.0f);
          for (size_t tap = 0; tap < std::min(taps, earlier + 1); ++tap) {
            const float *source = data(x) + (row - tap) * width, *own = &weights[tap * width];
            for (size_t group = 0; group < groups; ++group) {
              const float correction = data(corrections)[(row * taps + tap) * groups + group];
              for (size_t i = group * each; i < (group + 1) * each; ++i)
                sums[i] += (own[i] + correction) * source[i];
            }
          }
        });
      });
}

int Program::short_conv(int x, std::shared_ptr<RecurrentCache> cache, int layer,
                        std::vector<float> weights, Activation activation) {
  const Value value = use(x);
  use(cache, layer);
  const RecurrentShape& shape = cache->shape();
  require(!value.only_outputs && value.width == shape.channels &&
              weights.size() == size_t(shape.taps + 1) * shape.channels &&
              activation != Activation::sigmoid,
          "the convolution does not fit the cache");
  return record("recurrent", value.width, false, [=, this](const Batch& batch, int, float* result) {
    cache->convolve(layer, batch, data(x), weights.data(), activation, result);
  });
}

int Program::gated_delta(int qkv, int gates, std::shared_ptr<RecurrentCache> cache, int layer,
                         std::vector<float> rates, std::vector<float> biases) {
  const Value value = use(qkv), gating = use(gates);
  use(cache, layer);
  const RecurrentShape& shape = cache->shape();
  const int heads = shape.value_heads, width = heads * shape.value_dim;
  require(!value.only_outputs && !gating.only_outputs && value.width == shape.channels &&
              value.width == 2 * shape.key_heads * shape.key_dim + width &&
              gating.width == 2 * heads && rates.size() == size_t(heads) &&
              biases.size() == size_t(heads),
          "the delta rule's inputs do not fit the cache");
  return record("recurrent", width, false, [=, this](const Batch& batch, int, float* result) {
    cache->delta_rule(layer, batch, data(qkv), data(gates), rates.data(), biases.data(), result);
  });
}

int Program::output_rows(int x) {
  const Value value = use(x);
  const size_t width = value.width;
  require(!value.only_outputs, "the output rows were already taken");
  return record("other", value.width, true, [=, this](const Batch& batch, int rows, float* result) {
    for (int row = 0; row < rows; ++row)
      std::copy_n(data(x) + batch.output_rows[row] * width, width, result + row * width);
  });
}

void Program::finish(int result) {
  use(result);
  result_ = result;
  std::map<size_t, const Value*> placed[2];
  for (size_t step = 0; step < operations_.size(); ++step) {
    Value& value = values_[operations_[step].result];
    // The result is written straight to the caller's array.
    if (&value == &values_[result] || !value.width) continue;
    auto& live = placed[value.only_outputs];
    std::erase_if(live, [&](const auto& it) { return it.second->last_use < step; });
    if (value.source >= 0 && values_[value.source].last_use == step) {
      value.column = values_[value.source].column;
    } else {
      for (const auto& [column, other] : live) {
        if (value.column + value.width <= column) break;
        value.column = column + ceil_div(other->width, kGroup) * kGroup;
      }
    }
    live[value.column] = &value;
    widths_[value.only_outputs] = std::max(widths_[value.only_outputs], value.column + value.width);
  }
}

std::pair<size_t, size_t> Program::result_shape(const Batch& batch) const {
  require(result_ >= 0, "the program is not finished");
  const Value& value = values_[result_];
  return {value.only_outputs ? batch.output_rows.size() : batch.tokens, value.width};
}

void Program::check(const Batch& batch, const PassInputs& inputs) const {
  const size_t tokens = batch.tokens;
  require(inputs.rows.size() == tokens * input_width_, "the program's input has the wrong size");
  require((!recalled_ || inputs.recalled.size() == tokens) &&
              (!remembered_ || inputs.remembered.size() == tokens),
          "each token needs its rows of the states");
  for (int row : inputs.recalled)
    require(!recalled_ || row < 0 || recalled_->has(row), "no such state");
  for (int row : inputs.remembered) require(!remembered_ || remembered_->has(row), "no such state");
  for (int token = 0; vocabulary_ && token < batch.tokens; ++token)
    require(batch.ids[token] >= 0 && batch.ids[token] < vocabulary_,
            "a token id lies outside the vocabulary");
  for (const auto& [cache, sliding] : caches_) {
    require(!sliding || *sliding < batch.sliding.size(), "the batch has no pages for a window");
    cache->check(sliding ? batch.sliding[*sliding] : batch);
  }
  for (const auto& cache : recurrent_caches_) {
    require(!batch.step_starts.empty(), "the batch has no steps for recurrent layers");
    for (int slot = 0; slot < batch.slots; ++slot) cache->check(batch.steps_of(slot), batch.tokens);
  }
}

double Program::run(const Batch& batch, const PassInputs& inputs, float* result,
                    const std::function<void()>& poll) {
  check(batch, inputs);
  std::lock_guard lock(cpu_->busy);
  const Pinned pinned = cpu_->pool.pin();
  const auto rows_of = [&](const Value& value) {
    return value.only_outputs ? static_cast<int>(batch.output_rows.size()) : batch.tokens;
  };
  memory_[false].reserve(sizeof(float) * batch.tokens * widths_[false]);
  memory_[true].reserve(sizeof(float) * batch.output_rows.size() * widths_[true]);
  for (Value& value : values_)
    value.data = memory_[value.only_outputs].data<float>() + value.column * rows_of(value);
  values_[result_].data = result;
  inputs_ = inputs;
  experts_read_ = 0;

  auto before = std::chrono::steady_clock::now(), polled = before;
  for (Operation& operation : operations_) {
    const Value& value = values_[operation.result];
    operation.run(batch, rows_of(value), value.data);
    const auto after = std::chrono::steady_clock::now();
    operation.seconds +=
        std::chrono::duration<double>(after - std::exchange(before, after)).count();
    if (after - polled > std::chrono::milliseconds(200)) polled = after, poll();
  }
  return double(experts_read_) / std::max(expert_layers_, 1);
}

std::vector<std::pair<std::string, double>> Program::take_profile() {
  std::lock_guard lock(cpu_->busy);
  std::map<std::string, double> totals;
  for (Operation& operation : operations_)
    totals[operation.kind] += std::exchange(operation.seconds, 0);
  return {totals.begin(), totals.end()};
}

}  // namespace forerun
