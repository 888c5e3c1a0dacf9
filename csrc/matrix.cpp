#include "matrix.h"

#include <numeric>
#include <utility>

namespace forerun {

namespace {

const MatrixKernels& kernels_for(const Kernels& kernels, Format format, int inputs) {
  for (const MatrixKernels& own : kernels.long_int8)
    if (format == Format::int8 && inputs % own.group_inputs == 0) return own;
  return kernels.matrix[static_cast<int>(format)];
}

}  // namespace

Matrix::Matrix(std::shared_ptr<Cpu> cpu, Format format, int outputs, int inputs, bool gated,
               int count)
    : cpu_(std::move(cpu)),
      format_(format),
      kernels_(kernels_for(cpu_->kernels, format, inputs)),
      count_(count) {
  require(outputs > 0 && outputs <= 1 << 24 && inputs > 0 && inputs <= 1 << 20 && count > 0 &&
              count <= 1 << 12,
          "a matrix's size is out of range");
  panels_ = ceil_div(outputs, cpu_->kernels.lanes * (gated ? 1 : 2));
  const int groups = ceil_div(inputs, kernels_.group_inputs);
  view_ = {nullptr, kernels_.panel_bytes(groups), nullptr, inputs, groups, outputs, gated};
  orders_.resize(count);
  blocks_.reserve(bytes());
  view_.blocks = blocks_.data();
  place_by_seat(cpu_->pool.seats(), view_.blocks, bytes());
}

void Matrix::require_writable() const {
  require(view_.blocks == blocks_.data(), "the matrix has adopted its weights");
}

int Matrix::strip_of(int part, int output) const {
  const int strip = output / cpu_->kernels.lanes;
  return gated() ? 2 * strip + part : strip;
}

MatrixView Matrix::view_of(int expert) const {
  MatrixView view = view_;
  view.blocks += view_.panel_bytes * panels_ * expert;
  if (view.bias) view.bias += size_t(panels_) * 2 * cpu_->kernels.lanes * expert;
  return view;
}

template <class PackStrip>
bool Matrix::pack(int part, int first, int count, const PackStrip& pack_strip) {
  const int parts = gated() ? 2 : 1, lanes = cpu_->kernels.lanes;
  require(part >= 0 && part < parts * count_, "the matrix has no such part");
  require(first >= 0 && count >= 0 && count <= outputs() - first,
          "the rows lie outside the matrix");
  require(first % kGroup == 0 && (count % kGroup == 0 || first + count == outputs()),
          "rows must be given in whole groups");
  require_writable();
  const MatrixView view = view_of(part / parts);
  std::atomic<bool> finite = true;
  std::lock_guard lock(cpu_->busy);
  // A task is whole panels, since two strips of a panel may share words.
  cpu_->pool.run(ceil_div(count, kGroup), [&](int task, int) {
    for (int row = task * kGroup; row < std::min(count, (task + 1) * kGroup); row += lanes)
      if (!pack_strip(view, strip_of(part % parts, first + row), row, std::min(lanes, count - row)))
        finite = false;
  });
  return finite;
}

bool Matrix::fill(int part, int first, const void* rows, int count, Format source) {
  require(source <= Format::bf16, "weights must be given as floats");
  require(kernels_.pack_strip, "this format must be given as blocks or levels");
  require(format_ == source || format_ == Format::f32 || format_ >= Format::int8,
          "a 16-bit matrix must be given weights of its own type");
  const size_t row_bytes = size_t(inputs()) * (source == Format::f32 ? 4 : 2);
  return pack(part, first, count, [&](const MatrixView& view, int strip, int row, int height) {
    const char* from = static_cast<const char*>(rows) + row * row_bytes;
    const size_t start = size_t(part / (gated() ? 2 : 1)) * view.groups * kernels_.group_inputs;
    const Fitting fitting = {!squares_.empty(),
                             importance_.empty() ? nullptr : &importance_[start]};
    return kernels_.pack_strip(view, strip, from, height, source, fitting);
  });
}

bool Matrix::fill_blocks(int part, int first, const uint8_t* rows, int count, size_t row_bytes) {
  require(kernels_.copy_blocks, "this format holds no GGUF blocks");
  require(inputs() % (kernels_.has_units ? kUnitInputs : kGroup) == 0 &&
              row_bytes == size_t(view_.groups) * kernels_.stored_group_bytes,
          "the rows have the wrong shape");
  return pack(part, first, count, [&](const MatrixView& view, int strip, int row, int height) {
    return kernels_.copy_blocks(view, strip, rows + row * row_bytes, height);
  });
}

bool Matrix::fill_levels(int part, int first, int count, std::span<const uint8_t> codes,
                         std::span<const float> factors, std::span<const float> units) {
  require(kernels_.copy_levels, "this format takes no levels");
  const size_t each = size_t(count) * kernels_.span_factors;
  require(inputs() % kGroup == 0 && codes.size() == size_t(count) * inputs() &&
              factors.size() == each * view_.groups * kernels_.spans &&
              units.size() == each * kernels_.has_units * ceil_div(inputs(), kUnitInputs),
          "the rows have the wrong shape");
  const LevelRows rows = {codes.data(), factors.data(), units.data()};
  return pack(part, first, count, [&](const MatrixView& view, int strip, int row, int height) {
    return kernels_.copy_levels(view, strip, rows, row, height);
  });
}

void Matrix::adopt(std::span<const uint8_t> packed) {
  require(packed.size() == bytes(), "the packed weights have the wrong size");
  require(reinterpret_cast<uintptr_t>(packed.data()) % 64 == 0,
          "the packed weights are misaligned");
  std::lock_guard lock(cpu_->busy);
  view_.blocks = const_cast<char*>(reinterpret_cast<const char*>(packed.data()));
  blocks_.discard();
  if (!spans_nodes(cpu_->pool.seats())) return;
  // Each thread reads in the share that it will multiply, since only mapped pages can move.
  constexpr size_t kPiece = 1 << 20, kPage = 4096;
  cpu_->pool.run(static_cast<int>(ceil_div(bytes(), kPiece)), [&](size_t piece, int) {
    for (size_t at = piece * kPiece; at < std::min(bytes(), (piece + 1) * kPiece); at += kPage)
        [[maybe_unused]]
      const char byte = static_cast<volatile char*>(view_.blocks)[at];
  });
  place_by_seat(cpu_->pool.seats(), view_.blocks, bytes());
}

void Matrix::measure_inputs() {
  std::lock_guard lock(cpu_->busy);
  squares_.assign(size_t(count_) * inputs(), 0);
}

std::vector<float> Matrix::take_squares() {
  std::lock_guard lock(cpu_->busy);
  return std::exchange(squares_, {});
}

void Matrix::set_importance(std::span<const float> importance) {
  require(importance.empty() || importance.size() == size_t(count_) * inputs(),
          "the importance has the wrong shape");
  const size_t padded = size_t(view_.groups) * kernels_.group_inputs;
  std::lock_guard lock(cpu_->busy);
  importance_ = std::vector<float>(importance.empty() ? 0 : count_ * padded);
  for (size_t i = 0; i < importance.size(); ++i)
    importance_[i / inputs() * padded + i % inputs()] = importance[i];
}

void Matrix::set_order(int expert, std::vector<int32_t> order) {
  require(expert >= 0 && expert < count_, "the matrix has no such expert");
  std::vector<int32_t> sorted = order, plain(inputs());
  std::sort(sorted.begin(), sorted.end());
  std::iota(plain.begin(), plain.end(), 0);
  require(sorted == plain, "an order must name each input once");
  std::lock_guard lock(cpu_->busy);
  orders_[expert] = std::move(order);
}

void Matrix::set_bias(int part, const float* bias) {
  const int parts = gated() ? 2 : 1, lanes = cpu_->kernels.lanes;
  require(part >= 0 && part < parts * count_, "the matrix has no such part");
  std::lock_guard lock(cpu_->busy);
  const size_t columns = size_t(panels_) * 2 * lanes;
  bias_.resize(columns * count_);
  for (int output = 0; output < outputs(); ++output)
    bias_[part / parts * columns + strip_of(part % parts, output) * lanes + output % lanes] =
        bias[output];
  view_.bias = bias_.data();
}

void Matrix::copy_rows(int first, const Matrix& source, const std::vector<int>& rows) {
  require(source.cpu_ == cpu_ && source.format_ == format_ && source.inputs() == inputs(),
          "rows can be copied only between matrices of one kind");
  require(!gated() && !source.gated() && !source.view_.bias, "only plain matrices can share rows");
  require(first >= 0 && first + rows.size() <= size_t(outputs()),
          "the rows lie outside the matrix");
  for (int row : rows) require(row >= 0 && row < source.outputs(), "a row lies outside its matrix");
  require_writable();
  std::lock_guard lock(cpu_->busy);
  orders_[0] = source.orders_[0];
  for (int row : rows) kernels_.copy_column(source.view_, row, view_, first++);
}

void Matrix::read_row(int row, float* weights) const {
  kernels_.read_column(view_, row, weights);
  if (orders_[0].empty()) return;
  const std::vector<float> columns(weights, weights + inputs());
  for (int i = 0; i < inputs(); ++i) weights[orders_[0][i]] = columns[i];
}

// On one thread, so that the sums have one order.
void Matrix::add_squares(std::span<const RowGroup> groups, const float* input,
                         const int* input_rows) const {
  const size_t width = inputs();
  for (const RowGroup& group : groups) {
    float* sums = &squares_[group.expert * width];
    for (int place = group.first_row; place < group.first_row + group.rows; ++place) {
      const float* row = input + (input_rows ? input_rows[place] : place) * width;
      for (size_t i = 0; i < width; ++i) sums[i] += row[i] * row[i];
    }
  }
}

void Matrix::multiply(const float* input, int rows, const float* residual, float* output) const {
  const RowGroup all[] = {{0, 0, rows}};
  if (rows) multiply(all, input, nullptr, residual, output);
}

void Matrix::multiply(std::span<const RowGroup> groups, const float* input, const int* input_rows,
                      const float* residual, float* output, const Glu& glu) const {
  // Rows that go through one expert's weights together, and where they lie once prepared.
  struct Block : RowGroup {
    int first_tile;
  };
  const int tile = kernels_.tile_rows;
  std::vector<Block> blocks;
  std::vector<int> block_of_tile;
  blocks.reserve(groups.size()), block_of_tile.reserve(groups.size());
  for (const RowGroup& group : groups) {
    const int tiles = ceil_div(group.rows, tile);
    const int most = tile * ceil_div(tiles, ceil_div(tiles, kMaxBlockRows / tile));
    for (int row = 0; row < group.rows; row += most) {
      const int rows = std::min(most, group.rows - row), first = int(block_of_tile.size());
      block_of_tile.resize(first + ceil_div(rows, tile), int(blocks.size()));
      blocks.push_back({{group.expert, group.first_row + row, rows}, first});
    }
  }
  if (!squares_.empty()) add_squares(groups, input, input_rows);
  const int tiles = static_cast<int>(block_of_tile.size());
  const size_t tile_bytes = size_t(tile) * view_.groups * kernels_.input_group_bytes;
  cpu_->scratch.reserve(tiles * (tile_bytes + tile * sizeof(float)));
  const auto prepared_from = [&](int first_tile) -> PreparedRows {
    float* scales = reinterpret_cast<float*>(cpu_->scratch.data() + tiles * tile_bytes);
    return {cpu_->scratch.data() + first_tile * tile_bytes, scales + size_t(first_tile) * tile};
  };
  // Whole tiles, since a tile's rows share cache lines. Threads left over share each one's groups.
  constexpr int kPartInputs = 1024;
  const int spare = std::min(cpu_->pool.threads() / std::max(tiles, 1), inputs() / kPartInputs);
  const int parts = kernels_.scales_rows || spare <= 2 ? 1 : spare;
  cpu_->for_rows(tiles * parts, parts > 1 ? Cpu::kTaskFloats : tile * inputs(), [&](int task) {
    const int index = task / parts, part = task % parts;
    const Block& block = blocks[block_of_tile[index]];
    const int skipped = (index - block.first_tile) * tile;
    const int first = view_.groups * part / parts, start = first * kernels_.group_inputs;
    MatrixView own = view_;
    own.inputs =
        std::min(inputs(), view_.groups * (part + 1) / parts * kernels_.group_inputs) - start;
    float unused[kMaxBlockRows];
    PreparedRows prepared = prepared_from(index);
    if (part)
      prepared = {prepared.blocks + size_t(first) * tile * kernels_.input_group_bytes, unused};
    const std::vector<int32_t>& order = orders_[block.expert];
    std::vector<float> ordered(order.empty() ? 0 : own.inputs);
    for (int row = 0; row < std::min(tile, block.rows - skipped); ++row) {
      const int place = block.first_row + skipped + row;
      const float* source = input + size_t(input_rows ? input_rows[place] : place) * inputs();
      for (size_t i = 0; i < ordered.size(); ++i) ordered[i] = source[order[start + i]];
      kernels_.prepare_row(own, order.empty() ? source + start : ordered.data(), row, prepared);
    }
  });

  // Tasks of a few microseconds keep the threads' finishing times close.
  int task_panels = static_cast<int>(ceil_div<size_t>(32 << 10, view_.panel_bytes));
  // Whole tiles, unless the rows are too few to gain from that and many threads need tasks.
  const int wide = kernels_.tile_panels;
  if (tiles > int(blocks.size()) || int(blocks.size()) * panels_ >= 8 * wide * cpu_->pool.threads())
    task_panels = ceil_div(task_panels, wide) * wide;
  const int tasks_per_block = ceil_div(panels_, task_panels);
  cpu_->pool.run(int(blocks.size()) * tasks_per_block, [&](int task, int) {
    const Block& block = blocks[task / tasks_per_block];
    const int panel = task % tasks_per_block * task_panels;
    const size_t start = size_t(block.first_row) * outputs();
    kernels_.multiply(view_of(block.expert), prepared_from(block.first_tile),
                      {block.rows, panel, std::min(task_panels, panels_ - panel),
                       residual ? residual + start : nullptr, output + start, glu});
  });
}

void Matrix::multiply_heads(const float* input, int rows, float* output) const {
  std::vector<RowGroup> groups;
  std::vector<int> sources;
  groups.reserve(count_), sources.reserve(size_t(rows) * count_);
  for (int head = 0; rows && head < count_; ++head) {
    groups.push_back({head, head * rows, rows});
    for (int row = 0; row < rows; ++row) sources.push_back(row * count_ + head);
  }
  const size_t width = outputs();
  cpu_->expert_rows.reserve(sizeof(float) * sources.size() * width);
  float* by_head = cpu_->expert_rows.data<float>();
  multiply(groups, input, sources.data(), nullptr, by_head);
  cpu_->for_rows(int(sources.size()), outputs(), [&](int place) {
    std::copy_n(by_head + place * width, width, output + sources[place] * width);
  });
}

}  // namespace forerun
