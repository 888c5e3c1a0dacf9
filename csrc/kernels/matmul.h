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

template <class Block>
FORERUN_INLINE Block* panel_of(const MatrixView& matrix, int panel) {
  return reinterpret_cast<Block*>(matrix.blocks + panel * matrix.panel_bytes);
}

template <class Product>
void prepare_row(const MatrixView& matrix, const float* input, int row, const PreparedRows& rows) {
  rows.scales[row] = Product::prepare(input, matrix.inputs, inputs_of<Product>(matrix, rows, row));
}

// It also leaves its groups `unpacked`, if that is given.
template <class Product, int Rows, class Block, class... Kind>
__attribute__((noinline)) void multiply_tile(const Block* blocks, int groups,
                                             const typename Product::Input* inputs,
                                             Floats (*results)[2], ReadAhead ahead,
                                             UnpackedBlock<Kind>* __restrict... unpacked) {
  Floats sums[Rows][2];
  FORERUN_UNROLL
  for (int row = 0; row < Rows; ++row)
    sums[row][0] = results[row][0], sums[row][1] = results[row][1];
  for (; groups > 0; groups -= Block::kGroups, ++blocks) {
    const int count = Block::kGroups > 1 ? smaller(groups, Block::kGroups) : 1;
    _Pragma("GCC unroll 1") for (int group = 0; group < count; ++group) {
      const auto& own = group_of(*blocks, group);
      if constexpr (sizeof...(Kind))
        Product::template accumulate<Rows>(
            Unpacking<std::decay_t<decltype(own)>, Kind...>{own, *unpacked++...}, inputs, sums,
            ahead);
      else
        Product::template accumulate<Rows>(own, inputs, sums, ahead);
      inputs += Product::kTileRows;
    }
  }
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

// Rows lie too far apart for the processor to foresee these, and `finish_row` would wait for each.
FORERUN_INLINE void fetch_results(const MatrixView& matrix, const MatrixTask& task, int panel,
                                  int first_row, int end_row) {
  const int columns = (matrix.gated ? 1 : 2) * kLanes;
  const int end = smaller((panel + 1) * columns, matrix.outputs);
  for (int row = first_row; row < end_row; ++row)
    for (int column = panel * columns; column < end; column += 64 / sizeof(float)) {
      const size_t place = size_t(row) * matrix.outputs + column;
      __builtin_prefetch(task.output + place, 0, 2);
      if (task.residual) __builtin_prefetch(task.residual + place, 0, 2);
    }
}

// Levels of fewer than eight bits are unpacked once for all tiles, this many groups at a time.
constexpr int kUnpackedGroups = 16;

template <class Block>
concept Unpacks = Block::Grid::kBits < 8;

template <class Product, class Block>
void multiply(const MatrixView& matrix, const PreparedRows& rows, const MatrixTask& task) {
  constexpr int kTile = Product::kTileRows, kGroups = Block::kGroups;
  constexpr int kGroupBytes = sizeof(Block) / kGroups, kParts = Block::kInputs / kGroup;
  const int tiles = (task.rows + kTile - 1) / kTile;
  const bool unpacks = Unpacks<Block> && tiles > 1;
  // All tiles pass over one stretch of a panel while it is in the first-level cache.
  const int stretches = unpacks ? (matrix.groups + kUnpackedGroups - 1) / kUnpackedGroups
                                : larger(1, (matrix.groups * kGroupBytes + 4096) / 8192);
  const int stretch = (matrix.groups + stretches * kGroups - 1) / (stretches * kGroups) * kGroups;
  const int ahead_bytes = task.rows == 1 && one_row_needs_no_help() ? 0 : kGroupBytes / kParts;
  Floats sums[kMaxBlockRows][2];
  for (int panel = task.first_panel; panel < task.first_panel + task.panels; ++panel) {
    for (int row = 0; row < task.rows; ++row) sums[row][0] = sums[row][1] = Floats{};
    for (int group = 0; group < matrix.groups; group += stretch) {
      const Block* blocks = panel_of<Block>(matrix, panel) + group / kGroups;
      const int count = smaller(stretch, matrix.groups - group);
      const uintptr_t next =
          reinterpret_cast<uintptr_t>(blocks) + larger(stretch * kGroupBytes, 4096);
      const auto ahead = [&](int tile) {
        return ReadAhead::share(next, count * kParts, ahead_bytes, tile, tiles);
      };
      const auto inputs = [&](int tile) {
        return inputs_of<Product>(matrix, rows, tile * kTile) + group * kTile;
      };
      const auto multiply_tiles = [&](const auto* weights, int first) {
        for (int tile = first; tile < tiles; ++tile) {
          if (!group && tile)
            fetch_results(matrix, task, panel, tile * kTile,
                          smaller(task.rows, (tile + 1) * kTile));
          with_rows<kTile>(task.rows - tile * kTile, [&](auto height) {
            multiply_tile<Product, height.value>(weights, count, inputs(tile), sums + tile * kTile,
                                                 ahead(tile));
          });
        }
      };
      if (!unpacks) {
        multiply_tiles(blocks, 0);
      } else if constexpr (Unpacks<Block>) {
        UnpackedBlock<typename Block::Kind> unpacked[kUnpackedGroups];
        multiply_tile<Product, kTile>(blocks, count, inputs(0), sums, ahead(0), unpacked);
        multiply_tiles(unpacked, 1);
      }
    }
    for (int row = 0; row < task.rows; ++row)
      finish_row(matrix, task, panel, row, sums[row], rows.scales[row]);
  }
}
