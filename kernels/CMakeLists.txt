find_package(dnnl CONFIG REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(xsimd CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cc engine/*.cc losses/*.cc cpu/*.cc)
lossd_library(kernels ${sources})
target_link_libraries(lossd_kernels
  PUBLIC lossd::operators absl::any_invocable absl::cord absl::status absl::status_macros
    absl::statusor absl::str_format absl::synchronization
  PRIVATE absl::check absl::log DNNL::dnnl OpenMP::OpenMP_CXX $<BUILD_INTERFACE:xsimd>)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  set_source_files_properties(cpu/score.cc cpu/convert.cc PROPERTIES
    COMPILE_OPTIONS -march=x86-64-v3 SKIP_PRECOMPILE_HEADERS ON)
endif()

include(CheckLanguage)
if(LOSSD_CUDA)
  set(CMAKE_CUDA_HOST_COMPILER ${CMAKE_CXX_COMPILER})
  check_language(CUDA)
endif()
if(NOT LOSSD_CUDA OR NOT CMAKE_CUDA_COMPILER)
  message(NOTICE "lossd: building for the CPU only, without a CUDA toolkit")
  add_subdirectory(operators)
  return()
endif()

# A card without machine code has its driver compile the PTX, which only the names without -real give.
if(LOSSD_EVERY_GPU)
  set(CMAKE_CUDA_ARCHITECTURES 80-real 89-real 90a-real 100 120-real)
else()
  set(CMAKE_CUDA_ARCHITECTURES 80 90a-real)
endif()
set(CMAKE_CUDA_RUNTIME_LIBRARY None)
enable_language(CUDA)
find_package(CUDAToolkit REQUIRED)
file(GLOB sources CONFIGURE_DEPENDS cuda/*.cc cuda/*.cu)
list(FILTER sources EXCLUDE REGEX "/(project_hopper|replay_hopper|rough_[a-z]+).cu$")
target_sources(lossd_kernels PRIVATE ${sources})
set_target_properties(lossd_kernels PROPERTIES
  CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}" CUDA_STANDARD 20 CUDA_RUNTIME_LIBRARY None)
target_compile_definitions(lossd_kernels PRIVATE LOSSD_WITH_CUDA)
target_compile_options(lossd_kernels PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>")
# cuBLAS is loaded when a GPU is first used, so that one build also serves machines without it.
target_link_libraries(lossd_kernels PRIVATE CUDA::cudart_static ${CMAKE_DL_LIBS})
target_link_options(lossd_kernels INTERFACE $<BUILD_INTERFACE:LINKER:-rpath,${CUDAToolkit_LIBRARY_DIR}>)

# CUTLASS is slow to compile, and its kernels here are for Hopper alone.
find_path(CUTLASS_INCLUDE_DIR cutlass/cutlass.h REQUIRED)
add_library(lossd_hopper OBJECT
  cuda/project_hopper.cu cuda/replay_hopper.cu
  cuda/rough_operands.cu cuda/rough_projection.cu cuda/rough_repair.cu)
set_target_properties(lossd_hopper PROPERTIES CUDA_ARCHITECTURES 90a-real CUDA_STANDARD 20)
target_include_directories(lossd_hopper PRIVATE ${lossd_include})
target_include_directories(lossd_hopper SYSTEM PRIVATE ${CUTLASS_INCLUDE_DIR})
target_compile_options(lossd_hopper PRIVATE --expt-relaxed-constexpr)
target_link_libraries(lossd_hopper PRIVATE absl::statusor)
target_sources(lossd_kernels PRIVATE $<TARGET_OBJECTS:lossd_hopper>)

add_subdirectory(operators)
