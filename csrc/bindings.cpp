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
      .def(py::init<Matrix, Address, bool, Address, bool, float, bool, bool>());
  py::class_<Prefetch>(module, "Prefetch").def(py::init<Address, int, int64_t, int>());
  py::class_<StreamPlan>(module, "StreamPlan")
      .def(py::init<bool, int, int, int, int, int, int, int>());
  py::class_<Product>(module, "Product").def(py::init<DType, Matrix, Matrix, Address, bool>());
  py::class_<HeadOutputs>(module, "HeadOutputs")
      .def(py::init<Address, Address, Address, Address>());

  module.def("rms_norm", &rms_norm);
  module.def("eh_proj", &eh_proj);
  module.def("lm_head_argmax", &lm_head_argmax);
  module.def("resident_clusters", &resident_clusters);
  module.def("argmax", &argmax);
  module.def("read_floor", &read_floor);
}
