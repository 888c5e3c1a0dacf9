#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "kv_cache.h"
#include "matrix.h"

namespace forerun {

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
  int rope(int x, int rotations, int heads);
  int attention(int qkv, std::shared_ptr<KvCache> cache, int layer, float scale);
  int output_rows(int x);
  // Ends the recording, and gives each value a buffer that no live value has.
  void finish(int result);

  std::pair<size_t, size_t> result_shape(const Batch& batch) const;
  // A long pass calls `poll` a few times a second, which may throw to end it.
  void run(const Batch& batch, const float* input, size_t input_size, float* result,
           const std::function<void()>& poll);

  // Seconds spent in each kind of operation since the last call.
  std::vector<std::pair<std::string, double>> take_profile();

 private:
  struct Value {
    int width;
    bool only_outputs;  // has a row for each row of logits, rather than for each token
    size_t last_use;
    int buffer = -1;
    float* data = nullptr;
  };
  struct Operation {
    const char* kind;
    int result;
    std::function<void(const Batch&, int rows, float* result)> run;
    double seconds = 0;
  };

  Value use(int value);
  int record(const char* kind, int width, bool only_outputs, decltype(Operation::run) run);
  const float* data(int value) const { return values_[value].data; }

  std::shared_ptr<Cpu> cpu_;
  std::vector<Value> values_;
  std::vector<Operation> operations_;
  std::deque<Region> buffers_;
  int result_ = -1;
  size_t input_width_ = 0;
  const float* input_ = nullptr;
  std::vector<std::shared_ptr<KvCache>> caches_;
  int vocabulary_ = 0;
};

}  // namespace forerun
