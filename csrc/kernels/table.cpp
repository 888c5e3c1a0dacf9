// Compiled once for each instruction set. Everything has internal linkage but the table.
#include <type_traits>

#include "../kernels.h"

#if defined(FORERUN_EMULATED)
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>
#include <simde/x86/fma.h>
#elif defined(FORERUN_AVX2) || defined(FORERUN_AVX512BW) || defined(FORERUN_AVX512)
#include <immintrin.h>
#elif defined(FORERUN_NEON)
#include <arm_neon.h>
#endif

namespace forerun {
namespace {

#if defined(FORERUN_AVX512)
#define FORERUN_TABLE forerun_avx512_kernels
constexpr char kName[] = "avx512";
#include "../simd/avx512.h"
#elif defined(FORERUN_AVX512BW)
#define FORERUN_TABLE forerun_avx512bw_kernels
constexpr char kName[] = "avx512bw";
#include "../simd/avx512.h"
#elif defined(FORERUN_NEON)
#define FORERUN_TABLE forerun_neon_kernels
constexpr char kName[] = "neon";
#include "../simd/neon.h"
#elif defined(FORERUN_AVX2)
#define FORERUN_TABLE forerun_avx2_kernels
constexpr char kName[] = "avx2";
#include "../simd/avx2.h"
#else
#define FORERUN_TABLE forerun_portable_kernels
constexpr char kName[] = "portable";
#include "../simd/portable.h"
#endif

// Each of these builds on those before it.
#include "elementwise.h"
#include "tiles.h"
#include "weights.h"
#include "levels.h"
#include "quantize.h"
#include "mix.h"
#include "float_product.h"
#include "offsets.h"
#if defined(FORERUN_AVX2) || defined(FORERUN_AVX512BW)
#include "narrow_product.h"
#include "bounded_product.h"
template <class Kind>
using Int8Product =
    std::conditional_t<Kind::kInputs == kGroup, IntegerProduct<Kind>, BoundedProduct<Kind>>;
#else
#include "wide_product.h"
template <class Kind>
using Int8Product = IntegerProduct<Kind, true>;
#endif
#include "matmul.h"
#include "packing.h"
#include "stored_levels.h"
#include "cache_entries.h"
#include "attention.h"
#include "recurrent.h"

template <class Block>
concept OnlyStored = std::is_same_v<typename Block::Grid, Mxfp4Grid> ||
                     std::is_same_v<typename Block::Grid, Iq4Grid>;

template <class Block, class Product>
constexpr MatrixKernels matrix_kernels() {
  MatrixKernels kernels{};
  kernels.group_inputs = Block::kInputs;
  kernels.input_group_bytes = sizeof(typename Product::Input);
  kernels.tile_rows = Product::kTileRows, kernels.tile_panels = Product::kPanels;
  kernels.scales_rows = Product::kScalesRows;
  kernels.panel_bytes = panel_bytes<Block>;
  if constexpr (!OnlyStored<Block>) kernels.pack_strip = pack_strip<Block, Product>;
  kernels.read_column = read_column<Block, Product::kMixed>;
  kernels.copy_column = copy_column<Block>;
  kernels.prepare_row = prepare_row<Product>;
  kernels.multiply = multiply<Product, Block>;
  return kernels;
}

template <int Inputs, class Block = PlainBlock<EvenGrid<8>, false, Inputs>>
constexpr MatrixKernels kInt8 = matrix_kernels<Block, Int8Product<typename Block::Kind>>();

// One that can take levels from a file, which were never mixed.
template <class Block, class GgufType = void>
constexpr MatrixKernels layout() {
  using Kind = typename Block::Kind;
  MatrixKernels kernels = matrix_kernels<Block, IntegerProduct<Kind>>();
  kernels.copy_levels = copy_levels<Block>;
  kernels.spans = Kind::kSpans, kernels.span_factors = Kind::kSpanFactors;
  kernels.has_units = Block::kGroups > 1;
  if constexpr (!std::is_void_v<GgufType>) {
    kernels.copy_blocks = copy_blocks<Block, GgufType>;
    kernels.stored_group_bytes = GgufType::kGroupBytes;
  }
  return kernels;
}

template <class Entry>
constexpr CacheKernels kCache = {store_token<Entry>, attend<Entry>, merge<Entry>};

}  // namespace

const Kernels FORERUN_TABLE = {
    kName,
    kLanes,
    {
        matrix_kernels<F32Block, FloatProduct>(),
        matrix_kernels<F16Block, FloatProduct>(),
        matrix_kernels<Bf16Block, FloatProduct>(),
        kInt8<kGroup>,
        layout<PlainBlock<EvenGrid<4>>, Q4_0>(),
        layout<PlainBlock<EvenGrid<8>>, Q8_0>(),
        layout<SuperBlock<EvenGrid<4, 0>, true>, Q4_K>(),
        layout<PlainBlock<Mxfp4Grid>, Mxfp4>(),
        layout<PlainBlock<EvenGrid<4, 0>, true>>(),      // q4_1
        layout<PlainBlock<EvenGrid<5>>>(),               // q5_0
        layout<PlainBlock<EvenGrid<5, 0>, true>>(),      // q5_1
        layout<PlainBlock<Iq4Grid>>(),                   // iq4_nl
        layout<SuperBlock<Iq4Grid>>(),                   // iq4_xs
        layout<SuperBlock<EvenGrid<4, 0>, true, 16>>(),  // q2_k
        layout<SuperBlock<EvenGrid<5, 0>, true>>(),      // q5_k
        layout<SuperBlock<EvenGrid<6>, false, 16>>(),    // q6_k
        layout<SuperBlock<UnevenGrid>>(),                // fit4
        layout<SuperBlock<EvenGrid<6>>>(),               // fit6
    },
    // Scaling a block's sums takes a fifth of the multipliers' time at 32 inputs. Mixed, 256 that
    // share a scale are still closer to the true product than 32 unmixed.
    {kInt8<8 * kGroup>, kInt8<4 * kGroup>},
    {kCache<float>, kCache<uint16_t>, kCache<int8_t>},
    rms_norm,
    geglu,
    rotate_halves,
    rotate_neighbours,
    argmax,
    skip_below,
    exponentials,
    gate,
    soft_cap,
    convolve,
    prepare_delta_row,
    delta_rule,
};

}  // namespace forerun
