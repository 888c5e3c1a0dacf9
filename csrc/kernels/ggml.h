// Reads GGUF's quantized rows: into panels, level for level, where a format holds their type.
#pragma once

using Quad = uint32_t __attribute__((vector_size(16)));

// One group of one stored row: weight = (level - zero) * scale + centre. Its reader also writes
// `levels`, a byte for each input.
struct StoredGroup {
  float scale, centre;
};

FORERUN_INLINE float stored_half(const uint8_t* from) {
  return widen(load<uint16_t>(from) + Halves{})[0];
}

// 34 bytes: the scale, and signed levels.
FORERUN_INLINE StoredGroup read_q8_0(const uint8_t* row, int group, uint32_t* levels) {
  const uint8_t* block = row + size_t(group) * 34;
  for (int half = 0; half < 2; ++half)
    store(levels + 4 * half, load<Quad>(block + 2 + 16 * half) ^ 0x80808080u);
  return {stored_half(block), 0};
}

// 18 bytes: the scale, and levels whose low nibbles are the first half of the group.
FORERUN_INLINE StoredGroup read_q4_0(const uint8_t* row, int group, uint32_t* levels) {
  const uint8_t* block = row + size_t(group) * 18;
  for (int half = 0; half < 2; ++half)
    store(levels + 4 * half, load<Quad>(block + 2) >> half * 4 & 0x0f0f0f0fu);
  return {stored_half(block), 0};
}

// 17 bytes: an exponent, and codes in Q4_0's order.
FORERUN_INLINE StoredGroup read_mxfp4(const uint8_t* row, int group, uint32_t* levels) {
  const uint8_t* block = row + size_t(group) * 17;
  for (int half = 0; half < 2; ++half)
    store(levels + 4 * half, load<Quad>(block + 1) >> half * 4 & 0x0f0f0f0fu);
  return {Floats(splat(uint32_t{block[0]} << 23))[0] / 2, 0};
}

// 144 bytes for eight groups: a unit for scales and one for minimums, six bits of each for every
// group, and levels that two groups share by nibble. weight = level * scale - minimum.
FORERUN_INLINE StoredGroup read_q4_k(const uint8_t* row, int group, uint32_t* levels) {
  const uint8_t* block = row + size_t(group / 8) * 144;
  const int part = group % 8;
  const uint8_t* sixes = block + 4 + part % 4;
  const int units = part < 4 ? sixes[0] & 63 : (sixes[8] & 15) | sixes[0] >> 6 << 4;
  const int minimum = part < 4 ? sixes[4] & 63 : sixes[8] >> 4 | sixes[4] >> 6 << 4;
  for (int half = 0; half < 2; ++half)
    store(levels + 4 * half,
          load<Quad>(block + 16 + part / 2 * 32 + 16 * half) >> part % 2 * 4 & 0x0f0f0f0fu);
  const float scale = stored_half(block) * units;
  return {scale, 8 * scale - stored_half(block + 2) * minimum};
}

template <class Product>
bool copy_strip(const MatrixView& matrix, int strip, const void* rows, int count,
                size_t row_bytes) {
  using Block = typename Product::Block;
  constexpr auto read = Block::kBits == 8  ? read_q8_0
                        : Block::kCentred  ? read_q4_k
                        : Block::kTop > 15 ? read_mxfp4
                                           : read_q4_0;
  constexpr int kTogether = 4;  // groups, whose levels fill whole vectors of any width
  ReadAhead next_strip{reinterpret_cast<uintptr_t>(rows) + kLanes * row_bytes,
                       int(kLanes * row_bytes / matrix.groups)};
  Ints broken{};
  uint32_t by_row[kLanes][kTogether * kSteps] = {};
  float scales[kTogether][kLanes] = {}, centres[kTogether][kLanes] = {};
  for (int first = 0; first < matrix.groups; first += kTogether) {
    const int groups = smaller(kTogether, matrix.groups - first);
    for (int lane = 0; lane < count; ++lane) {
      const uint8_t* row = static_cast<const uint8_t*>(rows) + lane * row_bytes;
      for (int i = 0; i < groups; ++i) {
        const StoredGroup stored = read(row, first + i, by_row[lane] + i * kSteps);
        scales[i][lane] = stored.scale, centres[i][lane] = stored.centre;
      }
    }
    Words levels[kTogether * kSteps];
    for (int step = 0; step < kTogether * kSteps; step += kLanes) {
      FORERUN_UNROLL
      for (int lane = 0; lane < kLanes; ++lane)
        levels[step + lane] = load<Words>(by_row[lane] + step);
      transpose(levels + step);
    }
    for (int i = 0; i < groups; ++i) {
      next_strip.step();
      const Floats scale = load<Floats>(scales[i]), centre = load<Floats>(centres[i]);
      broken |= ~((magnitude(scale) <= 65504.0f) & (magnitude(centre) <= 65504.0f));
      panel_of<Product>(matrix, strip / 2)[first + i].put_levels(levels + i * kSteps, scale, centre,
                                                                 strip % 2);
    }
  }
  return sum_of_lanes(broken) == 0;
}

// No format holds Q6_K, but most four-bit files have some. It is 210 bytes for 256 weights: their
// low nibbles, their high pairs of bits, a signed scale for every 16, and the scales' unit.
void expand_q6_k(const uint8_t* block, size_t count, float* weights) {
  for (; count; --count, block += 210, weights += 256) {
    int8_t levels[256];
    for (int part = 0; part < 8; ++part) {
      const uint8_t* low = block + part / 4 * 64 + part % 2 * 32;
      const uint8_t* high = block + 128 + part / 4 * 32;
      for (int i = 0; i < 32; i += 16) {
        const Quad word = (load<Quad>(low + i) >> part % 4 / 2 * 4 & 0x0f0f0f0fu) |
                          (load<Quad>(high + i) >> part % 4 * 2 & 0x03030303u) << 4;
        store(levels + part * 32 + i, word);
      }
    }
    const float unit = stored_half(block + 208);
    for (int i = 0; i < 256; i += kLanes) {
      const Ints level = __builtin_convertvector(load<Bytes>(levels + i), Ints) - 32;
      store(weights + i, to_floats(Words(level)) * (unit * int8_t(block[192 + i / 16])));
    }
  }
}
