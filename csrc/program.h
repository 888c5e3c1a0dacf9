#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "experts.h"
#include "kv_cache.h"
#include "matrix.h"
#include "recurrent_cache.h"
#include "states.h"

namespace forerun {

// What a pass is given beside its batch. A program that has no use for one takes it empty.
struct PassInputs {
  std::span<const float> rows;
  std::span<const int32_t> recalled, remembered;  // each token's rows of the states
};

// A model's operations, recorded once with the row count left open and replayed in one call.
//
// Each recording method checks its operands' shapes and returns the number of the value it makes.
class Program {
 public:
  explicit Program(std::shared_ptr<Cpu> cpu) : cpu_(std::move(cpu)) {}
  Program(const Program&) = delete;

  int input(int width);
  int embed(std::shared_ptr<Matrix> table);
  int rms_norm(int x, std::vector<float> weight, float epsilon);
  int linear(int x, std::shared_ptr<Matrix> matrix, std::optional<int> residual);
  int rotations(std::vector<float> frequencies, float scale);
  int norm_heads(int x, std::vector<float> weights, int head_dim, float epsilon);
  int rope(int x, int rotations, int heads, int head_dim, bool interleaved);
  int join_heads(int left, int right, int heads);
  int experts(int x, int scores, Routing routing, std::shared_ptr<Matrix> gate_up,
              std::shared_ptr<Matrix> down, int residual);
  int recall(std::shared_ptr<States> states);
  void remember(int x, std::shared_ptr<States> states);
  void store(int kv, std::shared_ptr<KvCache> cache, int layer);
  int attention(int qkv, std::shared_ptr<KvCache> cache, int layer, float scale,
                std::optional<size_t> sliding, bool stores, std::vector<float> sinks);
  int soft_cap(int x, float cap);
  int scale_by_position(int x, int columns, float beta, int period);
  int slice_heads(int x, int heads, int start, int width);
  int linear_heads(int x, std::shared_ptr<Matrix> matrix);
  int add(int left, int right);
  int scale(int x, float factor);
  int geglu(int x);
  int gate(int x, int gates, Activation activation);
  int block_conv(int x, int corrections, std::vector<float> weights);
  int short_conv(int x, std::shared_ptr<RecurrentCache> cache, int layer,
                 std::vector<float> weights, Activation activation);
  int gated_delta(int qkv, int gates, std::shared_ptr<RecurrentCache> cache, int layer,
                  std::vector<float> rates, std::vector<float> biases);
  int output_rows(int x);
  // Ends the recording, and gives each value a place that no live value has.
  void finish(int result);

  std::pair<size_t, size_t> result_shape(const Batch& batch) const;
  // A long pass calls `poll` a few times a second, which may throw to end it.
  // Returns how many experts a layer of them read, on average.
  double run(const Batch& batch, const PassInputs& inputs, float* result,
             const std::function<void()>& poll);

  // Seconds spent in each kind of operation since the last call.
  std::vector<std::pair<std::string, double>> take_profile();

 private:
  struct Value {
    int width;
    bool only_outputs;  // has a row for each row of logits, rather than for each token
    size_t last_use;
    int source = -1;    // a value that it may overwrite, if it is the last to read that
    size_t column = 0;  // the width of what lies before it in its memory
    float* data = nullptr;
  };
  struct Operation {
    const char* kind;
    int result;
    std::function<void(const Batch&, int rows, float* result)> run;
    double seconds = 0;
  };

  Value use(int value);
  void use(const std::shared_ptr<KvCache>& cache, int layer, std::optional<size_t> sliding = {});
  void use(const std::shared_ptr<RecurrentCache>& cache, int layer);
  void check(const Batch& batch, const PassInputs& inputs) const;
  int record(const char* kind, int width, bool only_outputs, decltype(Operation::run) run);
  const float* data(int value) const { return values_[value].data; }

  std::shared_ptr<Cpu> cpu_;
  std::vector<Value> values_;
  std::vector<Operation> operations_;
  Region memory_[2];  // by `only_outputs`, as are the widths of all that they hold
  size_t widths_[2] = {};
  int result_ = -1;
  size_t input_width_ = 0;
  PassInputs inputs_;
  std::shared_ptr<States> recalled_, remembered_;
  int expert_layers_ = 0, experts_read_ = 0;
  // Each with its index in the batch's `sliding`.
  std::set<std::pair<std::shared_ptr<KvCache>, std::optional<size_t>>> caches_;
  std::set<std::shared_ptr<RecurrentCache>> recurrent_caches_;
  int vocabulary_ = 0;
};

}  // namespace forerun
