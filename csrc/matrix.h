#pragma once

#include <memory>
#include <vector>

#include "cpu.h"

namespace forerun {

// A linear layer's weights, packed for one instruction set. A gated matrix has two parts, the gate
// and the value, and gives silu(gate) * value.
class Matrix {
 public:
  Matrix(std::shared_ptr<Cpu> cpu, Format format, int outputs, int inputs, bool gated);

  // Packs the rows of `part` from `first` on. Returns false if a weight is not finite.
  bool fill(int part, int first, const void* rows, int count, Format source);
  void set_bias(int part, const float* bias);
  // Takes the given rows of `source`, bit for bit, as the rows from `first` on.
  void copy_rows(int first, const Matrix& source, const std::vector<int>& rows);

  // The caller holds `cpu->busy`. `residual` may be null.
  void multiply(const float* input, int rows, const float* residual, float* output) const;
  void read_row(int row, float* weights) const { kernels_.read_column(view_, row, weights); }

  const Cpu& cpu() const { return *cpu_; }
  int inputs() const { return view_.inputs; }
  int outputs() const { return view_.outputs; }
  bool gated() const { return view_.gated; }
  size_t bytes() const { return panels_ * panel_bytes(); }

 private:
  size_t panel_bytes() const { return size_t(view_.groups) * kernels_.block_bytes; }
  int strip_of(int part, int output) const;

  std::shared_ptr<Cpu> cpu_;
  Format format_;
  const MatrixKernels& kernels_;
  int panels_;
  Region blocks_;
  std::vector<float> bias_;
  MatrixView view_;
};

}  // namespace forerun
