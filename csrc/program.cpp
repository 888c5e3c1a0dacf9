#include "program.h"

#include <chrono>
#include <cmath>
#include <map>

namespace forerun {

Program::Value Program::use(int value) {
  require(result_ < 0, "the program is finished");
  require(value >= 0 && size_t(value) < values_.size(), "no such value");
  values_[value].last_use = operations_.size();
  return values_[value];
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
    std::copy_n(input_, rows * input_width_, result);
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
  return record("linear", matrix->outputs(), value.only_outputs,
                [=, this](const Batch&, int rows, float* result) {
                  matrix->multiply(data(x), rows, residual ? data(*residual) : nullptr, result);
                });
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

int Program::rope(int x, int rotations, int heads) {
  const Value value = use(x), turns = use(rotations);
  const int width = value.width, head_dim = turns.width;
  require(!value.only_outputs && !turns.only_outputs, "RoPE needs a row for each token");
  require(heads > 0 && heads <= width / head_dim, "RoPE's heads do not fit its input");
  return record("other", width, false, [=, this](const Batch&, int rows, float* result) {
    cpu_->for_rows(rows, width, [&](int row) {
      float* line = result + size_t(row) * width;
      std::copy_n(data(x) + size_t(row) * width, width, line);
      for (int head = 0; head < heads; ++head)
        cpu_->kernels.rotate_head(line + head * head_dim, data(rotations) + size_t(row) * head_dim,
                                  head_dim);
    });
  });
}

int Program::attention(int qkv, std::shared_ptr<KvCache> cache, int layer, float scale) {
  const Value value = use(qkv);
  require(&cache->cpu() == cpu_.get(), "the cache belongs to another backend");
  require(layer >= 0 && layer < cache->layers(), "the cache has no such layer");
  const int query_heads = value.width / cache->head_dim() - 2 * cache->heads();
  require(!value.only_outputs && value.width % cache->head_dim() == 0 && query_heads > 0 &&
              query_heads % cache->heads() == 0,
          "attention's input does not fit the cache");
  if (std::find(caches_.begin(), caches_.end(), cache) == caches_.end()) caches_.push_back(cache);
  return record("attention", query_heads * cache->head_dim(), false,
                [=, this](const Batch& batch, int, float* result) {
                  cache->attend(layer, batch, data(qkv), query_heads, scale, result);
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
  std::vector<size_t> busy_until;
  for (size_t step = 0; step < operations_.size(); ++step) {
    if (operations_[step].result == result) continue;  // written straight to the caller's array
    Value& value = values_[operations_[step].result];
    const auto free = std::find_if(busy_until.begin(), busy_until.end(),
                                   [&](size_t until) { return until < step; });
    value.buffer = static_cast<int>(free - busy_until.begin());
    if (free == busy_until.end()) busy_until.emplace_back(), buffers_.emplace_back();
    busy_until[value.buffer] = value.last_use;
  }
}

std::pair<size_t, size_t> Program::result_shape(const Batch& batch) const {
  require(result_ >= 0, "the program is not finished");
  const Value& value = values_[result_];
  return {value.only_outputs ? batch.output_rows.size() : batch.tokens, value.width};
}

void Program::run(const Batch& batch, const float* input, size_t input_size, float* result,
                  const std::function<void()>& poll) {
  require(input_size == batch.tokens * input_width_, "the program's input has the wrong size");
  for (int token = 0; vocabulary_ && token < batch.tokens; ++token)
    require(batch.ids[token] >= 0 && batch.ids[token] < vocabulary_,
            "a token id lies outside the vocabulary");
  for (const auto& cache : caches_) cache->check(batch);

  std::lock_guard lock(cpu_->busy);
  const auto rows_of = [&](const Value& value) {
    return value.only_outputs ? static_cast<int>(batch.output_rows.size()) : batch.tokens;
  };
  for (const Value& value : values_)
    if (value.buffer >= 0)
      buffers_[value.buffer].reserve(sizeof(float) * rows_of(value) * value.width);
  for (Value& value : values_)
    value.data = value.buffer >= 0 ? buffers_[value.buffer].data<float>() : result;
  input_ = input;

  auto before = std::chrono::steady_clock::now(), polled = before;
  for (Operation& operation : operations_) {
    const Value& value = values_[operation.result];
    operation.run(batch, rows_of(value), value.data);
    const auto after = std::chrono::steady_clock::now();
    operation.seconds +=
        std::chrono::duration<double>(after - std::exchange(before, after)).count();
    if (after - polled > std::chrono::milliseconds(200)) polled = after, poll();
  }
}

std::vector<std::pair<std::string, double>> Program::take_profile() {
  std::lock_guard lock(cpu_->busy);
  std::map<std::string, double> totals;
  for (Operation& operation : operations_)
    totals[operation.kind] += std::exchange(operation.seconds, 0);
  return {totals.begin(), totals.end()};
}

}  // namespace forerun
