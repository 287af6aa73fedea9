cmake_minimum_required(VERSION 3.24)
project(mtp_ops_cuda LANGUAGES NONE)

set(MTP_OPS_CUDA "AUTO" CACHE STRING "Build the kernels: AUTO (when nvcc is found), ON or OFF")
set(MTP_OPS_CUDA_ARCHITECTURES "" CACHE STRING "CMake CUDA architectures; Hopper is 90a")

if(NOT MTP_OPS_CUDA)
  return()
endif()

find_program(MTP_NVCC NAMES $ENV{CUDACXX} nvcc HINTS ENV CUDA_HOME PATH_SUFFIXES bin)
if(NOT MTP_NVCC)
  set(cause "nvcc was not found on PATH, in CUDACXX or under CUDA_HOME")
  if(NOT MTP_OPS_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "MTP_OPS_CUDA=${MTP_OPS_CUDA}, but ${cause}.")
  endif()
  message(WARNING "${cause}: mtp-ops will run on its PyTorch references.")
  return()
endif()

execute_process(COMMAND "${MTP_NVCC}" --version OUTPUT_VARIABLE nvcc_banner)
string(REGEX MATCH "release ([0-9]+\\.[0-9]+)" _ "${nvcc_banner}")
set(nvcc_version "${CMAKE_MATCH_1}")
if(NOT nvcc_version VERSION_GREATER_EQUAL 12.5)
  message(FATAL_ERROR "The kernels need nvcc 12.5 or later, and ${MTP_NVCC} is '${nvcc_version}'. "
                      "Set CUDACXX to a newer one, or MTP_OPS_CUDA=OFF to install without them.")
endif()

if(MTP_OPS_CUDA_ARCHITECTURES)
  set(CMAKE_CUDA_ARCHITECTURES ${MTP_OPS_CUDA_ARCHITECTURES})
elseif(nvcc_version VERSION_GREATER_EQUAL 12.8)
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90a-real 100)
else()
  set(CMAKE_CUDA_ARCHITECTURES 80 90a-real)
endif()
set(CMAKE_CUDA_COMPILER "${MTP_NVCC}")
enable_language(CXX CUDA)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(CUDAToolkit REQUIRED)

pybind11_add_module(_mtp_ops_cuda NO_EXTRAS
  bindings.cpp
  attention/cache_compact.cu
  attention/cached_attention.cu
  attention/latent/hopper_latent.cu
  attention/latent/portable_latent.cu
  checksum/checksum.cu
  drafting/draft_inputs.cu
  drafting/prepare_drafter_inputs.cu
  drafting/row_offsets.cu
  drafting/update_history.cu
  experts/grouped_linear.cu
  experts/quantized_grouped_linear.cu
  experts/route_tokens.cu
  experts/sum_experts.cu
  gemm/linear.cu
  gemm/lm_head_argmax.cu
  gemm/noisy_head_argmax.cu
  gemm/portable_linear.cu
  gemm/rms_norm.cu
  gemm/weight_stream/tensor_map.cpp
  probe/probe.cu
  quantized/expand_records.cu
  quantized/hopper_quantized.cu
  quantized/portable_quantized.cu
  recurrent/gated_delta.cu
  recurrent/gated_delta_commit.cu
  recurrent/gated_delta_prefill.cu
  sampling/accept_drafts_relaxed.cu
  sampling/accept_drafts_sampled.cu
  sampling/accept_tokens.cu
  sampling/add_gumbel_noise.cu
  sampling/argmax.cu
  sampling/gumbel_sample.cu
  sampling/sample_targets.cu
  screening/cut.cu
  screening/estimate.cu
  screening/rescore.cu
  screening/row_hashes.cu
  screening/screened_argmax.cu
  screening/split_activations.cu
  topk/indexer_topk.cu
  topk/order_topk.cu
  tree/topk_logprobs.cu
  tree/tree_accept.cu
  tree/tree_grow.cu
  tree/tree_mask.cu
  tree/tree_prune.cu)
set_target_properties(_mtp_ops_cuda PROPERTIES CXX_STANDARD 17 CUDA_STANDARD 17)
target_include_directories(_mtp_ops_cuda PRIVATE .)
target_link_libraries(_mtp_ops_cuda PRIVATE CUDA::cudart_static)
string(REPLACE ";" " " architectures "${CMAKE_CUDA_ARCHITECTURES}")
set_source_files_properties(bindings.cpp PROPERTIES
  COMPILE_DEFINITIONS MTP_ARCHITECTURES="${architectures}")
install(TARGETS _mtp_ops_cuda LIBRARY DESTINATION .)
