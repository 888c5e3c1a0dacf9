// Moves weights between a checkpoint's rows and a matrix's panels.
#pragma once

// Turns one group of up to kLanes stored rows into one vector for each input, padded with zeros.
template <class Element>
FORERUN_INLINE void transpose_group(const Element* rows, int count, int width, int group,
                                    Element (*columns)[kLanes]) {
  const Element* first = rows + group * kGroup;
  const int inputs = smaller(kGroup, width - group * kGroup);
  if (count == kLanes && inputs == kGroup) {
    for (int lane = 0; lane < kLanes; ++lane) {
      FORERUN_UNROLL
      for (int input = 0; input < kGroup; ++input) columns[input][lane] = first[size_t(lane) * width + input];
    }
    return;
  }
  for (int lane = 0; lane < kLanes; ++lane)
    for (int input = 0; input < kGroup; ++input)
      columns[input][lane] = lane < count && input < inputs ? first[size_t(lane) * width + input] : 0;
}

void read_group(const void* rows, int count, int width, int group, Format source, Floats* values) {
  if (source == Format::f32) {
    float columns[kGroup][kLanes];
    transpose_group(static_cast<const float*>(rows), count, width, group, columns);
    __builtin_memcpy(values, columns, sizeof columns);
    return;
  }
  uint16_t columns[kGroup][kLanes];
  transpose_group(static_cast<const uint16_t*>(rows), count, width, group, columns);
  for (int input = 0; input < kGroup; ++input) {
    const Halves bits = load<Halves>(columns[input]);
    values[input] =
        source == Format::f16 ? widen(bits) : Floats(__builtin_convertvector(bits, Words) << 16);
  }
}

template <class Product>
bool pack_strip(const MatrixView& matrix, int strip, const void* rows, int count, Format source) {
  Ints broken{};
  for (int group = 0; group < matrix.groups; ++group) {
    Floats values[kGroup];
    read_group(rows, count, matrix.inputs, group, source, values);
    for (Floats value : values) broken |= (Words(value) & 0x7f800000u) == 0x7f800000u;
    if (Product::kMixed) mix_vectors<kGroup>(values);
    panel_of<Product>(matrix, strip / 2)[group].put(values, strip % 2);
  }
  return sum_of_lanes(broken) == 0;
}

template <class Product>
void read_column(const MatrixView& matrix, int column, float* weights) {
  const int strip = column / kLanes;
  for (int group = 0; group < matrix.groups; ++group) {
    const auto& block = panel_of<Product>(matrix, strip / 2)[group];
    Floats values[kGroupVectors];
    FORERUN_UNROLL
    for (int input = 0; input < kGroup; ++input)
      values[input / kLanes][input % kLanes] = block.get(input, strip % 2)[column % kLanes];
    if (Product::kMixed) mix_group(values);
    const int start = group * kGroup;
    __builtin_memcpy(weights + start, values, sizeof(float) * smaller(kGroup, matrix.inputs - start));
  }
}
