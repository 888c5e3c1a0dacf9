#pragma once

#include <memory>
#include <span>

#include "cpu.h"
#include "preprocess.h"

namespace forerun {

// backends/contract.py describes these.
struct RecurrentShape {
  int channels, taps, key_heads, value_heads, key_dim, value_dim;
  bool tiled_heads;
};

// The states of a model's recurrent layers, and the log from which a draft's rows are replayed.
class RecurrentCache {
 public:
  RecurrentCache(std::shared_ptr<Cpu> cpu, RecurrentShape shape, int layers, int states,
                 int log_rows);

  void check(std::span<const RecurrentStep> steps, int tokens) const;

  // The caller of these two holds `cpu->busy` and has checked the batch's steps.
  // `weights` is a row for each tap, the oldest first, and then the bias.
  void convolve(int layer, const Batch& batch, const float* input, const float* weights,
                Activation activation, float* output);
  void delta_rule(int layer, const Batch& batch, const float* qkv, const float* gates,
                  const float* rates, const float* biases, float* output);

  // Takes one sequence's steps, which have no tokens, in every layer.
  void replay(std::span<const RecurrentStep> steps);

  std::span<uint8_t> bytes_of(int state) const {
    require(state >= 0 && state < states_, "a state lies outside the cache");
    const size_t bytes = sizeof(float) * state_floats_ * layers_;
    return {state_memory_.data<uint8_t>() + state * bytes, bytes};
  }

  // Gives these states' memory back to the system, until they are written again.
  void release(int first, int end) {
    require(first >= 0 && first <= end && end <= states_, "a state lies outside the cache");
    const size_t bytes = sizeof(float) * state_floats_ * layers_;
    std::lock_guard lock(cpu_->busy);
    state_memory_.discard(first * bytes, end * bytes);
  }

  const Cpu& cpu() const { return *cpu_; }
  const RecurrentShape& shape() const { return shape_; }
  int layers() const { return layers_; }

 private:
  ConvTask conv_task(int layer, int block, std::span<const RecurrentStep> steps) const;
  DeltaTask delta_task(int layer, int head, std::span<const RecurrentStep> steps, int thread) const;
  int conv_blocks() const { return ceil_div(shape_.channels, kConvChannels); }
  size_t scratch_floats() const { return size_t(1 + kMaxTreeRows) * shape_.key_dim * kGroup; }
  void reserve_scratch(int tokens);

  std::shared_ptr<Cpu> cpu_;
  RecurrentShape shape_;
  DeltaLayout layout_;
  int layers_, states_, log_rows_;
  size_t head_floats_, state_floats_, log_floats_;  // the last two of one layer
  Region state_memory_, log_memory_;
};

}  // namespace forerun
