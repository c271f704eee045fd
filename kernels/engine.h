#ifndef LOSSD_KERNELS_ENGINE_H_
#define LOSSD_KERNELS_ENGINE_H_

#include <memory>

#include "absl/status/statusor.h"
#include "lossd/kernels/api/batch.h"
#include "lossd/kernels/backend.h"
#include "lossd/kernels/engine/schedule.h"
#include "lossd/kernels/head_gradient.h"
#include "lossd/kernels/request.h"

namespace lossd::kernels {

// Runs a loss from start to end, with a back end's memory and stream. A caller who has an allocator
// and a stream, or whose upstream gradient comes late, uses engine/passes.h itself.
class Engine {
 public:
  static absl::StatusOr<std::unique_ptr<Engine>> Create(Backend& backend,
                                                        const EngineOptions& options) {
    return std::unique_ptr<Engine>(new Engine(backend, options));
  }

  // Blocks until the result, grad_input and `target` are complete. `target` may be null. It holds
  // no memory afterwards. Use an engine's back end from one thread at a time.
  absl::StatusOr<LossResult> Run(Request request, const std::shared_ptr<HeadGradient>& target);

  // Makes `target` start again from zero.
  static void Clear(HeadGradient& target) {
    target.sum.written = false;
    target.status = absl::OkStatus();
  }

 private:
  Engine(Backend& backend, const EngineOptions& options) : backend_(backend), options_(options) {}

  Backend& backend_;
  EngineOptions options_;
};

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_ENGINE_H_
