// Logits from an int8 GEMM, which takes about 0.6 of bf16's time, with those that matter made
// exact.
//
// 1. Both operands are centred, balanced and rotated, and then rounded (rough_operands.cu).
// 2. Their product gives rough logits, and each tile's softmax sums (rough_projection.cu).
// 3. Each row's largest logits and its label's are formed again from the bf16 operands. That also
//    measures the noise of the others, and so what they do to the results (rough_repair.cu).
// 4. If that is too much, this slice and all later ones are projected exactly.

#ifndef LOSSD_KERNELS_CUDA_ROUGH_CUH_
#define LOSSD_KERNELS_CUDA_ROUGH_CUH_

#include <cuda_bf16.h>
#include <cuda_runtime_api.h>

#include <cstdint>
#include <span>

#include "lossd/kernels/cuda/gate.cuh"
#include "lossd/kernels/cuda/tile_softmax.cuh"
#include "lossd/kernels/operations.h"

namespace lossd::kernels {

// The student's or the teacher's part of a slice, and where its results go.
struct Side {
  Projection projection;
  KeepLogits keep;
  KnownSoftmax* softmax;  // [rows]
};

// All four steps. Fills in each side's logits and softmax, unless the gate that it returns is open.
Gate ProjectRoughly(std::span<const Side> sides, const int32_t* labels, const RoughMemory& memory,
                    int multiprocessors, cudaStream_t stream);

// Each is [hidden]. Any numbers would give the same logits but for rounding.
struct Frame {
  __nv_bfloat16* row_mean;
  __nv_bfloat16* head_mean;
  __nv_bfloat16* balance;  // The head's columns are multiplied by it, and the rows' divided.
};

// logit[i, j] = about rows.scale[i] head.scale[j] (rows.values[i] . head.values[j]) + both offsets.
struct Int8Rows {
  struct alignas(8) Terms {
    float scale;
    float offset;
  };

  int8_t* values;
  Terms* terms;
};

void FindFrame(const Projection& projection, const Frame& frame, cudaStream_t stream);
void RoundHead(const Matrix& weight, const Frame& frame, const Int8Rows& out, cudaStream_t stream);
void RoundRows(const Matrix& rows, const Frame& frame, const Int8Rows& out, Gate gate,
               cudaStream_t stream);

// What the logits that stay rough may do to a row's results, beside the size of those results.
struct RoughErrors {
  float noise = 0;  // The variance of a rough logit, on the noisier side.
  float gradient_error = 0;
  float gradient = 0;  // Both are squared norms.
  float value_error = 0;
  float value = 0;

  __device__ void Merge(const RoughErrors& other) {
    noise += other.noise;
    gradient_error += other.gradient_error;
    gradient += other.gradient;
    value_error += other.value_error;
    value += other.value;
  }
};

// Steps 3 and 4, unless *exact is 1 already; step 4 makes it so. `row_errors` has room for each
// row.
void RepairAndJudge(std::span<const Side> sides, const int32_t* labels, RoughErrors* row_errors,
                    int32_t* exact, cudaStream_t stream);

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_CUDA_ROUGH_CUH_
