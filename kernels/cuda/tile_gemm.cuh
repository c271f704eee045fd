// logits = rows weight^T in bf16 or int8 on Hopper, by CUTLASS, with an epilogue of ours that is
// handed the logits in float32 while they are still in registers.

#ifndef LOSSD_KERNELS_CUDA_TILE_GEMM_CUH_
#define LOSSD_KERNELS_CUDA_TILE_GEMM_CUH_

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <type_traits>

// CUTLASS asks the driver's library for its version. Linking that would keep the server from
// starting on a machine without a GPU.
#define cuDriverGetVersion(version) static_cast<CUresult>(cudaDriverGetVersion(version))

#include "cutlass/cutlass.h"
// The kernel's header must come after those of its parts.
#include "cutlass/epilogue/collective/collective_epilogue.hpp"
#include "cutlass/gemm/collective/collective_builder.hpp"
#include "cutlass/gemm/kernel/gemm_universal.hpp"
#include "lossd/kernels/cuda/gate.cuh"
#include "lossd/kernels/cuda/row_fragment.cuh"
#include "lossd/kernels/operations.h"

namespace lossd::kernels {

// Gives CUTLASS the interface that it expects of an epilogue, and calls visit(RowFragment&).
template <typename Visitor>
class FragmentEpilogue {
 public:
  using ElementC = float;
  using ElementD = float;
  using StrideC = cute::Stride<int64_t, cute::_1, int64_t>;
  using StrideD = StrideC;
  using Arguments = Visitor;
  using Params = Visitor;
  struct SharedStorage {};

  static Params to_underlying_arguments(const auto&, const Arguments& visit, void*) {
    return visit;
  }
  static size_t get_workspace_size(const auto&, const Arguments&) { return 0; }

  CUTLASS_HOST_DEVICE explicit FragmentEpilogue(const Params& visit) : visit_(visit) {}

  // The accumulators are ((2 columns, 2 rows, columns / 8), steps of rows, 1), as wgmma lays them
  // out.
  template <typename Problem, typename Tile, typename Place, typename Accumulators, typename Mma,
            typename Residue>
  __device__ __forceinline__ void operator()(Problem problem, Tile, Place place,
                                             const Accumulators& accumulators, Mma, Residue,
                                             int thread, char*) const {
    constexpr int kRows = cute::size<0>(Tile{});
    constexpr int kSteps = decltype(cute::size<1>(accumulators))::value;
    static_assert(decltype(cute::size<2>(accumulators))::value == 1);
    const int tile = cute::get<1>(place);
    if (tile * kTileColumns >= cute::get<1>(problem)) return;  // A swizzle pads the columns.
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) {
      RowFragment fragment;
      fragment.row = cute::get<0>(place) * kRows + i / 2 * (kRows / kSteps) + thread / 32 * 16 +
                     i % 2 * 8 + thread % 32 / 4;
      fragment.live = fragment.row < cute::get<0>(problem);
      fragment.tile = tile;
      fragment.first = tile * kTileColumns + thread % 4 * 2;
#pragma unroll
      for (int j = 0; j < fragment.kCount; ++j) {
        fragment.z[j] = static_cast<float>(accumulators(j / 2 * 4 + i % 2 * 2 + j % 2, i / 2, 0));
      }
      visit_(fragment);
    }
  }

 private:
  const Params& visit_;
};

template <typename Kernel>
__global__ void __launch_bounds__(Kernel::MaxThreadsPerBlock, 1)
    TileGemmKernel(const __grid_constant__ typename Kernel::Params params, Gate gate) {
  extern __shared__ char shared[];
  if (gate.is_open()) Kernel()(params, shared);
}

// Both operands hold Elements, whatever dtype they name, and each of their rows is 16-byte aligned.
// Check cudaGetLastError().
template <typename Element, typename Visitor>
void LaunchTileGemm(const Projection& projection, const Visitor& visit, Gate gate,
                    int multiprocessors, cudaStream_t stream) {
  const auto& [rows, weight] = projection;
  constexpr int kVector = 16 / sizeof(Element);
  using Sum = std::conditional_t<std::is_integral_v<Element>, int32_t, float>;
  // Two warp groups take turns, so one's epilogue hides behind the other's products. This is as
  // fast as cuBLAS with a bf16 result. Both groups on one tile of 128 x 256 were up to 9% slower.
  using Schedule = cutlass::gemm::KernelTmaWarpSpecializedPingpong;
  using Tile = cute::Shape<cute::_128, cute::Int<kTileColumns>, cute::Int<8 * kVector>>;
  using Cluster = cute::Shape<cute::_2, cute::_1, cute::_1>;
  using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Element, cutlass::layout::RowMajor,
      kVector, Element, cutlass::layout::ColumnMajor, kVector, Sum, Tile, Cluster,
      cutlass::gemm::collective::StageCountAutoCarveout<1024>, Schedule>::CollectiveOp;
  using Epilogue = cutlass::epilogue::collective::detail::Sm90TmaWarpSpecializedAdapter<
      FragmentEpilogue<Visitor>>;
  using Kernel =
      cutlass::gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, Mainloop, Epilogue>;

  const auto stride = [](const Matrix& matrix) {
    return cute::make_stride(matrix.pitch(), cute::_1{}, int64_t{0});
  };
  typename Kernel::Arguments arguments = {
      cutlass::gemm::GemmUniversalMode::kGemm,
      {static_cast<int>(rows.rows), static_cast<int>(weight.rows), static_cast<int>(rows.cols), 1},
      {static_cast<const Element*>(rows.data), stride(rows),
       static_cast<const Element*>(weight.data), stride(weight)},
      visit,
      {0, multiprocessors}};
  // Blocks that run together share columns, so the weight is read from memory once.
  arguments.scheduler.raster_order = Kernel::TileScheduler::RasterOrderOptions::AlongM;
  // More rows do not stay in the L2 cache, so each is used for several tiles at once.
  if (rows.rows > 2048) arguments.scheduler.max_swizzle_size = kSwizzledTiles;
  const typename Kernel::Params params = Kernel::to_underlying_arguments(arguments, nullptr);

  const auto kernel = TileGemmKernel<Kernel>;
  cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                       Kernel::SharedStorageSize);
  cudaLaunchAttribute cluster = {};
  cluster.id = cudaLaunchAttributeClusterDimension;
  cluster.val.clusterDim = {cute::size<0>(Cluster{}), cute::size<1>(Cluster{}), 1};
  const cudaLaunchConfig_t config = {.gridDim = Kernel::get_grid_shape(params),
                                     .blockDim = Kernel::get_block_shape(),
                                     .dynamicSmemBytes = Kernel::SharedStorageSize,
                                     .stream = stream,
                                     .attrs = &cluster,
                                     .numAttrs = 1};
  cudaLaunchKernelEx(&config, kernel, params, gate);
}

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_CUDA_TILE_GEMM_CUH_
