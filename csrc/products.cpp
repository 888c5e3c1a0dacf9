#include "products.h"

#include "cpu.h"

namespace forerun {

namespace {

// As the experts of a single token have.
bool have_same_inputs(const Product& a, const Product& b) {
  return a.input == b.input && a.order == b.order && a.rows == b.rows && a.input_rows &&
         b.input_rows && std::equal(a.input_rows, a.input_rows + a.rows, b.input_rows);
}

}  // namespace

void Products::start(const MatrixKernels& kernels, size_t input_stride, size_t output_stride) {
  kernels_ = &kernels, input_stride_ = input_stride, output_stride_ = output_stride;
  blocks_.clear(), block_of_tile_.clear(), prepared_rows_ = 0;
}

void Products::add(Product product) {
  const int tile = kernels_->tile_rows, tiles = ceil_div(product.rows, tile);
  const int most = tiles ? tile * ceil_div(tiles, ceil_div(tiles, kMaxBlockRows / tile)) : 0;
  for (int row = 0; row < product.rows; row += most) {
    Block block = {product, static_cast<int>(block_of_tile_.size())};
    block.rows = std::min(most, product.rows - row);
    if (block.input_rows)
      block.input_rows += row;
    else
      block.input += row * input_stride_;
    if (block.residual) block.residual += row * output_stride_;
    block.output += row * output_stride_;
    if (!blocks_.empty() && have_same_inputs(block, blocks_.back())) {
      block.first_tile = blocks_.back().first_tile;
    } else {
      block_of_tile_.resize(block.first_tile + ceil_div(block.rows, tile), int(blocks_.size()));
      prepared_rows_ += block.rows;
    }
    blocks_.push_back(block);
  }
}

size_t Products::tile_bytes() const {
  return size_t(kernels_->tile_rows) * blocks_[0].weights.groups * kernels_->input_group_bytes;
}

PreparedRows Products::prepared(const Cpu& cpu, int first_tile) const {
  char* blocks = cpu.scratch.data();
  float* scales = reinterpret_cast<float*>(blocks + block_of_tile_.size() * tile_bytes());
  return {blocks + first_tile * tile_bytes(), scales + size_t(first_tile) * kernels_->tile_rows};
}

void Products::prepare(Cpu& cpu) const {
  const MatrixKernels& kernels = *kernels_;
  const MatrixView& shape = blocks_[0].weights;
  const int tile = kernels.tile_rows, tiles = static_cast<int>(block_of_tile_.size());
  cpu.scratch.reserve(tiles * (tile_bytes() + tile * sizeof(float)));
  // Whole tiles, since a tile's rows share cache lines. Threads left over share each one's groups.
  constexpr int kPartInputs = 2048;
  const int tile_inputs = ceil_div(prepared_rows_, tiles) * shape.inputs;
  const int spare = std::min({cpu.pool.threads() / tiles, tile_inputs / kPartInputs, shape.groups});
  const int parts = kernels.scales_rows || spare <= 2 ? 1 : spare;
  cpu.for_rows(tiles * parts, parts > 1 ? Cpu::kTaskFloats : tile_inputs, [&](int task) {
    const int index = task / parts, part = task % parts;
    const Block& block = blocks_[block_of_tile_[index]];
    const int skipped = (index - block.first_tile) * tile;
    const int first = shape.groups * part / parts, start = first * kernels.group_inputs;
    MatrixView own = shape;
    own.inputs =
        std::min(shape.inputs, shape.groups * (part + 1) / parts * kernels.group_inputs) - start;
    float unused[kMaxBlockRows];
    PreparedRows rows = prepared(cpu, index);
    if (part) rows = {rows.blocks + size_t(first) * tile * kernels.input_group_bytes, unused};
    std::vector<float> ordered(block.order ? own.inputs : 0);
    for (int row = 0; row < std::min(tile, block.rows - skipped); ++row) {
      const float* source = block.input_of(skipped + row, input_stride_);
      for (size_t i = 0; i < ordered.size(); ++i) ordered[i] = source[block.order[start + i]];
      kernels.prepare_row(own, block.order ? ordered.data() : source + start, row, rows);
    }
  });
}

void Products::run(Cpu& cpu, const Glu& glu) const {
  if (blocks_.empty()) return;
  prepare(cpu);
  const MatrixView& shape = blocks_[0].weights;
  const int blocks = static_cast<int>(blocks_.size()), threads = cpu.pool.threads();
  const int panels = ceil_div(shape.outputs, cpu.kernels.lanes * (shape.gated ? 1 : 2));
  // Tasks of a few microseconds keep the threads' finishing times close.
  const size_t panel_bytes = kernels_->panel_bytes(shape.groups);
  const size_t fair_bytes = panel_bytes * panels * blocks / (4 * threads);
  int task_panels =
      static_cast<int>(ceil_div(std::clamp<size_t>(fair_bytes, 1, 32 << 10), panel_bytes));
  // Whole tiles, unless the rows are too few to gain from that and many threads need tasks.
  const int wide = kernels_->tile_panels;
  if (int(block_of_tile_.size()) > blocks || blocks * panels >= 8 * wide * threads)
    task_panels = ceil_div(task_panels, wide) * wide;
  const int tasks_per_block = ceil_div(panels, task_panels);
  cpu.pool.run(blocks * tasks_per_block, [&](int task, int) {
    const Block& block = blocks_[task / tasks_per_block];
    const int panel = task % tasks_per_block * task_panels;
    kernels_->multiply(block.weights, prepared(cpu, block.first_tile),
                       {block.rows, panel, std::min(task_panels, panels - panel), block.residual,
                        block.output, output_stride_, glu});
  });
}

}  // namespace forerun
