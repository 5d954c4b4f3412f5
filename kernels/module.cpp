// The Python bindings, quantkit._native. The drivers check every argument, so nothing here need be trusted.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <chrono>
#include <cstring>
#include <exception>
#include <thread>

#include "drivers/attention.h"
#include "drivers/conv.h"
#include "drivers/cross_attention.h"
#include "drivers/delta_net.h"
#include "drivers/depthwise.h"
#include "drivers/experts.h"
#include "drivers/group_norm.h"
#include "drivers/images.h"
#include "drivers/linear.h"
#include "drivers/logits.h"
#include "drivers/rows.h"
#include "drivers/weight_quantization.h"
#include "isa/dispatch.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace qk {
namespace {

// Before Python 3.14, an exiting interpreter ends a daemon thread that wants the GIL by unwinding it, which would abort
// the process at our first noexcept frame. Such a thread waits here for the exit instead.
template <class Body>
QK_NOINLINE void entering_python(const Body& body) {
  struct Guard {
    ~Guard() {
      while (!returned && std::uncaught_exceptions() == thrown) std::this_thread::sleep_for(std::chrono::hours(1));
    }
    int thrown = std::uncaught_exceptions();
    bool returned = false;
  } guard;
  body();
  guard.returned = true;
}

class WithGil {
 public:
  WithGil() {
    entering_python([this] { state_ = PyGILState_Ensure(); });
  }
  ~WithGil() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_;
};

// From the buffer protocol's letters. 'l' is 32 bits wide on Windows alone.
std::optional<Dtype> dtype_of(const Py_buffer& view) {
  constexpr std::pair<const char*, Dtype> kFormats[] = {{"f", Dtype::f32}, {"i", Dtype::i32},  {"l", Dtype::i32},
                                                        {"e", Dtype::f16}, {"H", Dtype::bf16}, {"b", Dtype::i8}};
  const char* letters = view.format ? view.format + std::strspn(view.format, "@=<") : "";
  for (const auto& [format, dtype] : kFormats) {
    if (!std::strcmp(letters, format) && view.itemsize == item_bytes(dtype)) return dtype;
  }
  return std::nullopt;
}

// Never a converted copy, since a recording must see what is later written to the array.
std::optional<Tensor> borrow(PyObject* array) {
  auto fresh = std::make_unique<Py_buffer>();
  if (PyObject_GetBuffer(array, fresh.get(), PyBUF_C_CONTIGUOUS | PyBUF_FORMAT) != 0) {
    PyErr_Clear();
    return std::nullopt;
  }
  const std::shared_ptr<Py_buffer> view(fresh.release(), [](Py_buffer* held) {
    if (nb::is_alive()) {
      const WithGil gil;
      PyBuffer_Release(held);
    }
    delete held;
  });
  const std::optional<Dtype> dtype = dtype_of(*view);
  if (!dtype || reinterpret_cast<std::uintptr_t>(view->buf) % view->itemsize) return std::nullopt;
  return Tensor{{view, view->buf}, *dtype, Shape(view->shape, view->shape + view->ndim), !view->readonly};
}

nb::object to_numpy(const Tensor& tensor) {
  const nb::capsule owner(new std::shared_ptr<void>(tensor.data),
                          [](void* held) noexcept { delete static_cast<std::shared_ptr<void>*>(held); });
  const std::vector<size_t> shape(tensor.shape.begin(), tensor.shape.end());
  const auto code = tensor.dtype == Dtype::i32 || tensor.dtype == Dtype::i8 ? nb::dlpack::dtype_code::Int
                                                                            : nb::dlpack::dtype_code::Float;
  const nb::dlpack::dtype dtype{uint8_t(code), uint8_t(8 * item_bytes(tensor.dtype)), 1};
  return nb::ndarray<nb::numpy>(tensor.data.get(), shape.size(), shape.data(), owner, nullptr, dtype).cast();
}

// Other Python threads run during a call, and Ctrl-C can end it.
class WithoutGil {
 public:
  WithoutGil() { state_ = PyEval_SaveThread(); }
  ~WithoutGil() { restore(); }

 private:
  // Unlike PyGILState_Ensure, this is safe in a daemon thread after the interpreter has finalized.
  static void restore() {
    entering_python([] { PyEval_RestoreThread(state_); });
  }

