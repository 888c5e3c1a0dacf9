// How a page of the KV cache holds its entries: float, uint16_t for float16, or int8_t.
//
// In int8 each key and each value has a scale of its own, so an entry depends on its token alone.
// Keys have a few channels far larger than the rest, so whole groups of dimensions are mixed first.
#pragma once

static_assert(kPageTokens == kGroup, "scores and values share one kernel, kGroup columns wide");

template <class Entry>
constexpr bool kScaled = sizeof(Entry) == 1;

FORERUN_INLINE Floats load_entry(const float* from) { return load<Floats>(from); }
FORERUN_INLINE Floats load_entry(const uint16_t* from) { return widen(load<Halves>(from)); }
FORERUN_INLINE Floats load_entry(const int8_t* from) { return widen(load<Bytes>(from)); }
FORERUN_INLINE void store_entry(float* to, Floats value) { store(to, value); }
FORERUN_INLINE void store_entry(uint16_t* to, Floats value) {
  store(to, narrow(smaller(splat(65504.0f), larger(splat(-65504.0f), value))));
}
FORERUN_INLINE void store_entry(int8_t* to, Floats value) {
  const Floats bounded = smaller(splat(127.0f), larger(splat(-127.0f), value));
  store(to, __builtin_convertvector(to_integers(bounded), Bytes));
}

template <class Entry>
FORERUN_INLINE Entry* keys_in(const HeadView& head, int page) {
  return reinterpret_cast<Entry*>(head.data + page * head.page_stride);
}

template <class Entry>
FORERUN_INLINE Entry* values_in(const HeadView& head, int page, int dimension) {
  return keys_in<Entry>(head, page) + (head.key_dim + dimension) * kPageTokens;
}

FORERUN_INLINE uint16_t* sizes_in(const HeadView& head, int page, bool of_values) {
  return reinterpret_cast<uint16_t*>(values_in<int8_t>(head, page, head.padded_dim)) +
         (of_values && head.key_dim) * kPageTokens;
}

FORERUN_INLINE Floats scales_from(const uint16_t* sizes) {
  return load_entry(sizes) * (1.0f / 127);
}

// One group of a head's dimensions, turned to the cache's basis, or back from it.
template <class Entry>
FORERUN_INLINE void load_turned(const float* head, int head_dim, int first, Floats* values) {
  load_group(head, head_dim, first / kGroup, values);
  if (kScaled<Entry> && first + kGroup <= head_dim) mix_lanes<kGroup>(values);
}

// Stores the vector's size, and returns the factor that makes levels of it.
FORERUN_INLINE float store_size(const float* head, int head_dim, uint16_t* size) {
  Floats values[kGroupVectors], largest{}, nan{};
  for (int d = 0; d < head_dim; d += kGroup) {
    load_turned<int8_t>(head, head_dim, d, values);
    for (Floats value : values) largest = larger(largest, magnitude(value)), nan += value * 0;
  }
  uint16_t lanes[kLanes];
  store_entry(lanes, splat(larger(0x1p-14f, largest_lane(largest)) + sum_of_lanes(nan)));
  *size = lanes[0];
  return 127 / load_entry(lanes)[0];
}

template <class Entry>
void store_token(const HeadView& head, int entry, const float* key, const float* value) {
  const int page = entry / kPageTokens, token = entry % kPageTokens;
  float key_factor = 1, value_factor = 1;
  if constexpr (kScaled<Entry>) {
    key_factor = store_size(key, head.head_dim, sizes_in(head, page, false) + token);
    value_factor = store_size(value, head.head_dim, sizes_in(head, page, true) + token);
  }
  Entry* keys = keys_in<Entry>(head, page) + token;
  for (int d = 0; d < head.head_dim; d += kGroup) {
    Floats group[kGroupVectors];
    Entry lanes[kGroup], *values = values_in<Entry>(head, page, d) + token * kGroup;
    load_turned<Entry>(key, head.head_dim, d, group);
    for (int v = 0; v < kGroupVectors; ++v) store_entry(lanes + v * kLanes, group[v] * key_factor);
    for (int i = 0; i < smaller(kGroup, head.key_dim - d); ++i)
      keys[(d + i) * kPageTokens] = lanes[i];
    load_turned<Entry>(value, head.head_dim, d, group);
    for (int v = 0; v < kGroupVectors; ++v)
      store_entry(values + v * kLanes, group[v] * value_factor);
  }
}
