// Kernels over one row. A row's tail goes through the same vector code as its body.
#pragma once

constexpr float kInfinity = __builtin_inff();

// Within 2 ulp. Gives exactly 0 below -80, so that no subnormal slows the sums that follow.
FORERUN_INLINE Floats exponential(Floats x) {
  const Floats bounded = smaller(splat(87.0f), larger(splat(-81.0f), x));
  const Floats shifted = bounded * 1.44269504f + kRounder, twos = shifted - kRounder;
  Floats rest = multiply_add(twos, splat(-0.693145752f), bounded);  // ln 2 in two parts
  rest = multiply_add(twos, splat(-1.42860677e-6f), rest);
  Floats series = splat(1.0f / 5040);
  constexpr float kTaylor[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
  FORERUN_UNROLL
  for (float term : kTaylor) series = multiply_add(series, rest, splat(term));
  const Floats result = series * Floats((Words(shifted) + 127u) << 23);
  return x < -80.0f ? Floats{} : result;
}

FORERUN_INLINE Floats sigmoid(Floats x) { return 1.0f / (1.0f + exponential(-x)); }
FORERUN_INLINE Floats silu(Floats x) { return x / (1.0f + exponential(-x)); }

void gate(const float* input, const float* gates, bool one_gate, Activation activation, int width,
          float* output) {
  for (int i = 0; i < width; i += kLanes) {
    const int left = width - i;
    Floats factor = one_gate ? splat(*gates) : load_some(gates + i, left);
    if (activation == Activation::sigmoid) factor = sigmoid(factor);
    if (activation == Activation::silu) factor = silu(factor);
    store_some(output + i, load_some(input + i, left) * factor, left);
  }
}

// GELU's tanh form, since (1 + tanh(z)) / 2 is the sigmoid of 2z.
FORERUN_INLINE Floats gelu(Floats x) {
  return x / (1.0f + exponential(-1.59576912f * (x + 0.044715f * x * x * x)));
}

FORERUN_INLINE Floats combine(const Glu& glu, Floats gate, Floats up) {
  if (glu.kind != Glu::clamped) return (glu.kind == Glu::silu ? silu(gate) : gelu(gate)) * up;
  const Floats limit = splat(glu.limit);
  gate = smaller(limit, gate);
  return gate * sigmoid(gate * glu.alpha) * (larger(-limit, smaller(limit, up)) + 1.0f);
}

void soft_cap(const float* input, float cap, int width, float* output) {
  for (int i = 0; i < width; i += kLanes) {
    const Floats e = exponential(load_some(input + i, width - i) * (2 / cap));
    store_some(output + i, (e - 1.0f) / (e + 1.0f) * cap, width - i);
  }
}

void geglu(const float* input, int width, float* output) {
  for (int i = 0; i < width; i += kLanes) {
    const int left = width - i;
    store_some(output + i, gelu(load_some(input + i, left)) * load_some(input + width + i, left),
               left);
  }
}

void rms_norm(const float* input, const float* weight, float epsilon, int width, float* output) {
  Floats squares{};
  for (int i = 0; i < width; i += kLanes) {
    const Floats x = load_some(input + i, width - i);
    squares = multiply_add(x, x, squares);
    __builtin_prefetch(weight + i);  // which a whole pass has pushed out of every cache
  }
  const float scale = 1.0f / __builtin_sqrtf(sum_of_lanes(squares) / width + epsilon);
  for (int i = 0; i < width; i += kLanes) {
    const int left = width - i;
    store_some(output + i, load_some(input + i, left) * scale * load_some(weight + i, left), left);
  }
}

void rotate_halves(float* head, const float* turn, int half) {
  for (int i = 0; i < half; i += kLanes) {
    const int left = half - i;
    const Floats x = load_some(head + i, left), y = load_some(head + half + i, left);
    const Floats cosine = load_some(turn + i, left), sine = load_some(turn + half + i, left);
    store_some(head + i, x * cosine - y * sine, left);
    store_some(head + half + i, y * cosine + x * sine, left);
  }
}

void rotate_neighbours(float* head, const float* turn, int pairs) {
  for (int i = 0; i < pairs; ++i) {
    const float x = head[2 * i], y = head[2 * i + 1], cosine = turn[i], sine = turn[pairs + i];
    head[2 * i] = x * cosine - y * sine;
    head[2 * i + 1] = y * cosine + x * sine;
  }
}

// The lowest index of the largest value. NaNs are passed over.
int argmax(const float* values, int count) {
  constexpr int kStretch = 32 * kLanes;
  float best = -kInfinity;
  int best_stretch = 0;
  for (int start = 0; start < count; start += kStretch) {
    Floats top = splat(-kInfinity);
    for (int i = start; i < smaller(count, start + kStretch); i += kLanes)
      top = larger(load_some(values + i, count - i, -kInfinity), top);
    if (const float found = largest_lane(top); found > best) best = found, best_stretch = start;
  }
  for (int i = best_stretch; i < count; ++i)
    if (values[i] == best) return i;
  return 0;
}

int skip_below(const float* values, int count, float floor) {
  const auto reaches = [&](int start, int length) {
    Floats top = splat(-kInfinity);
    for (int i = 0; i < length; i += kLanes) top = larger(load<Floats>(values + start + i), top);
    return largest_lane(top) >= floor;
  };
  int start = 0;
  while (start + 8 * kGroup <= count && !reaches(start, 8 * kGroup)) start += 8 * kGroup;
  while (start + kGroup <= count && !reaches(start, kGroup)) start += kGroup;
  return start;
}

double exponentials(const float* values, int count, float shift, float scale, float* output) {
  constexpr int kStretch = 32 * kLanes;  // short enough for float sums to keep their precision
  double total = 0;
  for (int start = 0; start < count; start += kStretch) {
    Floats sum{};
    for (int i = start; i < smaller(count, start + kStretch); i += kLanes) {
      const Floats weight =
          exponential((load_some(values + i, count - i, -kInfinity) - shift) * scale);
      store_some(output + i, weight, count - i);
      sum += weight;
    }
    total += sum_of_lanes(sum);
  }
  return total;
}
