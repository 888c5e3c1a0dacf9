#include "matrix.h"

#include <functional>
#include <numeric>
#include <utility>

namespace forerun {

namespace {

const MatrixKernels& kernels_for(const Kernels& kernels, Format format, int inputs) {
  for (const MatrixKernels& own : kernels.long_int8)
    if (format == Format::int8 && inputs % own.group_inputs == 0) return own;
  return kernels.matrix[static_cast<int>(format)];
}

// A router has too few columns to occupy many threads, so its inputs are cut into equal pieces too.
// Their count depends on the shape alone, since it fixes the order of the sums.
int pieces_for(int outputs, int inputs) {
  constexpr int kMostSums = 1024, kLeastInputs = 128;
  int pieces = std::min(kMostSums / std::max(outputs, kGroup), inputs / kLeastInputs);
  while (pieces > 1 && inputs % (pieces * kGroup)) --pieces;
  return std::max(pieces, 1);
}

}  // namespace

Matrix::Matrix(std::shared_ptr<Cpu> cpu, Format format, int outputs, int inputs, bool gated,
               int count)
    : cpu_(std::move(cpu)),
      format_(format),
      kernels_(kernels_for(cpu_->kernels, format, inputs)),
      count_(count) {
  require(outputs > 0 && outputs <= 1 << 24 && inputs > 0 && inputs <= 1 << 20 && count > 0 &&
              count <= kMaxExperts,
          "a matrix's size is out of range");
  panels_ = ceil_div(outputs, cpu_->kernels.lanes * (gated ? 1 : 2));
  const int groups = ceil_div(inputs, kernels_.group_inputs);
  view_ = {nullptr, kernels_.panel_bytes(groups), nullptr, inputs, groups, outputs, gated};
  if (format <= Format::bf16 && !gated && count == 1) pieces_ = pieces_for(outputs, inputs);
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

const int32_t* Matrix::order_of(int expert) const {
  return orders_[expert].empty() ? nullptr : orders_[expert].data();
}

// On one thread, so that the sums have one order.
void Matrix::add_squares(int expert, const Product& product) const {
  const size_t width = inputs();
  float* sums = &squares_[expert * width];
  for (int place = 0; place < product.rows; ++place) {
    const float* row = product.input_of(place, width);
    for (size_t i = 0; i < width; ++i) sums[i] += row[i] * row[i];
  }
}

void Matrix::multiply(const float* input, int rows, const float* residual, float* output) const {
  if (pieces_ > 1 && orders_[0].empty() && squares_.empty())
    return multiply_pieces(input, rows, residual, output);
  const RowGroup all[] = {{0, 0, rows}};
  multiply(all, input, nullptr, residual, output);
}

void Matrix::multiply(std::span<const RowGroup> groups, const float* input, const int* input_rows,
                      const float* residual, float* output, const Glu& glu) const {
  Products& products = cpu_->products;
  products.start(kernels_, inputs(), outputs());
  for (const auto& [expert, first, rows] : groups) {
    const size_t start = size_t(first) * outputs();
    const Product product = {view_of(expert),
                             order_of(expert),
                             rows,
                             input_rows ? input : input + size_t(first) * inputs(),
                             input_rows ? input_rows + first : nullptr,
                             residual ? residual + start : nullptr,
                             output + start};
    if (!squares_.empty()) add_squares(expert, product);
    products.add(product);
  }
  products.run(*cpu_, glu);
}

void Matrix::multiply_pieces(const float* input, int rows, const float* residual,
                             float* output) const {
  const size_t width = outputs(), stride = pieces_ * width;
  cpu_->expert_rows.reserve(sizeof(float) * rows * stride);
  float* sums = cpu_->expert_rows.data<float>();
  MatrixView view = view_;
  view.inputs /= pieces_, view.groups /= pieces_;
  Products& products = cpu_->products;
  products.start(kernels_, inputs(), stride);
  for (int piece = 0; rows && piece < pieces_; ++piece) {
    products.add(
        {view, nullptr, rows, input + piece * view.inputs, nullptr, nullptr, sums + piece * width});
    view.blocks += view.panel_bytes / pieces_, view.bias = nullptr;
  }
  products.run(*cpu_);
  cpu_->for_rows(rows, static_cast<int>(stride), [&](size_t row) {
    float *own = sums + row * stride, *line = output + row * width;
    for (size_t at = width; at < stride; at += width)
      std::transform(own, own + width, own + at, own, std::plus());
    if (residual) std::transform(own, own + width, residual + row * width, own, std::plus());
    std::copy_n(own, width, line);
  });
}

void Matrix::multiply_heads(const float* input, int rows, float* output) const {
  Products& products = cpu_->products;
  products.start(kernels_, size_t(count_) * inputs(), size_t(count_) * outputs());
  for (size_t head = 0; rows && head < size_t(count_); ++head)
    products.add({view_of(head), order_of(head), rows, input + head * inputs(), nullptr, nullptr,
                  output + head * outputs()});
  products.run(*cpu_);
}

}  // namespace forerun
