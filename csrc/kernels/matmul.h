// Matrix products for every format. Each output is one lane's sum over the groups in order,
// whatever the tile, the task or the thread, so a row's result depends on that row alone.
#pragma once

template <class Product>
FORERUN_INLINE typename Product::Input* inputs_of(const MatrixView& matrix,
                                                  const PreparedRows& rows, int row) {
  constexpr int kTile = Product::kTileRows;
  return reinterpret_cast<typename Product::Input*>(rows.blocks) +
         size_t(row / kTile) * matrix.groups * kTile + row % kTile;
}

template <class Product>
FORERUN_INLINE typename Product::Block* panel_of(const MatrixView& matrix, int panel) {
  return reinterpret_cast<typename Product::Block*>(matrix.blocks) + size_t(panel) * matrix.groups;
}

template <class Product>
void prepare_row(const MatrixView& matrix, const float* input, int row, const PreparedRows& rows) {
  rows.scales[row] = Product::prepare(input, matrix.inputs, inputs_of<Product>(matrix, rows, row));
}

template <class Product, int Rows>
__attribute__((noinline)) void multiply_tile(const typename Product::Block* blocks, int count,
                                             const typename Product::Input* inputs,
                                             Floats (*results)[2], ReadAhead ahead) {
  Floats sums[Rows][2];
  FORERUN_UNROLL
  for (int row = 0; row < Rows; ++row)
    sums[row][0] = results[row][0], sums[row][1] = results[row][1];
  for (int group = 0; group < count; ++group)
    Product::template accumulate<Rows>(blocks[group], inputs + group * Product::kTileRows, sums,
                                       ahead);
  FORERUN_UNROLL
  for (int row = 0; row < Rows; ++row)
    results[row][0] = sums[row][0], results[row][1] = sums[row][1];
}

FORERUN_INLINE void finish_row(const MatrixView& matrix, const MatrixTask& task, int panel, int row,
                               const Floats* sums, float scale) {
  Floats strips[] = {sums[0] * scale, sums[1] * scale};
  if (matrix.bias)
    for (int strip = 0; strip < 2; ++strip)
      strips[strip] += load<Floats>(matrix.bias + (2 * panel + strip) * kLanes);
  if (matrix.gated) strips[0] = combine(task.glu, strips[0], strips[1]);
  const int count = matrix.gated ? 1 : 2;
  for (int strip = 0; strip < count; ++strip) {
    const int column = (count * panel + strip) * kLanes, left = matrix.outputs - column;
    if (left <= 0) break;
    const size_t place = size_t(row) * matrix.outputs + column;
    if (task.residual) strips[strip] += load_some(task.residual + place, left);
    store_some(task.output + place, strips[strip], left);
  }
}

template <class Product>
void multiply(const MatrixView& matrix, const PreparedRows& rows, const MatrixTask& task) {
  constexpr int kTile = Product::kTileRows;
  constexpr int kBlockBytes = sizeof(typename Product::Block);
  constexpr int kParts = Product::Block::kInputs / kGroup;
  // All tiles pass over one stretch of a panel while it is in the first-level cache.
  const int stretches = larger(1, (matrix.groups * kBlockBytes + 4096) / 8192);
  const int stretch = (matrix.groups + stretches - 1) / stretches;
  const int tiles = (task.rows + kTile - 1) / kTile;
  const int ahead_bytes = task.rows == 1 && one_row_needs_no_help() ? 0 : kBlockBytes / kParts;
  Floats sums[kMaxBlockRows][2];
  for (int panel = task.first_panel; panel < task.first_panel + task.panels; ++panel) {
    for (int row = 0; row < task.rows; ++row) sums[row][0] = sums[row][1] = Floats{};
    for (int group = 0; group < matrix.groups; group += stretch) {
      const auto* blocks = panel_of<Product>(matrix, panel) + group;
      const int count = smaller(stretch, matrix.groups - group);
      const uintptr_t next =
          reinterpret_cast<uintptr_t>(blocks) + larger(stretch * kBlockBytes, 4096);
      for (int tile = 0; tile < tiles; ++tile) {
        const int row = tile * kTile;
        const auto* inputs = inputs_of<Product>(matrix, rows, row) + group * kTile;
        with_rows<kTile>(task.rows - row, [&](auto height) {
          multiply_tile<Product, height.value>(
              blocks, count, inputs, sums + row,
              ReadAhead::share(next, count * kParts, ahead_bytes, tile, tiles));
        });
      }
    }
    for (int row = 0; row < task.rows; ++row)
      finish_row(matrix, task, panel, row, sums[row], rows.scales[row]);
  }
}
