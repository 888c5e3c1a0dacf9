#include "kv_cache.h"

#include <cstring>
#include <optional>

namespace forerun {

namespace {

int padded(int head_dim) { return ceil_div(head_dim, kGroup) * kGroup; }

size_t head_bytes(Format format, int head_dim, bool latent) {
  const size_t entries = size_t((latent ? 0 : head_dim) + padded(head_dim)) * kPageTokens;
  if (format != Format::int8) return entries * (format == Format::f32 ? 4 : 2);
  return entries + (latent ? 1 : 2) * kPageTokens * sizeof(uint16_t);
}

template <class Entry>
void copy_entry(const HeadView& head, int from, int to) {
  const auto page = [&](int entry) {
    return reinterpret_cast<Entry*>(head.data + entry / kPageTokens * head.page_stride);
  };
  const Entry* source = page(from);
  Entry* target = page(to);
  from %= kPageTokens, to %= kPageTokens;
  for (int d = 0; d < head.key_dim; ++d)
    target[d * kPageTokens + to] = source[d * kPageTokens + from];
  for (int d = 0; d < head.padded_dim; d += kGroup) {
    const int values = (head.key_dim + d) * kPageTokens;
    std::memmove(target + values + to * kGroup, source + values + from * kGroup,
                 kGroup * sizeof(Entry));
  }
  for (int plane = 0; sizeof(Entry) == 1 && plane < (head.key_dim ? 2 : 1); ++plane) {
    const int sizes = (head.key_dim + head.padded_dim + 2 * plane) * kPageTokens;
    std::memmove(target + sizes + 2 * to, source + sizes + 2 * from, 2);
  }
}

// Some of a slot's queries over some spans, for any one head.
struct Share {
  int slot, first_query, queries, first_span, end_span;
  std::optional<size_t> first_partial;
  int span_partials = 0;

