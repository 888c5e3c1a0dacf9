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
#include "mix.h"
#include "float_product.h"
#include "centres.h"
#if defined(FORERUN_AVX2) || defined(FORERUN_AVX512BW)
#include "narrow_product.h"
constexpr int kLongBlock = kGroup;
#else
#include "wide_product.h"
// Scaling a block's sums takes a fifth of the multipliers' time at 32 inputs. Mixed, 128 that share
// a scale are still closer to the true product than 32 unmixed.
constexpr int kLongBlock = 4 * kGroup;
#endif
#include "matmul.h"
#include "packing.h"
#include "ggml.h"
#include "attention.h"
#include "recurrent.h"

template <class Product, auto CopyStrip = nullptr>
constexpr MatrixKernels kMatrix = {Product::Block::kInputs,
                                   sizeof(typename Product::Block),
                                   sizeof(typename Product::Input),
                                   Product::kTileRows,
                                   pack_strip<Product>,
                                   CopyStrip,
                                   read_column<Product>,
                                   copy_column<Product>,
                                   prepare_row<Product>,
                                   multiply<Product>};

// Levels that come from a file were never mixed.
template <class Block, class Product = IntegerProduct<Block, false>>
constexpr MatrixKernels kStoredMatrix = kMatrix<Product, copy_strip<Product>>;

template <class Entry>
constexpr CacheKernels kCache = {store_token<Entry>, attend<Entry>};

}  // namespace

const Kernels FORERUN_TABLE = {
    kName,
    kLanes,
    {kMatrix<FloatProduct<F32Block>>, kMatrix<FloatProduct<F16Block>>,
     kMatrix<FloatProduct<Bf16Block>>, kMatrix<IntegerProduct<IntegerBlock<8>, true>>,
     kStoredMatrix<IntegerBlock<4>>, kStoredMatrix<IntegerBlock<8>>, kStoredMatrix<CentredBlock>,
     kStoredMatrix<Mxfp4Block>},
    kMatrix<IntegerProduct<IntegerBlock<8, kLongBlock>, true>>,
    expand_q6_k,
    {kCache<float>, kCache<uint16_t>},
    rms_norm,
    geglu,
    rotate_halves,
    rotate_neighbours,
    argmax,
    exponentials,
    gate,
    soft_cap,
    convolve,
    prepare_delta_row,
    delta_rule,
};

}  // namespace forerun