  static void check_signals() {
    restore();
    std::optional<nb::python_error> error;
    if (PyErr_CheckSignals() != 0) error.emplace();
    state_ = PyEval_SaveThread();
    if (error) throw std::move(*error);
  }

  static inline thread_local PyThreadState* state_ = nullptr;
  InterruptScope interrupts_{check_signals};
};

void translate(const std::exception_ptr& error, void*) {
  try {
    std::rethrow_exception(error);
  } catch (const BadInput& bad) {
    PyErr_SetString(nb::module_::import_("quantkit.base.errors").attr("InputError").ptr(), bad.what());
  }
}

// The names are the protocol's.
template <class Enum>
void bind_enum(nb::module_& module, const char* name, std::initializer_list<const char*> names) {
  nb::enum_<Enum> bound(module, name);
  int value = 0;
  for (const char* member : names) bound.value(member, Enum(value++));
}

}  // namespace
}  // namespace qk

template <>
struct nanobind::detail::type_caster<qk::Tensor> {
  NB_TYPE_CASTER(qk::Tensor, const_name("numpy.ndarray"))

  bool from_python(handle source, uint32_t, cleanup_list*) noexcept {
    std::optional<qk::Tensor> borrowed = qk::borrow(source.ptr());
    if (borrowed) value = std::move(*borrowed);
    return borrowed.has_value();
  }

  static handle from_cpp(const qk::Tensor& tensor, rv_policy, cleanup_list*) noexcept {
    try {
      return qk::to_numpy(tensor).release();
    } catch (const std::exception&) {
      return PyErr_NoMemory();
    }
  }
};