  // Reading a key takes about as long as four queries' arithmetic.
  int64_t cost() const { return int64_t{queries + 4} * (end_span - first_span); }
};

struct AttentionPlan {
  std::vector<Share> shares, tasks, merges;
  size_t partials = 0;
};

// Queries that share a task read their keys once, but no thread should be left without a task. So
// short contexts are divided by query, and long ones by span.
const AttentionPlan& plan_attention(const Batch& batch, int heads, int group, int threads) {
  constexpr int kFewQueries = 32;  // more would take too much memory for their partial results
  const auto fair_share = [&](int64_t parts, int64_t most) {
    return static_cast<int>(
        std::clamp<int64_t>(parts * batch.tokens * heads * group / threads, 1, most));
  };
  const int fair = fair_share(1, kMaxQueries);
  thread_local AttentionPlan plan;  // kept, since other threads would wait for the allocator
  std::vector<Share>& shares = plan.shares;
  shares.clear(), plan.tasks.clear(), plan.merges.clear(), plan.partials = 0;
  int64_t total = 0;
  for (int slot = 0; slot < batch.slots; ++slot) {
    const int token = batch.token_starts[slot];
    const int queries = (batch.token_starts[slot + 1] - token) * group;
    const int spans = ceil_div(batch.cached[slot], kSpanTokens);
    const int most = spans > 2 ? std::max(fair, fair_share(spans, kFewQueries)) : fair;
    // Few queries are divided evenly, and many fill whole tiles.
    const int each =
        queries && most < kMaxQueries ? ceil_div(queries, ceil_div(queries, most)) : most;
    for (int first = 0; first < queries; first += each) {
      const int count = std::min(each, queries - first);
      int start = batch.stored[slot], end = 0;
      for (int row = token + first / group; row <= token + (first + count - 1) / group; ++row) {
        start = std::min(start, batch.mask_offsets[2 * row]);
        end = std::max(end, batch.mask_offsets[2 * row + 1]);
      }
      shares.push_back({slot, first, count, start / kSpanTokens, ceil_div(end, kSpanTokens), {}});
      total += heads * shares.back().cost();
    }
  }
  for (Share& share : shares) {
    const int spans = share.end_span - share.first_span;
    const int64_t wanted =
        ceil_div<int64_t>(share.cost() * 4 * threads, std::max<int64_t>(total, 1));
    const int pieces = static_cast<int>(std::min<int64_t>(wanted, spans));
    if (threads == 1 || pieces <= 1 || share.queries > kFewQueries) {
      plan.tasks.push_back(share);
      continue;
    }
    share.span_partials = share.queries;
    for (int query = 0; query < share.queries; ++query) {
      Share& merge = plan.merges.emplace_back(share);
      merge.first_query += query, merge.queries = 1, merge.first_partial = plan.partials + query;
    }
    for (int64_t piece = 0; piece < pieces; ++piece) {
      Share& task = plan.tasks.emplace_back(share);
      task.first_span = share.first_span + static_cast<int>(spans * piece / pieces);
      task.end_span = share.first_span + static_cast<int>(spans * (piece + 1) / pieces);
      task.first_partial = plan.partials;
      plan.partials += size_t(task.end_span - task.first_span) * share.queries;
    }
  }
  return plan;
}

}  // namespace

size_t KvCache::page_bytes(Format format, int layers, int heads, int head_dim, bool latent) {
  require(format <= Format::f16 || format == Format::int8, "the cache holds f32, f16 or int8");
  require(layers > 0 && layers <= 4096 && heads > 0 && heads <= 1024 && head_dim > 0 &&
              head_dim <= 4096,
          "the cache's shape is out of range");
  // An odd count of heads keeps one head's pages out of each other's sets in the processor's
  // caches.
  return (size_t(layers) * heads | !latent) * head_bytes(format, head_dim, latent);
}

KvCache::KvCache(std::shared_ptr<Cpu> cpu, Format format, int layers, int heads, int head_dim,
                 int pages, bool latent)
    : cpu_(std::move(cpu)),
      format_(format),
      layers_(layers),
      heads_(heads),
      head_dim_(head_dim),
      pages_(pages),
      latent_(latent),
      page_stride_(page_bytes(format, layers, heads, head_dim, latent)) {
  require(pages > 0 && size_t(pages) <= (size_t{1} << 46) / page_stride_,
          "the cache's page count is out of range");
  memory_.reserve(page_stride_ * pages);
  interleave(cpu_->pool.seats(), memory_.data(), page_stride_ * pages);
}

const CacheKernels& KvCache::kernels() const {
  return cpu_->kernels.cache[std::min(static_cast<int>(format_), 2)];
}

HeadView KvCache::view(int layer, int head) const {
  const size_t bytes = head_bytes(format_, head_dim_, latent_);
  return {memory_.data() + (size_t(layer) * heads_ + head) * bytes,
          page_stride_,
          bytes,
          head_dim_,
          padded(head_dim_),
          latent_ ? 0 : head_dim_};
}

void KvCache::check(const Batch& batch) const {
  require(batch.cache_entries.size() == size_t(batch.tokens), "the batch has no page table");
  for (int page : batch.pages) require(page < pages_, "a page lies outside the cache");
}

void KvCache::store(int layer, const Batch& batch, const float* input, int skipped_heads) {
  const size_t stride = size_t(skipped_heads + stored_heads()) * head_dim_;
  // Each key goes to a cache line per dimension, so even one token is worth sharing out.
  const int runs = ceil_div(batch.tokens, kPageTokens);
  cpu_->pool.run(heads_ * runs, [&](int task, int) {
    const int head = task / runs, first = task % runs * kPageTokens;
    const HeadView place = view(layer, head);
    for (int token = first; token < std::min(batch.tokens, first + kPageTokens); ++token) {
      const float* key = input + token * stride + (skipped_heads + head) * head_dim_;
      for (int d = 0; d < head_dim_; d += 16)  // rows lie too far apart to be foreseen
        for (int value : {0, (stored_heads() - heads_) * head_dim_})
          __builtin_prefetch(
              reinterpret_cast<const void*>(uintptr_t(key + value + d) + 4 * stride * sizeof *key));
      kernels().store(place, batch.cache_entries[token], key,
                      key + (stored_heads() - heads_) * head_dim_);
    }
  });
}

void KvCache::attend(int layer, const Batch& batch, const float* qkv, int query_heads, float scale,
                     bool stores, const float* sinks, float* output) {
  if (stores) store(layer, batch, qkv, query_heads);
  const size_t input_stride = size_t(query_heads + stores * stored_heads()) * head_dim_;
  const size_t output_stride = size_t(query_heads) * head_dim_;
  const int group = query_heads / heads_, threads = cpu_->pool.threads();
  const AttentionPlan& plan = plan_attention(batch, heads_, group, threads);
  const size_t scratch_floats = size_t(3 * kMaxQueries + kPageTokens) * padded(head_dim_);
  const size_t partial_floats = padded(head_dim_) + 2;
  cpu_->scratch.reserve((threads * scratch_floats + heads_ * plan.partials * partial_floats) *
                        sizeof(float));
  float* partials = cpu_->scratch.data<float>() + threads * scratch_floats;

  const auto run = [&](const std::vector<Share>& shares, auto kernel) {
    const int count = static_cast<int>(shares.size());
    // A slot's shares read the same entries, so they follow each other. With one each, its heads
    // do.
    const bool by_slot = count == batch.slots;
    cpu_->pool.run(heads_ * count, [&](int task, int thread) {
      const int head = by_slot ? task % heads_ : task / count;
      const Share& share = shares[by_slot ? task / heads_ : task % count];
      const size_t token = batch.token_starts[share.slot],
                   column = size_t(head) * group * head_dim_;
      const int32_t* ancestors = batch.ancestors.data() + token * batch.tree_depth;
      kernel({
          .head = view(layer, head),
          .pages = batch.pages.data() + size_t(share.slot) * batch.page_columns,
          .cached = batch.cached[share.slot],
          .stored = batch.stored[share.slot],
          .first_query = share.first_query,
          .queries = share.queries,
          .group = group,
          .input = qkv + token * input_stride + column,
          .input_stride = input_stride,
          .output = output + token * output_stride + column,
          .output_stride = output_stride,
          .mask_offsets = batch.mask_offsets.data() + 2 * token,
          .ancestors = batch.tree_depth && ancestors[0] == 0 ? ancestors : nullptr,
          .tree_depth = batch.tree_depth,
          .scale = scale,
          .sinks = sinks ? sinks + head * group : nullptr,
          .scratch = cpu_->scratch.data<float>() + thread * scratch_floats,
          .first_span = share.first_span,
          .end_span = share.end_span,
          .span_stride = share.span_partials * partial_floats,
          .partials =
              share.first_partial
                  ? partials + (head * plan.partials + *share.first_partial) * partial_floats
                  : nullptr,
      });
    });
  };
  run(plan.tasks, kernels().attend);
  run(plan.merges, kernels().merge);
}

void KvCache::release(int first, int end) {
  require(first >= 0 && first <= end && end <= pages_, "a page lies outside the cache");
  std::lock_guard lock(cpu_->busy);
  memory_.discard(first * page_stride_, end * page_stride_);
}

void KvCache::copy(const int32_t* from, const int32_t* to, size_t count) {
  for (size_t i = 0; i < count; ++i)
    require(std::min(from[i], to[i]) >= 0 && std::max(from[i], to[i]) / kPageTokens < pages_,
            "an entry lies outside the cache");
  std::lock_guard lock(cpu_->busy);
  const auto copy_one = format_ == Format::f32   ? copy_entry<float>
                        : format_ == Format::f16 ? copy_entry<uint16_t>
                                                 : copy_entry<int8_t>;
  cpu_->pool.run(layers_, [&](int layer, int) {
    for (int head = 0; head < heads_; ++head)
      for (size_t i = 0; i < count; ++i) copy_one(view(layer, head), from[i], to[i]);
  });
}

}  // namespace forerun
