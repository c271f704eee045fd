# lossd::operators. It can be linked alone, without the engine's oneDNN and cuBLAS.
file(GLOB cpu_sources CONFIGURE_DEPENDS cpu/*.cc)
list(APPEND cpu_sources ../cpu/convert.cc)
lossd_library(operators checks.cc layers.cc losses.cc request.cc ${cpu_sources})
target_link_libraries(lossd_operators
  PUBLIC absl::status absl::status_macros absl::statusor absl::str_format
  PRIVATE OpenMP::OpenMP_CXX $<BUILD_INTERFACE:xsimd>)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  set_source_files_properties(${cpu_sources} PROPERTIES COMPILE_OPTIONS -march=x86-64-v3)
endif()

if(LOSSD_CUDA AND CMAKE_CUDA_COMPILER)
  file(GLOB cuda_sources CONFIGURE_DEPENDS cuda/*.cu)
  target_sources(lossd_operators PRIVATE ${cuda_sources})
  set_target_properties(lossd_operators PROPERTIES CUDA_STANDARD 20)
  target_compile_definitions(lossd_operators PRIVATE LOSSD_WITH_CUDA)
  target_compile_options(lossd_operators PRIVATE
    "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>")
  target_link_libraries(lossd_operators PRIVATE CUDA::cudart_static)
endif()
