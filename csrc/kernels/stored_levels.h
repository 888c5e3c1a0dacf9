// Puts rows that are already quantized into panels, level for level. They come as arrays, or as
// blocks of the commonest GGUF types, which saves making those arrays.
#pragma once

using Quad = uint32_t __attribute__((vector_size(16)));

// Up to kUnitInputs inputs of one row. A reader fills in one group of it at a time.
struct RowLevels {
  uint32_t codes[kUnitInputs / 4];
  float factors[kUnitInputs / 16 * 2];
  float units[2];
};

FORERUN_INLINE float stored_half(const uint8_t* from) {
  return widen(load<uint16_t>(from) + Halves{})[0];
}

// The low nibbles are the first half of the group.
FORERUN_INLINE void read_nibbles(const uint8_t* from, uint32_t* codes) {
  for (int half = 0; half < 2; ++half)
    store(codes + 4 * half, load<Quad>(from) >> half * 4 & 0x0f0f0f0fu);
}

// The scale, and signed levels.
struct Q8_0 {
  static constexpr int kGroupBytes = 34;
  static FORERUN_INLINE void read(const uint8_t* from, int group, RowLevels& row) {
    from += group * kGroupBytes;
    for (int half = 0; half < 2; ++half)
      store(row.codes + group * kSteps + 4 * half, load<Quad>(from + 2 + 16 * half) ^ 0x80808080u);
    row.factors[group] = stored_half(from);
  }
};

struct Q4_0 {
  static constexpr int kGroupBytes = 18;
  static FORERUN_INLINE void read(const uint8_t* from, int group, RowLevels& row) {
    from += group * kGroupBytes;
    read_nibbles(from + 2, row.codes + group * kSteps);
    row.factors[group] = stored_half(from);
  }
};

// Its scale is an exponent.
struct Mxfp4 {
  static constexpr int kGroupBytes = 17;
  static FORERUN_INLINE void read(const uint8_t* from, int group, RowLevels& row) {
    from += group * kGroupBytes;
    read_nibbles(from + 1, row.codes + group * kSteps);
    row.factors[group] = Floats(splat(uint32_t{from[0]} << 23))[0] / 2;
  }
};

// For eight groups: a unit for scales and one for minimums, six bits of each for every group, and
// levels that two groups share by nibble.
struct Q4_K {
  static constexpr int kGroupBytes = 18;
  static FORERUN_INLINE void read(const uint8_t* from, int group, RowLevels& row) {
    const uint8_t* sixes = from + 4 + group % 4;
    row.factors[2 * group] = group < 4 ? sixes[0] & 63 : (sixes[8] & 15) | sixes[0] >> 6 << 4;
    row.factors[2 * group + 1] = group < 4 ? sixes[4] & 63 : sixes[8] >> 4 | sixes[4] >> 6 << 4;
    for (int half = 0; half < 2; ++half)
      store(row.codes + group * kSteps + 4 * half,
            load<Quad>(from + 16 + group / 2 * 32 + 16 * half) >> group % 2 * 4 & 0x0f0f0f0fu);
    if (!group) row.units[0] = stored_half(from), row.units[1] = -stored_half(from + 2);
  }
};

// `read(lane, first_group, groups, row)` gives a stretch of one of the strip's `count` rows.
template <class Block, class Read>
bool put_rows(const MatrixView& matrix, int strip, int count, const Read& read) {
  using Kind = typename Block::Kind;
  constexpr float kLargestHalf = 65504, kMost = Block::kGroups > 1 ? 127 : kLargestHalf;
  Ints broken{};
  RowLevels rows[kLanes] = {};
  StripLevels levels;
  for (int first = 0; first < matrix.groups; first += kBlockGroups) {
    const int groups = smaller(kBlockGroups, matrix.groups - first);
    for (int lane = 0; lane < count; ++lane) read(lane, first, groups, rows[lane]);
    for (int step = 0; step < groups * kSteps; step += kLanes) {
      FORERUN_UNROLL
      for (int lane = 0; lane < kLanes; ++lane)
        levels.codes[step + lane] = load<Words>(rows[lane].codes + step);
      transpose(levels.codes + step);
    }
    for (int i = 0; i < groups * Kind::kFactors; ++i) {
      for (int lane = 0; lane < kLanes; ++lane) levels.factors[i][lane] = rows[lane].factors[i];
      broken |= ~((levels.factors[i] <= kMost) & (levels.factors[i] >= -kMost - 1));
    }
    for (int i = 0; i < 2; ++i) {
      for (int lane = 0; lane < kLanes; ++lane) levels.units[i][lane] = rows[lane].units[i];
      broken |= ~(magnitude(levels.units[i]) <= kLargestHalf);
    }
    put_groups<Block>(matrix, strip, first, groups, levels);
  }
  return sum_of_lanes(broken) == 0;
}

template <class Block, class Type>
bool copy_blocks(const MatrixView& matrix, int strip, const uint8_t* rows, int count) {
  const size_t row_bytes = size_t(matrix.groups) * Type::kGroupBytes;
  ReadAhead next_strip{reinterpret_cast<uintptr_t>(rows) + kLanes * row_bytes,
                       kBlockGroups * Type::kGroupBytes};
  return put_rows<Block>(matrix, strip, count, [&](int lane, int first, int groups, auto& row) {
    next_strip.step();
    for (int group = 0; group < groups; ++group)
      Type::read(rows + lane * row_bytes + first * Type::kGroupBytes, group, row);
  });
}

template <class Block>
bool copy_levels(const MatrixView& matrix, int strip, const LevelRows& rows, int first_row,
                 int count) {
  using Kind = typename Block::Kind;
  const size_t blocks = (matrix.groups + kBlockGroups - 1) / kBlockGroups;
  return put_rows<Block>(matrix, strip, count, [&](int lane, int first, int groups, auto& row) {
    const size_t index = first_row + lane, place = index * matrix.groups + first;
    __builtin_memcpy(row.codes, rows.codes + place * kGroup, groups * kGroup);
    __builtin_memcpy(row.factors, rows.factors + place * Kind::kFactors,
                     sizeof(float) * groups * Kind::kFactors);
    for (int i = 0; Block::kGroups > 1 && i < Kind::kSpanFactors; ++i)
      row.units[i] = rows.units[(index * blocks + first / kBlockGroups) * Kind::kSpanFactors + i];
  });
}
