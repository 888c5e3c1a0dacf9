#pragma once

#include <vector>

#include "kernels.h"

namespace forerun {

struct Cpu;

// Rows that go through the same weights.
struct Product {
  MatrixView weights;
  const int32_t* order;  // the weights' column i takes input `order[i]`, or input i if null
  int rows;
  const float* input;
  const int* input_rows;  // row i takes that row of the input, or row i if null
  const float* residual;  // or null
  float* output;

  const float* input_of(int row, size_t stride) const {
    return input + (input_rows ? input_rows[row] : row) * stride;
  }
};

// Shares products of one shape among the threads: one job prepares their inputs, and one
// multiplies. Its lists outlive a call, since a decode makes hundreds of small ones.
class Products {
 public:
  void start(const MatrixKernels& kernels, size_t input_stride, size_t output_stride);
  void add(Product product);
  void run(Cpu& cpu, const Glu& glu = {}) const;

 private:
  // As many rows as one task takes, and where they lie once prepared.
  struct Block : Product {
    int first_tile;
  };

  void prepare(Cpu& cpu) const;
  PreparedRows prepared(const Cpu& cpu, int first_tile) const;
  size_t tile_bytes() const;

  const MatrixKernels* kernels_ = nullptr;
  size_t input_stride_ = 0, output_stride_ = 0;
  std::vector<Block> blocks_;
  std::vector<int> block_of_tile_;
  int prepared_rows_ = 0;
};

}  // namespace forerun
