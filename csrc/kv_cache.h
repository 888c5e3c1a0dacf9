#pragma once

#include <memory>
#include <span>

#include "cpu.h"
#include "preprocess.h"

namespace forerun {

// Keys and values as [page, layer, head], so that the memory in use is the pages in use.
class KvCache {
 public:
  KvCache(std::shared_ptr<Cpu> cpu, Format format, int layers, int heads, int head_dim, int pages,
          bool latent);

  static size_t page_bytes(Format format, int layers, int heads, int head_dim, bool latent);

  void check(const Batch& batch) const;

  // A row of `input` is `skipped_heads`, its key heads and its value heads.
  void store(int layer, const Batch& batch, const float* input, int skipped_heads);
  // A row of `qkv` is its query heads and, if it `stores`, its key heads and its value heads.
  // `sinks` may be null. The caller holds `cpu->busy` and has checked the batch.
  void attend(int layer, const Batch& batch, const float* qkv, int query_heads, float scale,
              bool stores, const float* sinks, float* output);

  // Copies entry from[i] to entry to[i] in every layer, in the order given.
  void copy(const int32_t* from, const int32_t* to, size_t count);

  // Gives these pages' memory back to the system, until they are written again.
  void release(int first, int end);

  std::span<uint8_t> bytes_of(int page) const {
    require(page >= 0 && page < pages_, "a page lies outside the cache");
    return {memory_.data<uint8_t>() + page * page_stride_, page_stride_};
  }

  const Cpu& cpu() const { return *cpu_; }
  int layers() const { return layers_; }
  int heads() const { return heads_; }
  // The heads that a token gives to be stored. A latent key is also its value.
  int stored_heads() const { return heads_ * (latent_ ? 1 : 2); }
  int head_dim() const { return head_dim_; }

 private:
  HeadView view(int layer, int head) const;
  const CacheKernels& kernels() const;

  std::shared_ptr<Cpu> cpu_;
  Format format_;
  int layers_, heads_, head_dim_, pages_;
  bool latent_;
  size_t page_stride_;
  Region memory_;
};

}  // namespace forerun
