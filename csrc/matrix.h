#pragma once

#include <memory>
#include <span>
#include <vector>

#include "cpu.h"

namespace forerun {

constexpr int kMaxExperts = 1 << 12;

// Rows of the output that one of a matrix's experts gives.
struct RowGroup {
  int expert, first_row, rows;
};

// A linear layer's weights, or those of `count` experts, packed for one instruction set. A gated
// matrix has two parts for each expert, the gate and the value, and gives silu(gate) * value.
class Matrix {
 public:
  Matrix(std::shared_ptr<Cpu> cpu, Format format, int outputs, int inputs, bool gated, int count);

  // These pack the rows of `part` from `first` on, and return false if a weight is not finite.
  bool fill(int part, int first, const void* rows, int count, Format source);
  bool fill_blocks(int part, int first, const uint8_t* rows, int count, size_t row_bytes);
  bool fill_levels(int part, int first, int count, std::span<const uint8_t> codes,
                   std::span<const float> factors, std::span<const float> units);
  // In place of filling it. The memory must outlive the matrix, and is never written.
  void adopt(std::span<const uint8_t> packed);
  // From now on it is filled roughly, and sums the squares of each expert's inputs.
  void measure_inputs();
  // Ends that, and gives the sums.
  std::vector<float> take_squares();
  // Of each expert's inputs, for `fill`. Empty for none.
  void set_importance(std::span<const float> importance);
  // The expert's column i then takes input `order[i]`.
  void set_order(int expert, std::vector<int32_t> order);
  void set_bias(int part, const float* bias);
  // Takes the given rows of `source`, bit for bit, as the rows from `first` on.
  void copy_rows(int first, const Matrix& source, const std::vector<int>& rows);

  // The caller holds `cpu->busy`. `residual` may be null.
  void multiply(const float* input, int rows, const float* residual, float* output) const;
  // Output row i comes from input row `input_rows[i]`, or from row i if that is null.
  void multiply(std::span<const RowGroup> groups, const float* input, const int* input_rows,
                const float* residual, float* output, const Glu& glu = {}) const;
  // A row of the input and of the output has a head for each expert.
  void multiply_heads(const float* input, int rows, float* output) const;
  void read_row(int row, float* weights) const;

  const Cpu& cpu() const { return *cpu_; }
  int inputs() const { return view_.inputs; }
  int outputs() const { return view_.outputs; }
  bool gated() const { return view_.gated; }
  int count() const { return count_; }
  const char* packed() const { return view_.blocks; }
  size_t bytes() const { return view_.panel_bytes * panels_ * count_; }

 private:
  void require_writable() const;
  void add_squares(int expert, const Product& product) const;
  void multiply_pieces(const float* input, int rows, const float* residual, float* output) const;
  const int32_t* order_of(int expert) const;
  int strip_of(int part, int output) const;
  MatrixView view_of(int expert) const;
  template <class PackStrip>
  bool pack(int part, int first, int count, const PackStrip& pack_strip);

  std::shared_ptr<Cpu> cpu_;
  Format format_;
  const MatrixKernels& kernels_;
  int panels_, count_, pieces_ = 1;
  Region blocks_;
  std::vector<float> bias_, importance_;
  mutable std::vector<float> squares_;
  std::vector<std::vector<int32_t>> orders_;  // for each expert, and mostly empty
  MatrixView view_;
};

}  // namespace forerun
