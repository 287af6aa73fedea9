#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "common/device.h"
#include "experts/experts.h"
#include "gemm/register_stream/register_stream.h"
#include "kernels.h"
#include "recurrent/recurrent.h"
#include "topk/topk.h"
#include "tree/tree.h"

namespace py = pybind11;

PYBIND11_MODULE(_mtp_ops_cuda, module) {
  using namespace mtp;
  module.doc() = "CUDA kernels of mtp-ops. Private: call them through torch.ops.mtp.";
  module.attr("architectures") = MTP_ARCHITECTURES;

  py::enum_<DType>(module, "DType")
      .value("float32", DType::kFloat32)
      .value("float16", DType::kFloat16)
      .value("bfloat16", DType::kBFloat16);
  py::enum_<Activation>(module, "Activation")
      .value("silu", Activation::kSilu)
      .value("sigmoid", Activation::kSigmoid)
      .value("gelu_tanh", Activation::kGeluTanh);
  py::enum_<CodeType>(module, "CodeType")
      .value("e4m3", CodeType::kE4m3)
      .value("uint4", CodeType::kUint4)
      .value("e2m1", CodeType::kE2m1);
  py::enum_<ScaleType>(module, "ScaleType")
      .value("float32", ScaleType::kFloat32)
      .value("float16", ScaleType::kFloat16)
      .value("bfloat16", ScaleType::kBFloat16)
      .value("float8_e4m3fn", ScaleType::kE4m3);
  py::class_<CudaStream>(module, "CudaStream").def(py::init<int, Address, bool>());
  py::class_<Matrix>(module, "Matrix").def(py::init<Address, int64_t, int64_t, int64_t, int64_t>());
  py::class_<NormPart>(module, "NormPart")
      .def(py::init<Matrix, Address, bool, Address, bool, float, bool, bool, Address, Activation,
                    int, Address, Address>());
  py::class_<Prefetch>(module, "Prefetch").def(py::init<Address, int, int64_t, int>());
  py::class_<StreamPlan>(module, "StreamPlan")
      .def(py::init<int, int, int, int, int, int, int, bool>());
  py::class_<Product>(module, "Product").def(py::init<DType, Matrix, Matrix, Address, bool>());
  py::class_<RegisterPlan>(module, "RegisterPlan")
      .def(py::init<int, int, int, int, int, int, int>());
  py::class_<StreamedWeight>(module, "StreamedWeight")
      .def(py::init<Address, int64_t, int, Address, Address>());
  py::class_<StreamedProducts>(module, "StreamedProducts")
      .def(py::init<DType, Matrix, std::vector<StreamedWeight>, Address, Address>());
  py::class_<RecordLayout>(module, "RecordLayout")
      .def(py::init<CodeType, ScaleType, int, int, int, int, int, int>());
  py::class_<HeadOutputs>(module, "HeadOutputs")
      .def(py::init<Address, Address, Address, Address>());
  py::class_<Noise>(module, "Noise").def(py::init<Address, Address, Address>());
  py::class_<GumbelFilters>(module, "GumbelFilters").def(py::init<Address, float, float>());
  py::class_<Screen>(module, "Screen")
      .def(py::init<int, int, Matrix, Address, Address, Address, Address, Address, Address, Matrix,
                    Address, Address, Address, Address, Address>());
  py::class_<Values>(module, "Values").def(py::init<DType, Matrix>());
  py::class_<Ids>(module, "Ids").def(py::init<Matrix, bool>());
  py::class_<DraftBatch>(module, "DraftBatch").def(py::init<int64_t, Ids, Ids, Address>());
  py::class_<Relaxation>(module, "Relaxation")
      .def(py::init<Values, Ids, int, float, int64_t, int64_t, Ids, Address, Ids>());
  py::class_<Sampling>(module, "Sampling")
      .def(py::init<Values, Values, Address, float, Ids, int, Address, float>());
  py::class_<PackedStep>(module, "PackedStep")
      .def(py::init<Ids, Matrix, int64_t, Ids, Ids, Matrix, int, Address, Ids, int64_t>());
  py::class_<DrafterInputs>(module, "DrafterInputs")
      .def(py::init<Ids, Ids, Ids, Ids, Address, Ids, Ids>());
  py::class_<Heads>(module, "Heads").def(py::init<Address, int64_t, int64_t>());
  py::class_<Attention>(module, "Attention")
      .def(py::init<Heads, int64_t, Heads, Heads, int, int, int, int, Ids, int, Ids, int, float,
                    Address>());
  py::class_<LatentParts>(module, "LatentParts").def(py::init<Heads, int64_t, Heads>());
  py::class_<LatentAttention>(module, "LatentAttention")
      .def(py::init<LatentParts, LatentParts, int, int, Ids, int, Ids, int, float, Address>());
  py::class_<LatentPlan>(module, "LatentPlan").def(py::init<int, int, Address>());
  py::class_<Routing>(module, "Routing")
      .def(py::init<int, int, bool, Address, int, int, bool, float>());
  py::class_<Choices>(module, "Choices").def(py::init<Address, int, int, int, bool>());
  py::class_<ExpertWeights>(module, "ExpertWeights")
      .def(py::init<Address, int64_t, int64_t, Address, int64_t>());
  py::class_<GroupedProducts>(module, "GroupedProducts")
      .def(
          py::init<DType, Matrix, Choices, std::vector<ExpertWeights>, Activation, int, Address>());
  py::class_<GroupedPlan>(module, "GroupedPlan").def(py::init<int, int, bool, bool>());
  py::class_<TreeMask>(module, "TreeMask").def(py::init<Address, int64_t, int64_t, int, Ids>());
  py::class_<Stack>(module, "Stack").def(py::init<Address, int64_t, int64_t>());
  py::class_<DeltaPools>(module, "DeltaPools").def(py::init<Stack, Stack, Stack, Stack>());
  py::class_<DeltaSizes>(module, "DeltaSizes").def(py::init<int64_t, int64_t, int, int>());
  py::class_<DeltaWeights>(module, "DeltaWeights").def(py::init<Values, Values, Values>());
  py::class_<DeltaStep>(module, "DeltaStep")
      .def(py::init<int, Stack, Stack, Stack, Ids, Ids, Address, Address, Address>());
  py::class_<DeltaPrompts>(module, "DeltaPrompts")
      .def(py::init<int64_t, Stack, Stack, Stack, Stack, Ids, Ids>());
  py::class_<DeltaMixed>(module, "DeltaMixed")
      .def(py::init<Address, Address, Address, Address, Address>());
  py::class_<Typical>(module, "Typical").def(py::init<Address, float, Address, float>());
  py::class_<Paths>(module, "Paths").def(py::init<Ids, Ids, Ids>());
  py::class_<Pool>(module, "Pool").def(py::init<Ids, Ids, Values>());
  py::class_<Frontier>(module, "Frontier").def(py::init<Ids, Values, Address>());
  py::class_<Growth>(module, "Growth")
      .def(py::init<Values, Ids, Frontier, Pool, int, int, int, Pool, Frontier, Ids, Ids>());
  py::class_<DraftInputs>(module, "DraftInputs")
      .def(py::init<Ids, Ids, Ids, Paths, Ids, int64_t, Ids, Ids, Ids, Ids>());
  py::class_<CacheLayout>(module, "CacheLayout")
      .def(py::init<int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t,
                    int64_t>());
  py::class_<TopkRows>(module, "TopkRows").def(py::init<Values, Ids, int, int, int, Address>());
  py::class_<TopkPlan>(module, "TopkPlan")
      .def(py::init<int, int, int, int, bool, int, int, int, bool>());

  module.def("load_error", &load_error);
  module.def("ptx_version", &ptx_version);
  module.def("runtime_version", &runtime_version);
  module.def("driver_version", &driver_version);
  module.def("create_stream", &create_stream);
  module.def("rms_norm", &rms_norm);
  module.def("linear", &linear);
  module.def("portable_linear", &portable_linear);
  module.def("portable_quantized_linear", &portable_quantized_linear);
  module.def("hopper_quantized_linear", &hopper_quantized_linear);
  module.def("expand_records", &expand_records);
  module.def("lm_head_argmax", &lm_head_argmax);
  module.def("noisy_head_argmax", &noisy_head_argmax);
  module.def("screened_argmax", &screened_argmax);
  module.def("row_hashes", &row_hashes);
  module.def("resident_clusters", &resident_clusters);
  module.def("argmax", &argmax);
  module.def("accept_tokens", &accept_tokens);
  module.def("accept_drafts_relaxed", &accept_drafts_relaxed);
  module.def("accept_drafts_sampled", &accept_drafts_sampled);
  module.def("accept_scratch_bytes", &accept_scratch_bytes);
  module.def("add_gumbel_noise", &add_gumbel_noise);
  module.def("gumbel_sample", &gumbel_sample);
  module.def("row_offsets", &row_offsets);
  module.def("update_history", &update_history);
  module.def("prepare_drafter_inputs", &prepare_drafter_inputs);
  module.def("cached_attention", &cached_attention);
  module.def("portable_latent_attention", &portable_latent_attention);
  module.def("hopper_latent_attention", &hopper_latent_attention);
  module.def("router_logits", &router_logits);
  module.def("choose_experts", &choose_experts);
  module.def("grouped_linear", &grouped_linear);
  module.def("quantized_grouped_linear", &quantized_grouped_linear);
  module.def("scalar_grouped_linear", &scalar_grouped_linear);
  module.def("sum_experts", &sum_experts);
  module.def("gated_delta", &gated_delta);
  module.def("gated_delta_commit", &gated_delta_commit);
  module.def("gated_delta_prefill", &gated_delta_prefill);
  module.def("topk_logprobs", &topk_logprobs);
  module.def("sample_targets", &sample_targets);
  module.def("tree_mask", &tree_mask);
  module.def("tree_accept", &tree_accept);
  module.def("tree_grow", &tree_grow);
  module.def("tree_prune", &tree_prune);
  module.def("draft_inputs", &draft_inputs);
  module.def("cache_compact", &cache_compact);
  module.def("indexer_topk", &indexer_topk);
  module.def("topk_resident_clusters", &topk_resident_clusters);
  module.def("order_topk", &order_topk);
  module.def("checksum", &checksum);
}
