// Moves weights between a checkpoint's rows and a matrix's panels.
#pragma once

FORERUN_INLINE void transpose(Words* square) {
  FORERUN_UNROLL
  for (int distance = 1; distance < kLanes; distance *= 2) {
    const Ints upper = (lane_numbers() & distance) != 0;
    FORERUN_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      if (i & distance) continue;
      const Words a = square[i], b = square[i + distance];
      square[i] = upper ? exchange(b, distance) : a;
      square[i + distance] = upper ? b : exchange(a, distance);
    }
  }
}

// Turns one group of kLanes stored rows into one vector for each input.
template <Format Source>
void read_whole_group(const char* rows, size_t row_bytes, Floats* values) {
  constexpr int kSize = Source == Format::f32 ? 4 : 2;
  for (int input = 0; input < kGroup; input += sizeof(Words) / kSize) {
    Words square[kLanes];
    FORERUN_UNROLL
    for (int lane = 0; lane < kLanes; ++lane)
      square[lane] = load<Words>(rows + lane * row_bytes + input * kSize);
    transpose(square);
    FORERUN_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      if constexpr (Source == Format::f32) {
        values[input + i] = Floats(square[i]);
      } else if constexpr (Source == Format::bf16) {
        values[input + 2 * i] = Floats(square[i] << 16);
        values[input + 2 * i + 1] = Floats(square[i] & 0xffff0000u);
      } else {
        values[input + 2 * i] = widen(__builtin_convertvector(square[i], Halves));
        values[input + 2 * i + 1] = widen(__builtin_convertvector(square[i] >> 16, Halves));
      }
    }
  }
}

// The same where the rows or their inputs may run out, which pads them with zeros.
void read_group(const char* rows, int count, int width, int group, Format source, Floats* values) {
  const auto read = source == Format::f32   ? read_whole_group<Format::f32>
                    : source == Format::f16 ? read_whole_group<Format::f16>
                                            : read_whole_group<Format::bf16>;
  const size_t size = source == Format::f32 ? 4 : 2;
  const int inputs = smaller(kGroup, width - group * kGroup);
  rows += group * kGroup * size;
  if (count == kLanes && inputs == kGroup) return read(rows, width * size, values);
  char padded[kLanes * kGroup * 4] = {};
  for (int lane = 0; lane < count; ++lane)
    __builtin_memcpy(padded + lane * kGroup * size, rows + lane * (width * size), inputs * size);
  read(padded, kGroup * size, values);
}

template <class Block>
void put_groups(const MatrixView& matrix, int strip, int first, int groups,
                const StripLevels& levels) {
  for (int group = 0; group < groups; ++group)
    panel_of<Block>(matrix, strip / 2)[(first + group) / Block::kGroups].put(levels, group,
                                                                             strip % 2);
}

template <class Block, class Product>
bool pack_strip(const MatrixView& matrix, int strip, const void* rows, int count, Format source,
                [[maybe_unused]] Fitting fitting) {
  constexpr int kExponent = 0x7f800000;  // all set, in a float that is not finite
  Ints exponents{};
  // The rows are read side by side, which the processor's own prefetching follows badly.
  const int size = source == Format::f32 ? 4 : 2;
  ReadAhead next_strip{reinterpret_cast<uintptr_t>(rows) + size_t(kLanes) * matrix.inputs * size,
                       kLanes * kGroup * size};
  constexpr int kInputs = Block::kInputs, kParts = kInputs / kGroup;
  for (int first = 0; first < matrix.groups; first += Block::kGroups) {
    const int groups = smaller(Block::kGroups, matrix.groups - first);
    Floats values[kInputs * Block::kGroups];
    for (int part = 0; part < groups * kParts; ++part) {
      next_strip.step();
      read_group(static_cast<const char*>(rows), count, matrix.inputs, first * kParts + part,
                 source, values + part * kGroup);
    }
    for (int i = 0; i < groups * kInputs; ++i)
      exponents = larger(exponents, Ints(values[i]) & kExponent);
    if (Product::kMixed) mix_block<kInputs>(values);
    if constexpr (HasLevels<Block>) {
      StripLevels levels;
      Floats least{};
      if constexpr (requires { Product::kWeightLength; }) least = Product::least_scale(values);
      quantize<Block>(values, groups, fitting, first * kInputs, least, levels);
      put_groups<Block>(matrix, strip, first, groups, levels);
    } else {
      panel_of<Block>(matrix, strip / 2)[first].put(values, strip % 2);
    }
  }
  return sum_of_lanes(exponents == kExponent) == 0;
}

template <class Block, bool Mixed>
void read_column(const MatrixView& matrix, int column, float* weights) {
  constexpr int kInputs = Block::kInputs;
  const int strip = column / kLanes;
  for (int group = 0; group < matrix.groups; ++group) {
    const Block& block = panel_of<Block>(matrix, strip / 2)[group / Block::kGroups];
    Floats values[kInputs / kLanes];
    FORERUN_UNROLL
    for (int input = 0; input < kInputs; ++input)
      values[input / kLanes][input % kLanes] =
          weight_of(block, group % Block::kGroups, input, strip % 2)[column % kLanes];
    if (Mixed) mix_lanes<kInputs>(values);
    const int start = group * kInputs;
    __builtin_memcpy(weights + start, values,
                     sizeof(float) * smaller(kInputs, matrix.inputs - start));
  }
}

template <class Block>
void copy_column(const MatrixView& from, int column, const MatrixView& to, int place) {
  const Block* source = panel_of<Block>(from, column / (2 * kLanes));
  Block* target = panel_of<Block>(to, place / (2 * kLanes));
  for (int group = 0; group < from.groups; ++group) {
    const int block = group / Block::kGroups;
    if constexpr (Block::kGroups > 1)
      target[block].copy(group % Block::kGroups, Column(place), source[block], Column(column));
    else
      target[block].copy(Column(place), source[block], Column(column));
  }
}
