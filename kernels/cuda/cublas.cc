#include "lossd/kernels/cuda/cublas.h"

#include <dlfcn.h>

#include <string>

#include "absl/strings/str_format.h"

namespace lossd::kernels {
namespace {

absl::StatusOr<const Cublas*> Load() {
  const std::string file = absl::StrFormat("libcublasLt.so.%d", CUBLAS_VER_MAJOR);
  void* const library = dlopen(file.c_str(), RTLD_NOW);
  static Cublas cublas;
  bool whole = library != nullptr;
  const auto find = [&]<typename Function>(Function*& function, const char* name) {
    if (whole) function = reinterpret_cast<Function*>(dlsym(library, name));
    whole = function != nullptr;
  };
#define LOSSD_FIND(name) find(cublas.name, "cublasLt" #name);
  LOSSD_CUBLAS_FUNCTIONS(LOSSD_FIND)
  if (whole) return &cublas;
  return absl::FailedPreconditionError(absl::StrFormat(
      "a GPU needs cuBLAS %d, which did not load (%s). Install PyTorch for CUDA %d, or the package "
      "nvidia-cublas, or name the folder of %s in LD_LIBRARY_PATH",
      CUBLAS_VER_MAJOR, dlerror(), CUBLAS_VER_MAJOR, file));
}

}  // namespace

absl::StatusOr<const Cublas*> LoadCublas() {
  static const auto& loaded = *new absl::StatusOr<const Cublas*>(Load());
  return loaded;
}

}  // namespace lossd::kernels
