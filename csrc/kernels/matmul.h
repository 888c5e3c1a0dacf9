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

// Where the results of some neighbouring panels go.
struct Results {
  Results(const MatrixView& matrix, const MatrixTask& task, int panel, int panels)
      : stride(task.stride),
        first(panel * (matrix.gated ? 1 : 2) * kLanes),
        columns(smaller(panels * (matrix.gated ? 1 : 2) * kLanes, matrix.outputs - first)),
        output(task.output + first),
        residual(task.residual ? task.residual + first : nullptr),
        bias(matrix.bias ? matrix.bias + 2 * panel * kLanes : nullptr),
        glu(matrix.gated ? &task.glu : nullptr) {}

  // Rows lie too far apart for the processor to foresee these, and `finish` would wait for each.
  FORERUN_INLINE void fetch(int first_row, int end_row) const {
    for (int row = first_row; row < end_row; ++row)
      for (int column = 0; column < columns; column += 64 / sizeof(float)) {
        __builtin_prefetch(output + row * stride + column, 0, 2);
        if (residual) __builtin_prefetch(residual + row * stride + column, 0, 2);
      }
  }

  // In short loops, so that the long chains of several rows' gates overlap.
  template <int Strips>
  __attribute__((noinline)) void finish(Floats (*sums)[Strips], const float* scales, int first_row,
                                        int end_row) const {
    const Results own = *this;  // which no store can then alias
    for (int row = first_row; row < end_row; ++row) {
      FORERUN_UNROLL
      for (int strip = 0; strip < Strips; ++strip) {
        sums[row][strip] *= scales[row];
        if (own.bias) sums[row][strip] += load<Floats>(own.bias + strip * kLanes);
      }
    }
    for (int row = first_row; own.glu && row < end_row; ++row) {
      FORERUN_UNROLL
      for (int strip = 0; strip < Strips / 2; ++strip)
        sums[row][strip] = combine(*own.glu, sums[row][2 * strip], sums[row][2 * strip + 1]);
    }
    for (int row = first_row; row < end_row; ++row)
      for (int column = 0; column < own.columns; column += kLanes) {
        const size_t place = row * own.stride + column;
        Floats result = sums[row][column / kLanes];
        if (own.residual) result += load_some(own.residual + place, own.columns - column);
        store_some(own.output + place, result, own.columns - column);
      }
  }

  size_t stride;
  int first, columns;
  float* output;
  const float *residual, *bias;
  const Glu* glu;
};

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
  // Zen 5 keeps up from the second, and gains more from fewer visits to a prompt's sums.
  const int bytes = is_zen5() && tiles > 4 ? 32768 : 8192;
  const int stretches = unpacks ? (matrix.groups + kUnpacked - 1) / kUnpacked
                                : larger(1, (matrix.groups * kGroupBytes + bytes / 2) / bytes);
  const int stretch = (matrix.groups + stretches * kGroups - 1) / (stretches * kGroups) * kGroups;
  // One row in wide vectors runs far enough ahead for Zen 4's own prefetcher, which keeps more
  // reads in flight than prefetch instructions can, and which they disturb.
  const int ahead_bytes = task.rows == 1 && is_zen4() ? 0 : kGroupBytes / kParts;
  const size_t apart = matrix.panel_bytes;
  Floats sums[kMaxBlockRows][kStrips];
  for (int panel = first; panel < end; panel += Panels) {
    const Results results(matrix, task, panel, Panels);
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
        for (int row = first_row; !group && row < end_row; ++row)
          for (Floats& sum : sums[row]) sum = Floats{};
        if (is_last) results.fetch(tile ? end_row : 0, smaller(task.rows, end_row + kTile));
        multiply_it();
        if (is_last) results.finish(sums, rows.scales, first_row, end_row);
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
