#include "runtime/compile/recorder.h"

#include <c10/core/GradMode.h>
#include <c10/util/hash.h>
#include <fmt/format.h>

#include <algorithm>

#include "runtime/model/random.h"

namespace millrace::compile {
namespace {

Index start_of(const at::Tensor& tensor) { return tensor.storage_offset() * tensor.element_size(); }

/// Calls `visit` with each defined tensor in the value, and with its item's number or -1.
template <class Visit>
void for_each_tensor_in(const c10::IValue& value, const Visit& visit) {
  if (value.isTensor() && value.toTensor().defined()) {
    visit(value.toTensor(), -1);
  }
  for (int item = 0; value.isList() && item < std::ssize(value.toListRef()); ++item) {
    if (const c10::IValue& each = value.toListRef()[item];
        each.isTensor() && each.toTensor().defined()) {
      visit(each.toTensor(), item);
    }
  }
}

bool is_number(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->is_wrapped_number();
}

bool only_allocates(const std::string& name) {
  return name.starts_with("aten::empty") || name.starts_with("aten::new_empty");
}

/// Batch norm changes these without saying so in its schema.
bool is_running_statistic(const c10::Argument& argument) {
  return argument.name() == "running_mean" || argument.name() == "running_var";
}

/// False for a call that says that it evaluates.
bool may_train(const LibtorchCall& call) {
  const c10::FunctionSchema& schema = call.op.schema();
  for (const char* flag : {"training", "train", "update"}) {
    if (const std::optional<int> index = schema.argumentIndexWithName(flag)) {
      return !call.arguments[*index].isBool() || call.arguments[*index].toBool();
    }
  }
  return !schema.name().ends_with("_no_training") && !schema.name().ends_with("_no_update");
}

bool has_mask_among(std::span<const c10::IValue> arguments) {
  bool found = false;
  for (const c10::IValue& argument : arguments) {
    for_each_tensor_in(argument, [&](const at::Tensor& tensor, int /*item*/) {
      found = found || tensor.scalar_type() == at::kBool || tensor.scalar_type() == at::kByte;
    });
  }
  return found;
}

std::size_t hash_of(const c10::IValue& value) {
  if (value.isList()) {
    std::size_t hash = value.toListRef().size();
    for (const c10::IValue& item : value.toListRef()) {
      hash = c10::hash_combine(hash, hash_of(item));
    }
    return hash;
  }
  if (!value.isTensor() || !value.toTensor().defined()) {
    const bool is_hashable = value.isScalar() || value.isString();
    return value.isGenerator() ? c10::get_hash(value.internalToPointer())
                               : (is_hashable ? c10::IValue::hash(value) : 0);
  }
  // A number is a new tensor each time. Any other constant is read where it lies.
  const at::Tensor& tensor = value.toTensor();
  return tensor.dim() == 0
             ? c10::get_hash(std::string_view(static_cast<const char*>(tensor.const_data_ptr()),
                                              tensor.element_size()))
             : c10::get_hash(tensor.const_data_ptr());
}

}  // namespace

void Recorder::refuse(const std::string& reason) {
  obstacle_ = obstacle_.empty() ? reason : obstacle_;
  throw Obstacle(reason);
}

void Recorder::note(const at::Tensor& tensor, int buffer, Index start) {
  const c10::Storage& storage = tensor.storage();
  storages_.try_emplace(storage.unsafeGetStorageImpl(), KnownStorage{storage.getWeakStorageImpl()})
      .first->second.parts.push_back({buffer, start});
  is_blank_.resize(graph_.buffers.size());
}

bool Recorder::is_known(const at::Tensor& tensor) const {
  return storages_.contains(tensor.storage().unsafeGetStorageImpl());
}

void Recorder::declare(Role role, const Tensors& tensors) {
  for (int index = 0; index < std::ssize(tensors); ++index) {
    const at::Tensor& tensor = tensors[index];
    if (tensor.defined()) {
      if (!is_plain(tensor)) {
        refuse("a tensor is not dense, or not on the CPU");
      }
      graph_.buffers.push_back({role, index, View::of(tensor).extent()});
      note(tensor, static_cast<int>(graph_.buffers.size()) - 1, start_of(tensor));
    }
    if (role == Role::seed) {
      graph_.seeds.push_back(tensor.defined() ? view_of(tensor) : View());
    }
  }
}

View Recorder::view_of(const at::Tensor& tensor) {
  if (!is_plain(tensor)) {
    refuse("a tensor is not dense, or not on the CPU");
  }
  View view = View::of(tensor, -1, start_of(tensor));
  if (const auto known = storages_.find(tensor.storage().unsafeGetStorageImpl());
      known != storages_.end()) {
    for (const auto [number, start] : known->second.parts) {
      Buffer& buffer = graph_.buffers[number];
      if (buffer.role == Role::temporary) {
        // An operator may have resized it.
        buffer.bytes = std::max(buffer.bytes, view.offset + view.extent());
      }
      if (start <= view.offset && view.offset + view.extent() <= start + buffer.bytes) {
        view.buffer = number;
        view.offset -= start;
        return view;
      }
    }
    if (std::ranges::any_of(known->second.parts, [&](const Part& part) {
          return graph_.buffers[part.buffer].role != Role::constant;
        })) {
      refuse("a view reaches beyond an input, a parameter or a buffer");
    }
  }
  view = graph_.add_constant(tensor);
  note(tensor, view.buffer, start_of(tensor));
  return view;
}

void Recorder::check_operator(const c10::OperatorHandle& op,
                              std::span<const c10::IValue> arguments) {
  const std::string& name = op.schema().name();
  if (!name.starts_with("aten::")) {
    refuse(fmt::format("{} is not one of libtorch's own operators", name));
  }
  if (is_backward_ && op.hasTag(at::Tag::nondeterministic_seeded) && !name.ends_with("_backward")) {
    refuse("the backward pass draws random numbers");
  }
  if (op.hasTag(at::Tag::data_dependent_output)) {
    refuse(fmt::format("{} gives a tensor's value to the host", name));
  }
  // Indexing has the tag for the sake of masks alone.
  if (op.hasTag(at::Tag::dynamic_output_shape) &&
      (name != "aten::index" || has_mask_among(arguments.subspan(1)))) {
    refuse(fmt::format("the shape that {} gives depends on a tensor's values", name));
  }
}

void Recorder::check_write(const View& view) {
  const Role role = graph_.role_of(view);
  if (role == Role::parameter || role == Role::constant) {
    refuse("a pass changes a parameter, or a tensor that is not registered as a buffer");
  }
  is_blank_[view.buffer] = false;
}

void Recorder::check_read(const View& view) {
  if (view && is_blank_[view.buffer] && view.numel() > 0) {
    refuse("a tensor is filled by the host, and not by an operator");
  }
}

Tensors Recorder::take_arguments(LibtorchCall& call, Node& node) {
  Tensors written;
  const bool trains = may_train(call);
  for (int index = 0; index < std::ssize(call.arguments); ++index) {
    const c10::Argument& declared = call.op.schema().arguments()[index];
    c10::IValue& argument = call.arguments[index];
    const bool is_statistic = is_running_statistic(declared) && trains;
    // The backward pass of a batch norm in training is given them, but does not read them.
    if ((is_statistic && is_backward_ && declared.type()->kind() == c10::OptionalType::Kind) ||
        (argument.isGenerator() && is_keyed(argument.toGenerator()))) {
      argument = c10::IValue();
    }
    const bool is_written =
        (declared.alias_info() != nullptr && declared.alias_info()->isWrite()) ||
        (is_statistic && !is_backward_);
    const c10::IValue given = argument;
    if (given.isList()) {
      argument = given.toList().copy();
    }
    for_each_tensor_in(given, [&](const at::Tensor& tensor, int item) {
      if (is_number(tensor) && !is_known(tensor)) {
        return;
      }
      gradient_flags_ = c10::hash_combine(gradient_flags_, tensor.requires_grad() ? 1 : 0);
      node.inputs.push_back(view_of(tensor));
      call.input_slots.push_back({index, item});
      if (is_written) {
        written.push_back(tensor);
      }
      if (item < 0) {
        argument = c10::IValue();
      } else {
        argument.toList().set(item, at::Tensor());
      }
    });
  }
  return written;
}

void Recorder::take_results(std::span<const c10::IValue> results, LibtorchCall& call, Node& node) {
  for (int index = 0; index < std::ssize(results); ++index) {
    for_each_tensor_in(results[index], [&](const at::Tensor& tensor, int item) {
      if (is_plain(tensor) && !is_known(tensor)) {
        graph_.buffers.emplace_back();
        note(tensor, static_cast<int>(graph_.buffers.size()) - 1, 0);
        node.outputs.push_back(view_of(tensor));
        call.result_slots.push_back({index, item});
      }
      view_of(tensor);
    });
  }
}

void Recorder::observe(const c10::OperatorHandle& op, torch::jit::Stack& stack,
                       c10::function_ref<void()> run) {
  const c10::FunctionSchema& schema = op.schema();
  const auto first = std::ssize(stack) - std::ssize(schema.arguments());
  LibtorchCall call{.op = op,
                    .arguments = {stack.begin() + first, stack.end()},
                    .draws = op.hasTag(at::Tag::nondeterministic_seeded)};
  check_operator(op, call.arguments);
  has_run_without_autograd_ = has_run_without_autograd_ || !c10::GradMode::is_enabled();
  Node node{.layer = is_backward_ ? -1 : running_layer()};
  Tensors written = take_arguments(call, node);
  if (op.hasTag(at::Tag::inplace_view)) {
    written.clear();
  }
  for (const at::Tensor& tensor : written) {
    check_write(view_of(tensor));
  }

  run();

  for (const at::Tensor& tensor : written) {
    node.outputs.push_back(view_of(tensor));
    // An `out` argument may only now have got its shape.
    for (View& input : node.inputs) {
      const bool was_resized = input.buffer == node.outputs.back().buffer && input.numel() == 0;
      input = was_resized ? node.outputs.back() : input;
    }
  }
  take_results(std::span(stack).subspan(first), call, node);
  if (only_allocates(schema.name())) {
    std::ranges::for_each(node.outputs, [&](const View& view) { is_blank_[view.buffer] = true; });
    return;
  }
  // A view or a question about sizes leaves nothing to do. An assertion about values does.
  const bool asserts = schema.returns().empty() && !node.inputs.empty() &&
                       schema.name() != "aten::_assert_tensor_metadata";
  if (!node.outputs.empty() || asserts) {
    std::ranges::for_each(node.inputs, [&](const View& view) { check_read(view); });
    node.operation = std::move(call);
    graph_.nodes.push_back(std::move(node));
  }
}

void Recorder::end_pass(const Tensors& results) {
  Node node{.operation = Return{}};
  for (const at::Tensor& result : results) {
    gradient_flags_ =
        c10::hash_combine(gradient_flags_, result.defined() && result.requires_grad() ? 1 : 0);
    check_read(node.inputs.emplace_back(result.defined() ? view_of(result) : View()));
  }
  graph_.nodes.push_back(std::move(node));
  is_backward_ = true;
}

void Recorder::add_gradient(int parameter, const at::Tensor& weight, const at::Tensor& gradient) {
  const View addend = view_of(gradient);
  const View sum = View::of(weight, static_cast<int>(graph_.buffers.size()));
  graph_.buffers.push_back({Role::gradient, parameter, sum.extent()});
  graph_.nodes.push_back({Accumulate{}, {addend}, {sum}});
}

std::size_t Recorder::fingerprint() const {
  std::size_t hash = gradient_flags_;
  const auto add = [&](std::size_t value) { hash = c10::hash_combine(hash, value); };
  for (const Node& node : graph_.nodes) {
    if (const auto* const call = std::get_if<LibtorchCall>(&node.operation)) {
      add(c10::get_hash(call->op, node.layer));
      std::ranges::for_each(call->arguments, add, hash_of);
    }
    for (const std::vector<View>* views : {&node.inputs, &node.outputs}) {
      for (const View& view : *views) {
        add(c10::get_hash(view.buffer, view.offset, at::IntArrayRef(view.sizes),
                          at::IntArrayRef(view.strides), view.dtype));
      }
    }
  }
  std::ranges::for_each(graph_.constants, add, hash_of);
  return hash;
}

void Recorder::check_state_in_backward() {
  const Uses uses(graph_);
  const int end_of_forward = graph_.end_of_forward();
  for (std::size_t buffer = 0; buffer < graph_.buffers.size(); ++buffer) {
    // A later micro-batch's forward pass would come between, which autograd notices.
    if (graph_.buffers[buffer].role == Role::state && !uses.writers[buffer].empty() &&
        !uses.readers[buffer].empty() && uses.readers[buffer].back() > end_of_forward) {
      refuse("the backward pass reads a buffer that the forward pass changes");
    }
  }
}

Graph Recorder::finish() {
  if (!obstacle_.empty()) {
    refuse(obstacle_);
  }
  for (const at::Tensor& constant : graph_.constants) {
    // Nothing else has it, so it was made during the pass, and could be another next time.
    if (constant.dim() > 0 && constant.use_count() == 1 && constant.storage().use_count() == 1) {
      refuse("a tensor is made by the host, and not by an operator");
    }
  }
  check_state_in_backward();
  return std::move(graph_);
}

}  // namespace millrace::compile