NB_MODULE(_native, module) {
  using namespace qk;
  using std::optional;
  const nb::call_guard<WithoutGil> without_gil;
  nb::set_leak_warnings(false);  // shared backends live until the process ends
  nb::register_exception_translator(translate);

  bind_enum<Activation>(module, "Activation",
                        {"none", "relu", "gelu", "gelu_tanh", "silu", "tanh", "sigmoid", "quick_gelu"});
  bind_enum<NormKind>(module, "NormKind", {"layer", "rms", "l2"});
  bind_enum<TokenPooling>(module, "TokenPooling", {"first", "last", "mean", "max", "mean_sqrt_len", "weighted_mean"});

  nb::class_<Weights>(module, "Weights")
      .def(nb::init<Tensor>())
      .def(nb::init<Tensor, Tensor, OptionalTensor, int64_t, int, OptionalTensor>(), "codes"_a, "scales"_a,
           "zero_points"_a.none(), "block"_a, "bits"_a, "offsets"_a = nb::none());
  nb::class_<Transform>(module, "Transform").def(nb::init<OptionalTensor, int>(), "multipliers"_a.none(), "rotation"_a);
  nb::class_<InputPlan>(module, "InputPlan")
      .def(nb::init<std::vector<Transform>, bool, bool, optional<float>, int32_t, int64_t>(), "transforms"_a,
           "quantized"_a, "affine"_a, "scale"_a.none(), "zero_point"_a, "shared_blocks"_a = 1);
  nb::class_<SharedMatrix>(module, "Matrix")
      .def(nb::init<const Engine&, const Weights&, const OptionalTensor&, InputPlan, bool>(), "engine"_a, "weights"_a,
           "bias"_a.none(), "plan"_a, "gated"_a, without_gil);
  nb::class_<Experts>(module, "Experts")
      .def(nb::init<std::vector<SharedMatrix>, std::vector<SharedMatrix>, Activation, int64_t, bool,
                    std::vector<double>>());
  nb::class_<Embedding>(module, "Table").def(nb::init<Weights, std::vector<Transform>>());
  nb::class_<Norm>(module, "Norm")
      .def(nb::init<NormKind, OptionalTensor, OptionalTensor, double>(), "kind"_a, "weight"_a.none(), "bias"_a.none(),
           "eps"_a);
  nb::class_<Attention>(module, "Attention")
      .def(nb::init<int64_t, int64_t, int64_t, double, bool, optional<int64_t>, OptionalTensor, double, optional<Norm>,
                    optional<Norm>, OptionalTensor, optional<int64_t>, double, OptionalTensor>(),
           "heads"_a, "kv_heads"_a, "head_dim"_a, "scale"_a, "causal"_a, "window"_a.none(), "frequencies"_a.none(),
           "rotary_gain"_a, "query_norm"_a.none(), "key_norm"_a.none(), "relative_bias"_a.none(), "lookahead"_a.none(),
           "softcap"_a, "sinks"_a.none());
  nb::class_<DeltaNet>(module, "DeltaNet")
      .def(nb::init<int64_t, int64_t, int64_t, int64_t, Tensor, Tensor, Tensor, Norm>());
  nb::class_<KvCache>(module, "KvCache").def(nb::init<const Engine&, const Attention&, int64_t, int64_t>());
  nb::class_<Window>(module, "Window").def(nb::init<Pair, Pair, Pair, std::array<int64_t, 4>>());
  nb::class_<Conv>(module, "Conv")
      .def(nb::init<const Engine&, const std::vector<Weights>&, const std::vector<OptionalTensor>&, InputPlan,
                    const Window&, int64_t, bool>(),
           without_gil)
      .def("run", &Conv::run, "engine"_a, "x"_a, "x_ranges"_a.none(), "activation"_a, "residual"_a.none(),
           "allow_in_place"_a, "residual_plan"_a = nb::none(), "output_plan"_a = nb::none(), without_gil)
      .def_prop_ro("takes_int8", &Conv::takes_int8)
      .def("has_int8_epilogue", &Conv::has_int8_epilogue);
  nb::class_<Depthwise>(module, "Depthwise")
      .def(nb::init<Tensor, Tensor, Tensor, InputPlan, const Window&, int64_t>())
      .def_ro_static("most_taps", &Depthwise::kMostExactTaps)
      .def("run", &Depthwise::run, "engine"_a, "x"_a, "activation"_a, "residual"_a.none(), without_gil);
  nb::class_<GroupNorm>(module, "GroupNorm")
      .def(nb::init<int64_t, OptionalTensor, OptionalTensor, double>(), "groups"_a, "weight"_a.none(), "bias"_a.none(),
           "eps"_a);

  nb::class_<Engine>(module, "Engine")
      .def(nb::init<const std::string&, int>())
      .def("linear", linear, "x"_a, "matrix"_a, "activation"_a, "residual"_a.none(), without_gil)
      .def("grouped_linear", grouped_linear, without_gil)
      .def("experts", experts, without_gil)
      .def("cross_attention", cross_attention, without_gil)
      .def("embed", embed, without_gil)
      .def("norm", norm, without_gil)
      .def("attention", attention, "qkv"_a, "layer"_a, "offsets"_a, "positions"_a, "cache"_a.none(),
           "key_counts"_a.none(), without_gil)
      .def("delta_net", delta_net, "x"_a, "gates"_a, "layer"_a, "offsets"_a, "state"_a.none(), without_gil)
      .def("pool_tokens", pool_tokens, without_gil)
      .def("activate", activate, without_gil)
      .def("add", add, without_gil)
      .def("multiply", multiply, without_gil)
      .def("scale", scale, without_gil)
      .def("concat", concat, without_gil)
      .def("take_rows", take_rows, without_gil)
      .def("sum_rows", sum_rows, without_gil)
      .def("prepend_row", prepend_row, without_gil)
      .def("group_norm", group_norm, without_gil)
      .def("group_norm_backward", group_norm_backward, without_gil)
      .def("pool_pixels", pool_pixels, without_gil)
      .def("to_nhwc", to_nhwc, without_gil)
      .def("to_nchw", to_nchw, without_gil)
      .def("block_min_max", block_min_max, without_gil)
      .def("quantize_blocks", quantize_blocks, "values"_a, "block"_a, "scales"_a, "zero_points"_a.none(), "least"_a,
           "most"_a, without_gil)
      .def("argmax", argmax, without_gil)
      .def("compare_logits", compare_logits, without_gil);

  nb::class_<Recording>(module, "Recording").def("replay", &Recording::replay, without_gil);
  module.def("record", [](const nb::callable& step) {
    nb::object result;
    Recording recording([&] { entering_python([&] { result = step(); }); });
    return nb::make_tuple(std::move(recording), result);
  });
  module.def("kernel_sets", runnable_kernel_sets);
  module.def("free_idle_buffers", free_idle_buffers);
}
