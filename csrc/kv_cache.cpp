#include "kv_cache.h"

#include <cstring>

namespace forerun {

namespace {

int padded(int head_dim) { return ceil_div(head_dim, kGroup) * kGroup; }

size_t head_bytes(Format format, int head_dim, bool latent) {
  return size_t((latent ? 0 : head_dim) + padded(head_dim)) * kPageTokens *
         (format == Format::f32 ? 4 : 2);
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
}

}  // namespace

size_t KvCache::page_bytes(Format format, int layers, int heads, int head_dim, bool latent) {
  require(format <= Format::f16, "the cache holds f32 or f16");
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
}

HeadView KvCache::view(int layer, int head) const {
  return {
      memory_.data() + (size_t(layer) * heads_ + head) * head_bytes(format_, head_dim_, latent_),
      page_stride_, head_dim_, padded(head_dim_), latent_ ? 0 : head_dim_};
}

void KvCache::check(const Batch& batch) const {
  require(batch.cache_entries.size() == size_t(batch.tokens), "the batch has no page table");
  for (int page : batch.pages) require(page < pages_, "a page lies outside the cache");
}

void KvCache::store(int layer, const Batch& batch, const float* input, int skipped_heads) {
  const CacheKernels& kernels = cpu_->kernels.cache[static_cast<int>(format_)];
  const size_t stride = size_t(skipped_heads + stored_heads()) * head_dim_;
  // Each key goes to a cache line per dimension, so even one token is worth sharing out.
  cpu_->pool.run(heads_, [&](int head, int) {
    const HeadView place = view(layer, head);
    for (int token = 0; token < batch.tokens; ++token) {
      const float* key = input + token * stride + (skipped_heads + head) * head_dim_;
      kernels.store(place, batch.cache_entries[token], key,
                    key + (stored_heads() - heads_) * head_dim_);
    }
  });
}

void KvCache::attend(int layer, const Batch& batch, const float* qkv, int query_heads, float scale,
                     bool stores, const float* sinks, float* output) {
  if (stores) store(layer, batch, qkv, query_heads);
  const CacheKernels& kernels = cpu_->kernels.cache[static_cast<int>(format_)];
  const size_t input_stride = size_t(query_heads + stores * stored_heads()) * head_dim_;
  const size_t output_stride = size_t(query_heads) * head_dim_;

  struct Share {
    int slot, first_query, queries;
  };
  const int group = query_heads / heads_;
  // Queries that share a task read their keys once, but no thread should be left without a task.
  const int most = std::clamp(batch.tokens * query_heads / cpu_->pool.threads(), 1, kMaxQueries);
  std::vector<Share> shares;
  for (int slot = 0; slot < batch.slots; ++slot) {
    const int queries = (batch.token_starts[slot + 1] - batch.token_starts[slot]) * group;
    for (int first = 0; first < queries; first += most)
      shares.push_back({slot, first, std::min(most, queries - first)});
  }
  const size_t scratch_floats = size_t(2 * kMaxQueries + kPageTokens) * padded(head_dim_);
  cpu_->scratch.reserve(cpu_->pool.threads() * scratch_floats * sizeof(float));
  const int share_count = static_cast<int>(shares.size());
  cpu_->pool.run(heads_ * share_count, [&](int task, int thread) {
    const int head = task / share_count;
    const Share& share = shares[task % share_count];
    const size_t token = batch.token_starts[share.slot], column = size_t(head) * group * head_dim_;
    const int32_t* ancestors = batch.ancestors.data() + token * batch.tree_depth;
    kernels.attend({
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
    });
  });
}

void KvCache::copy(const int32_t* from, const int32_t* to, size_t count) {
  for (size_t i = 0; i < count; ++i)
    require(std::min(from[i], to[i]) >= 0 && std::max(from[i], to[i]) / kPageTokens < pages_,
            "an entry lies outside the cache");
  std::lock_guard lock(cpu_->busy);
  cpu_->pool.run(layers_, [&](int layer, int) {
    for (int head = 0; head < heads_; ++head)
      for (size_t i = 0; i < count; ++i)
        (format_ == Format::f32 ? copy_entry<float> : copy_entry<uint16_t>)(view(layer, head),
                                                                            from[i], to[i]);
  });
}

}  // namespace forerun
