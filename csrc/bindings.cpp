#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "kernels.h"

namespace py = pybind11;

PYBIND11_MODULE(_mtp_ops_cuda, module) {
  using namespace mtp;
  module.doc() = "CUDA kernels of mtp-ops. Private: call them through torch.ops.mtp.";
  module.attr("architectures") = MTP_ARCHITECTURES;

  py::enum_<DType>(module, "DType")
      .value("float32", DType::kFloat32)
      .value("float16", DType::kFloat16)
      .value("bfloat16", DType::kBFloat16);
  py::class_<Queue>(module, "Queue").def(py::init<int, Address, bool>());
  py::class_<Matrix>(module, "Matrix").def(py::init<Address, int64_t, int64_t, int64_t, int64_t>());
  py::class_<NormPart>(module, "NormPart")
      .def(py::init<Matrix, Address, bool, Address, bool, float, bool, bool, Address>());
  py::class_<Prefetch>(module, "Prefetch").def(py::init<Address, int, int64_t, int>());
  py::class_<StreamPlan>(module, "StreamPlan")
      .def(py::init<bool, int, int, int, int, int, int, int>());
  py::class_<Product>(module, "Product").def(py::init<DType, Matrix, Matrix, Address, bool>());
  py::class_<HeadOutputs>(module, "HeadOutputs")
      .def(py::init<Address, Address, Address, Address>());
  py::class_<Screen>(module, "Screen")
      .def(py::init<int, int, Matrix, Address, Address, Address, Matrix, Address, Address, Address,
                    Address, Address>());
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
      .def(py::init<Heads, int64_t, Heads, Heads, int64_t, int, int, int, Ids, Ids, int64_t, float,
                    Address>());

  module.def("rms_norm", &rms_norm);
  module.def("linear", &linear);
  module.def("lm_head_argmax", &lm_head_argmax);
  module.def("screened_argmax", &screened_argmax);
  module.def("resident_clusters", &resident_clusters);
  module.def("argmax", &argmax);
  module.def("accept_tokens", &accept_tokens);
  module.def("accept_drafts_relaxed", &accept_drafts_relaxed);
  module.def("accept_drafts_sampled", &accept_drafts_sampled);
  module.def("accept_scratch_bytes", &accept_scratch_bytes);
  module.def("row_offsets", &row_offsets);
  module.def("update_history", &update_history);
  module.def("prepare_drafter_inputs", &prepare_drafter_inputs);
  module.def("cached_attention", &cached_attention);
  module.def("read_floor", &read_floor);
}
