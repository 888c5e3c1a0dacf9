#include "matrix.h"

namespace forerun {

Matrix::Matrix(std::shared_ptr<Cpu> cpu, Format format, int outputs, int inputs, bool gated)
    : cpu_(std::move(cpu)),
      format_(format),
      kernels_(cpu_->kernels.matrix[static_cast<int>(format)]) {
  require(outputs > 0 && outputs <= 1 << 24 && inputs > 0 && inputs <= 1 << 20,
          "a matrix's size is out of range");
  panels_ = ceil_div(outputs, cpu_->kernels.lanes * (gated ? 1 : 2));
  view_ = {nullptr, nullptr, inputs, ceil_div(inputs, kGroup), outputs, gated};
  blocks_.reserve(bytes());
  view_.blocks = blocks_.data();
}

int Matrix::strip_of(int part, int output) const {
  const int strip = output / cpu_->kernels.lanes;
  return gated() ? 2 * strip + part : strip;
}

bool Matrix::fill(int part, int first, const void* rows, int count, Format source) {
  require(part == 0 || (part == 1 && gated()), "the matrix has no such part");
  require(source <= Format::bf16, "weights must be given as floats");
  require(format_ == source || format_ == Format::f32 || format_ >= Format::int8,
          "a 16-bit matrix must be given weights of its own type");
  require(first >= 0 && count >= 0 && count <= outputs() - first,
          "the rows lie outside the matrix");
  require(first % kGroup == 0 && (count % kGroup == 0 || first + count == outputs()),
          "rows must be given in whole groups");
  const int lanes = cpu_->kernels.lanes;
  const size_t row_bytes = size_t(inputs()) * (source == Format::f32 ? 4 : 2);
  std::atomic<bool> finite = true;
  std::lock_guard lock(cpu_->busy);
  // A task is whole panels, since two strips of a panel may share words.
  cpu_->pool.run(ceil_div(count, kGroup), [&](int task, int) {
    for (int row = task * kGroup; row < std::min(count, (task + 1) * kGroup); row += lanes) {
      const char* from = static_cast<const char*>(rows) + row * row_bytes;
      if (!kernels_.pack_strip(view_, strip_of(part, first + row), from,
                               std::min(lanes, count - row), source))
        finite = false;
    }
  });
  return finite;
}

void Matrix::set_bias(int part, const float* bias) {
  require(part == 0 || (part == 1 && gated()), "the matrix has no such part");
  const int lanes = cpu_->kernels.lanes;
  std::lock_guard lock(cpu_->busy);
  bias_.resize(size_t(panels_) * 2 * lanes);
  for (int output = 0; output < outputs(); ++output)
    bias_[strip_of(part, output) * lanes + output % lanes] = bias[output];
  view_.bias = bias_.data();
}

void Matrix::copy_rows(int first, const Matrix& source, const std::vector<int>& rows) {
  require(source.cpu_ == cpu_ && source.format_ == format_ && source.inputs() == inputs(),
          "rows can be copied only between matrices of one kind");
  require(!gated() && !source.gated() && !source.view_.bias, "only plain matrices can share rows");
  require(first >= 0 && first + rows.size() <= size_t(outputs()),
          "the rows lie outside the matrix");
  for (int row : rows) require(row >= 0 && row < source.outputs(), "a row lies outside its matrix");
  std::lock_guard lock(cpu_->busy);
  for (int row : rows) kernels_.copy_column(source.view_, row, view_, first++);
}

void Matrix::multiply(const float* input, int rows, const float* residual, float* output) const {
  if (rows == 0) return;
  const int tile = kernels_.tile_rows, tiles = ceil_div(rows, tile);
  const size_t input_bytes = size_t(tiles) * tile * view_.groups * kernels_.input_block_bytes;
  cpu_->scratch.reserve(input_bytes + rows * sizeof(float));
  const PreparedRows prepared{cpu_->scratch.data(),
                              reinterpret_cast<float*>(cpu_->scratch.data() + input_bytes)};
  // Whole tiles, since a tile's rows share cache lines.
  cpu_->for_rows(tiles, tile * inputs(), [&](int index) {
    for (int row = index * tile; row < std::min(rows, (index + 1) * tile); ++row)
      kernels_.prepare_row(view_, input + size_t(row) * inputs(), row, prepared);
  });

  const int block_rows = tile * ceil_div(tiles, ceil_div(tiles, kMaxBlockRows / tile));
  // Tasks of a few microseconds keep the threads' finishing times close.
  const int task_panels = static_cast<int>(ceil_div<size_t>(32 << 10, panel_bytes()));
  const int tasks_per_block = ceil_div(panels_, task_panels);
  cpu_->pool.run(ceil_div(rows, block_rows) * tasks_per_block, [&](int task, int) {
    const int row = task / tasks_per_block * block_rows,
              panel = task % tasks_per_block * task_panels;
    kernels_.multiply(view_, prepared,
                      {row, std::min(block_rows, rows - row), panel,
                       std::min(task_panels, panels_ - panel), residual, output});
  });
}

}  // namespace forerun
