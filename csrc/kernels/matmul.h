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

// The same group of two panels, as four strips.
template <class Group>
struct SideBySide {
  const Group &left, &right;

  FORERUN_INLINE Words levels(int step, int strip) const {
    return (strip < 2 ? left : right).levels(step, strip % 2);
  }
  FORERUN_INLINE Floats factor(int index, int strip) const {
    return (strip < 2 ? left : right).factor(index, strip % 2);
  }
};

// Levels of fewer than eight bits are unpacked once for all tiles, this many groups at a time.
constexpr int kUnpackedGroups = 16;

// A second panel lies `apart` bytes on. It also leaves its groups `unpacked`, if that is given.
template <class Product, int Rows, int Strips, class Block, class... Kind>
__attribute__((noinline)) void multiply_tile(const Block* blocks, size_t apart, int groups,
                                             const typename Product::Input* inputs,
                                             Floats (*results)[Strips],
                                             const ReadAhead& first_share, int tile,
                                             UnpackedBlock<Kind>* __restrict... unpacked) {
  ReadAhead ahead = first_share;
  ahead.address += tile * groups * (Product::kInputs / kGroup) * ahead.bytes_per_step;
  constexpr int kSums = Rows * Strips;
  constexpr bool kHeld = Strips == 2 || kSums <= 12;  // in registers, or else left where they are
  Floats held[Rows][Strips], (*sums)[Strips] = kHeld ? held : results;
  FORERUN_UNROLL
  for (int i = 0; i < kSums * kHeld; ++i)
    held[i / Strips][i % Strips] = results[i / Strips][i % Strips];
  const auto accumulate = [&](const auto& left, const auto& right) __attribute__((always_inline)) {
    if constexpr (Strips == 2)
      Product::template accumulate<Rows>(left, inputs, sums, ahead);
    else
      Product::template accumulate<Rows>(SideBySide<std::decay_t<decltype(left)>>{left, right},
                                         inputs, sums, ahead);
  };
  for (; groups > 0; groups -= Block::kGroups, ++blocks) {
    const Block* others = reinterpret_cast<const Block*>(reinterpret_cast<const char*>(blocks) +
                                                         (Strips > 2) * apart);
    const int count = Block::kGroups > 1 ? smaller(groups, Block::kGroups) : 1;
    _Pragma("GCC unroll 1") for (int group = 0; group < count; ++group) {
      const auto &left = group_of(*blocks, group), &right = group_of(*others, group);
      if constexpr (sizeof...(Kind)) {
        using Own = Unpacking<std::decay_t<decltype(left)>, Kind...>;
        accumulate(Own{left, *unpacked...},
                   Own{right, unpacked[(Strips > 2) * kUnpackedGroups / 2]...});
        (++unpacked, ...);
      } else {
        accumulate(left, right);
      }
      inputs += Product::kTileRows;
      if (!kHeld) asm volatile("" ::: "memory");  // or they would be copied to the stack
    }
  }
  FORERUN_UNROLL
  for (int i = 0; i < kSums * kHeld; ++i)
    results[i / Strips][i % Strips] = held[i / Strips][i % Strips];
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

template <class Block>
concept Unpacks = Block::Grid::kBits < 8;

// Takes the panels from `first` to `end`, `Panels` at a time.
template <class Product, class Block, int Panels>
void multiply_panels(const MatrixView& matrix, const PreparedRows& rows, const MatrixTask& task,
                     int first, int end) {
  constexpr int kTile = Product::kTileRows, kGroups = Block::kGroups, kStrips = 2 * Panels;
  constexpr int kGroupBytes = sizeof(Block) / kGroups, kParts = Block::kInputs / kGroup;
  constexpr int kUnpacked = kUnpackedGroups / Panels;
  const int tiles = (task.rows + kTile - 1) / kTile;
  const bool unpacks = Unpacks<Block> && tiles > 1;
  // All tiles pass over one stretch of a panel while it is in the first-level cache.
  const int stretches = unpacks ? (matrix.groups + kUnpacked - 1) / kUnpacked
                                : larger(1, (matrix.groups * kGroupBytes + 4096) / 8192);
  const int stretch = (matrix.groups + stretches * kGroups - 1) / (stretches * kGroups) * kGroups;
  const int ahead_bytes = task.rows == 1 && one_row_needs_no_help() ? 0 : kGroupBytes / kParts;
  const size_t apart = matrix.panel_bytes;
  Floats sums[kMaxBlockRows][kStrips];
  for (int panel = first; panel < end; panel += Panels) {
    for (int i = 0; i < task.rows * kStrips; ++i) sums[i / kStrips][i % kStrips] = Floats{};
    for (int group = 0; group < matrix.groups; group += stretch) {
      const Block* blocks = panel_of<Block>(matrix, panel) + group / kGroups;
      const int count = smaller(stretch, matrix.groups - group);
      // Past a panel's end, its stream goes on in the panel that will take its place.
      const size_t later = group * size_t{kGroupBytes} + larger(count * kGroupBytes, 4096);
      const uintptr_t next = reinterpret_cast<uintptr_t>(panel_of<Block>(matrix, panel)) + later +
                             later / apart * (Panels - 1) * apart;
      const ReadAhead ahead =
          ReadAhead::first_share(next, count * kParts, ahead_bytes, tiles, apart);
      const auto inputs = [&](int tile) {
        return inputs_of<Product>(matrix, rows, tile * kTile) + group * kTile;
      };
      // A tile's results are stored while the next one multiplies.
      const auto take_tile = [&](int tile, const auto& multiply_it) {
        const bool is_last = group + count == matrix.groups;
        const int first_row = tile * kTile, end_row = smaller(task.rows, first_row + kTile);
        for (int own = 0; is_last && own < Panels; ++own)
          fetch_results(matrix, task, panel + own, first_row, end_row);
        multiply_it();
        for (int row = first_row; is_last && row < end_row; ++row)
          for (int own = 0; own < Panels; ++own)
            finish_row(matrix, task, panel + own, row, sums[row] + 2 * own, rows.scales[row]);
      };
      const auto multiply_tiles = [&](const auto* weights, size_t distance, int first_tile) {
        for (int tile = first_tile; tile < tiles; ++tile)
          take_tile(tile, [&] {
            with_rows<kTile>(task.rows - tile * kTile, [&](auto height) {
              multiply_tile<Product, height.value>(weights, distance, count, inputs(tile),
                                                   sums + tile * kTile, ahead, tile);
            });
          });
      };
      if (!unpacks) {
        multiply_tiles(blocks, apart, 0);
      } else if constexpr (Unpacks<Block>) {
        UnpackedBlock<typename Block::Kind> unpacked[kUnpackedGroups];
        take_tile(0, [&] {
          multiply_tile<Product, kTile>(blocks, apart, count, inputs(0), sums, ahead, 0, unpacked);
        });
        multiply_tiles(unpacked, sizeof unpacked / Panels, 1);
      }
    }
  }
}

template <class Product, class Block>
void multiply(const MatrixView& matrix, const PreparedRows& rows, const MatrixTask& task) {
  const int end = task.first_panel + task.panels, rest = end - task.panels % Product::kPanels;
  multiply_panels<Product, Block, Product::kPanels>(matrix, rows, task, task.first_panel, rest);
  if (rest < end) multiply_panels<Product, Block, 1>(matrix, rows, task, rest, end);
}
