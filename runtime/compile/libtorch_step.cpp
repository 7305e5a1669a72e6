#include "runtime/compile/libtorch_step.h"

#include <millrace/error.h>

#include <ATen/ops/empty.h>
#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>

namespace millrace::compile {
namespace {

bool is_out_variant(const c10::FunctionSchema& candidate, const c10::FunctionSchema& functional) {
  const auto matches = [](const c10::Argument& a, const c10::Argument& b) {
    return a.name() == b.name() && *a.type() == *b.type();
  };
  const std::span arguments(candidate.arguments());
  return arguments.size() == functional.arguments().size() + 1 && arguments.back().is_out() &&
         std::ranges::equal(arguments.first(arguments.size() - 1), functional.arguments(), matches);
}

const std::multimap<std::string, c10::OperatorName>& overloads() {
  static const auto kAll = [] {
    std::multimap<std::string, c10::OperatorName> all;
    for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
      all.emplace(name.name, name);
    }
    return all;
  }();
  return kAll;
}

class LibtorchStep {
 public:
  LibtorchStep(const Node& node, const LibtorchCall& call)
      : op_(call.op), arguments_(call.arguments) {
    for (std::size_t i = 0; i < node.inputs.size(); ++i) {
      const auto [index, item] = call.input_slots[i];
      const at::Tensor& tensor = tensors_.emplace_back(node.inputs[i]).tensor();
      if (item < 0) {
        arguments_[index] = tensor;
      } else {
        arguments_[index].toList().set(item, tensor);
      }
    }
    if (const std::optional<c10::OperatorHandle> out = out_variant_of(call)) {
      op_ = *out;
      arguments_.emplace_back(tensors_.emplace_back(node.outputs.back()).tensor());
      return;
    }
    const auto results = std::span(node.outputs).last(call.result_slots.size());
    for (std::size_t i = 0; i < results.size(); ++i) {
      results_.emplace_back(call.result_slots[i], results[i]);
    }
  }

  void operator()(Frame& frame) {
    for (const TensorAtView& tensor : tensors_) {
      tensor.in(frame);
    }
    stack_ = arguments_;
    op_.callBoxed(stack_);
    for (const auto& [slot, view] : results_) {
      const c10::IValue& result = stack_[slot.index];
      hold((slot.item < 0 ? result : result.toListRef().at(slot.item)).toTensor(), view, frame);
    }
    stack_.clear();
  }

 private:
  void hold(const at::Tensor& result, const View& view, Frame& frame) const {
    if (result.sizes() != at::IntArrayRef(view.sizes)) {
      throw Error(
          fmt::format("{} gives another shape than when it was compiled", op_.schema().name()));
    }
    const Index bytes = frame.buffers[view.buffer].bytes;
    // Its arguments may have other strides than when it was recorded, and so then may its result.
    if (view.offset == 0 && result.storage_offset() == 0 && View::of(result).has_layout_of(view) &&
        result.storage().resizable() && std::cmp_greater_equal(result.storage().nbytes(), bytes)) {
      frame.hold(view.buffer, result);
    } else {
      frame.hold(view.buffer, at::empty({bytes}, at::kByte));
      view.tensor_on(frame.holders[view.buffer].storage(), view.offset).copy_(result);
    }
  }

  c10::OperatorHandle op_;
  torch::jit::Stack arguments_;
  torch::jit::Stack stack_;
  std::vector<TensorAtView> tensors_;
  std::vector<std::pair<LibtorchCall::Slot, View>> results_;
};

}  // namespace

std::optional<c10::OperatorHandle> out_variant_of(const LibtorchCall& call) {
  static const std::set<std::string_view> kTrusted{
      "aten::_log_softmax", "aten::_log_softmax_backward_data",
      "aten::_softmax",     "aten::_softmax_backward_data",
      "aten::addmm",        "aten::bmm",
      "aten::cat",          "aten::gelu",
      "aten::mm",           "aten::nll_loss_backward"};
  const c10::FunctionSchema& schema = call.op.schema();
  if (schema.returns().size() != 1 || call.result_slots.size() != 1 || schema.is_mutable() ||
      !(call.op.hasTag(at::Tag::pointwise) || kTrusted.contains(schema.name()))) {
    return std::nullopt;
  }
  const auto [first, end] = overloads().equal_range(schema.name());
  for (auto each = first; each != end; ++each) {
    std::optional<c10::OperatorHandle> op = c10::Dispatcher::singleton().findSchema(each->second);
    // One without a kernel of its own would only copy the result.
    if (op && is_out_variant(op->schema(), schema) &&
        op->hasKernelForDispatchKey(c10::DispatchKey::CPU)) {
      return op;
    }
  }
  return std::nullopt;
}

Step libtorch_step(const Node& node, const LibtorchCall& call) { return LibtorchStep(node, call); }

TensorAtView::TensorAtView(const View& view)
    : address_(view),
      tensor_(view.tensor_on(c10::Storage(c10::Storage::use_byte_size_t(), view.extent(),
                                          c10::DataPtr(nullptr, at::kCPU)),
                             0)) {}

const at::Tensor& TensorAtView::in(const Frame& frame) const {
  tensor_.storage().set_data_ptr_noswap({frame.at<std::byte>(address_), at::kCPU});
  return tensor_;
}

}  // namespace millrace::compile
