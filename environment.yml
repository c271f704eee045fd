# What the C++ build and its linters need. Python has an environment of its own (scripts/setup.sh),
# because conda-forge's PyTorch pins an older gRPC and protobuf.
name: lossd
channels:
  - conda-forge
dependencies:
  - gxx=14
  - cmake=4.4
  - ninja=1.13
  - ccache=4
  - patchelf
  - libgrpc=1.83
  - libprotobuf=7.35
  - libabseil=20260526
  - prometheus-cpp=1.3
  - onednn=3.13=omp*
  - cutlass=4.3.5
  - xsimd=14
  - xxhash=0.8
  - openssl=3
  - yaml-cpp=0.8
  - gtest=1.17
  - gmock=1.17
  - clang-tools=22.1.0
  - clang-22=22.1.0
  - compiler-rt22=22.1.0
  - buf=1.66
