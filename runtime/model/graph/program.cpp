#include "runtime/model/graph/program.h"

#include <millrace/error.h>

#include <ATen/ScalarOps.h>
#include <ATen/core/jit_type.h>
#include <c10/core/GradMode.h>
#include <fmt/format.h>

#include <algorithm>
#include <limits>

#include "runtime/model/run.h"

namespace millrace::graph {
namespace {

using c10::TypeKind;

/// A program's inputs, and a node's results.
constexpr int kMostTensorsAtOnce = 4096;
constexpr std::size_t kMostValues = 1 << 20;

c10::TypePtr without_optional(const c10::TypePtr& type) {
  const auto optional = type->cast<c10::OptionalType>();
  return optional ? optional->getElementType() : type;
}

bool is_tensor_or_number(TypeKind kind) {
  return kind == TypeKind::TensorType || kind == TypeKind::IntType ||
         kind == TypeKind::SymIntType || kind == TypeKind::FloatType ||
         kind == TypeKind::BoolType || kind == TypeKind::NumberType;
}

/// Python passes a number for any of these types.
c10::IValue converted(const c10::IValue& value, TypeKind kind) {
  switch (kind) {
    case TypeKind::TensorType:
      return value.isTensor() || value.isNone()
                 ? value
                 : at::native::wrapped_scalar_tensor(value.toScalar());
    case TypeKind::IntType:
      return value.toScalar().toLong();
    case TypeKind::FloatType:
      return value.toScalar().toDouble();
    case TypeKind::BoolType:
      return value.toScalar().toBool();
    default:
      return value.toScalar();
  }
}

/// JSON has no words for the numbers that are not finite, so those are texts.
std::optional<c10::IValue> number_in(const Json& json) {
  using Limits = std::numeric_limits<double>;
  if (json.is_boolean()) {
    return json.get<bool>();
  }
  if (json.is_number()) {
    return json.is_number_integer() ? c10::IValue(json.get<std::int64_t>()) : json.get<double>();
  }
  if (json == "inf" || json == "-inf") {
    return json == "inf" ? Limits::infinity() : -Limits::infinity();
  }
  return json == "nan" ? std::optional<c10::IValue>(Limits::quiet_NaN()) : std::nullopt;
}

std::optional<c10::IValue> named_constant(const std::string& text, TypeKind kind) {
  static const std::map<std::string_view, at::MemoryFormat> kFormats{
      {"contiguous_format", at::MemoryFormat::Contiguous},
      {"preserve_format", at::MemoryFormat::Preserve},
      {"channels_last", at::MemoryFormat::ChannelsLast},
      {"channels_last_3d", at::MemoryFormat::ChannelsLast3d}};
  if (kind == TypeKind::ScalarTypeType) {
    return dtype_named(text);
  }
  if (kind == TypeKind::MemoryFormatType && kFormats.contains(text)) {
    return kFormats.at(text);
  }
  return kind == TypeKind::StringType ? std::optional<c10::IValue>(text) : std::nullopt;
}

}  // namespace

at::ScalarType dtype_named(const std::string& name) {
  const auto found = c10::getStringToDtypeMap().find(name);
  if (found == c10::getStringToDtypeMap().end() ||
      !(c10::isIntegralType(found->second, /*includeBool=*/true) ||
        c10::isFloatingType(found->second) || c10::isComplexType(found->second))) {
    throw InvalidArgument(fmt::format("'{}' is no dtype", name));
  }
  return found->second;
}

at::Tensor StoredTensor::on(at::Device device) {
  if (!is_constant_ || tensor_.device() == device) {
    return tensor_;
  }
  const std::lock_guard lock(mutex_);
  // The user may have changed it in place.
  if (!tensor_.is_inference() && version_ != tensor_._version()) {
    version_ = tensor_._version();
    copies_.clear();
  }
  at::Tensor& copy = copies_[device];
  return copy.defined() ? copy : copy = tensor_.to(device);
}

Program::Program(const ProgramSpec& spec, const StoredTensors& tensors, bool is_trusted)
    : inputs_(spec.inputs), outputs_(spec.outputs) {
  if (spec.inputs > kMostTensorsAtOnce) {
    throw InvalidArgument(fmt::format("it takes more than {} tensors", kMostTensorsAtOnce));
  }
  for (const std::string& key : spec.tensors) {
    if (!tensors.contains(key)) {
      throw InvalidArgument(fmt::format("it uses the tensor '{}', which it does not have", key));
    }
    tensors_.push_back(tensors.at(key));
  }
  std::vector<int> last_use(inputs_ + tensors_.size(), -1);
  for (const NodeSpec& node : spec.nodes) {
    if (node.results > kMostTensorsAtOnce || last_use.size() > kMostValues) {
      throw InvalidArgument(fmt::format("it has more than {} values, or {} from one node",
                                        kMostValues, kMostTensorsAtOnce));
    }
    Node parsed = parse_node(node, is_trusted, last_use);
    last_use.resize(last_use.size() + node.results, static_cast<int>(nodes_.size()));
    nodes_.push_back(std::move(parsed));
  }
  for (const int output : outputs_) {
    if (output >= std::ssize(last_use)) {
      throw InvalidArgument(fmt::format("it gives the value {}, which it does not have", output));
    }
    last_use[output] = -1;
  }
  for (int value = 0; value < std::ssize(last_use); ++value) {
    if (last_use[value] >= 0) {
      nodes_[last_use[value]].released.push_back(value);
    }
  }
}

Program::Node Program::parse_node(const NodeSpec& spec, bool is_trusted,
                                  std::vector<int>& last_use) const {
  Node node{
      .op = find_operator(spec.op, is_trusted), .results = spec.results, .no_grad = spec.no_grad};
  if (!spec.autocast.empty()) {
    node.autocast = spec.autocast == "off" ? at::ScalarType::Undefined : dtype_named(spec.autocast);
  }
  std::size_t given = 0;
  for (const c10::Argument& declared : node.op.schema->arguments()) {
    const c10::TypePtr type = without_optional(declared.type());
    const auto json = spec.args.find(declared.name());
    if (json != spec.args.end()) {
      ++given;
      try {
        node.arguments.push_back(
            parse_argument(*json, declared.type(), declared.real_type(), last_use));
      } catch (const InvalidArgument& error) {
        throw InvalidArgument(
            fmt::format("'{}' of {}: {}", declared.name(), spec.op, error.what()));
      }
    } else if (declared.default_value() || type->kind() == TypeKind::DeviceObjType) {
      node.arguments.push_back({type, declared.default_value().value_or(c10::IValue())});
    } else {
      throw InvalidArgument(fmt::format("{} lacks its argument '{}'", spec.op, declared.name()));
    }
  }
  if (given != spec.args.size()) {
    throw InvalidArgument(fmt::format("{} is given an argument that it does not take", spec.op));
  }
  return node;
}

Program::Argument Program::parse_argument(const Json& json, const c10::TypePtr& type,
                                          const c10::TypePtr& real_type,
                                          std::vector<int>& last_use) const {
  Argument argument{without_optional(type)};
  const c10::TypePtr real = without_optional(real_type);
  if (json.is_null() && type->kind() == TypeKind::OptionalType) {
    return argument;
  }
  if (json.is_array() && real->kind() == TypeKind::ListType) {
    for (const Json& item : json) {
      argument.items.push_back(
          parse_argument(item, argument.type->containedType(0), real->containedType(0), last_use));
    }
    if (std::ranges::all_of(argument.items, [](const Argument& item) { return item.value < 0; })) {
      return {argument.type, list_of(argument, {}, at::kCPU)};
    }
    return argument;
  }
  if (is_tensor_or_number(real->kind())) {
    if (const std::optional<c10::IValue> number = number_in(json)) {
      return {argument.type, converted(*number, argument.type->kind())};
    }
    const Json value = json.is_object() ? json.value("value", Json()) : Json();
    if (rules::kIndex.holds(value) && value < last_use.size()) {
      argument.value = value;
      last_use[argument.value] = static_cast<int>(nodes_.size());
      return argument;
    }
  }
  if (const auto named = json.is_string() ? named_constant(json, real->kind()) : std::nullopt) {
    return {argument.type, *named};
  }
  throw InvalidArgument(fmt::format("it must be {}, or an earlier value", real_type->repr_str()));
}

c10::IValue Program::evaluate(const Argument& argument, const Values& values, at::Device device) {
  const TypeKind kind = argument.type->kind();
  if (argument.value >= 0) {
    return converted(values[argument.value], kind);
  }
  if (kind == TypeKind::DeviceObjType) {
    return device;
  }
  return argument.items.empty() ? argument.constant : list_of(argument, values, device);
}

c10::IValue Program::list_of(const Argument& argument, const Values& values, at::Device device) {
  c10::impl::GenericList list(argument.type->containedType(0));
  for (const Argument& item : argument.items) {
    list.push_back(evaluate(item, values, device));
  }
  return list;
}

void Program::call(const Node& node, Values& values, at::Device device) {
  torch::jit::Stack stack;
  stack.reserve(node.arguments.size());
  for (const Argument& argument : node.arguments) {
    stack.push_back(evaluate(argument, values, device));
  }
  const c10::AutoGradMode grad_mode(c10::GradMode::is_enabled() && !node.no_grad);
  std::optional<Autocast> autocast;
  if (const std::optional<at::ScalarType> type = node.autocast) {
    const bool is_on = *type != at::ScalarType::Undefined;
    autocast.emplace(device.type(), is_on, is_on ? *type : at::kBFloat16);
  }
  node.op.call(stack);

  const std::size_t end = values.size() + node.results;
  for (c10::IValue& result : stack) {
    if (result.isList()) {
      std::ranges::copy(result.toListRef(), std::back_inserter(values));
    } else {
      values.push_back(std::move(result));
    }
  }
  if (values.size() != end) {
    throw Error(fmt::format("{} gives another number of tensors than when it was exported",
                            node.op.schema->name()));
  }
  for (const int value : node.released) {
    values[value] = c10::IValue();
  }
}

Tensors Program::run(const Tensors& inputs) const {
  if (inputs.size() != inputs_) {
    throw InvalidArgument(fmt::format("it takes {} tensor(s), not {}", inputs_, inputs.size()));
  }
  const at::Device device = inputs.front().device();
  Values values(inputs.begin(), inputs.end());
  for (const auto& tensor : tensors_) {
    values.emplace_back(tensor->on(device));
  }
  for (const Node& node : nodes_) {
    call(node, values, device);
  }
  Tensors outputs;
  for (const int output : outputs_) {
    outputs.push_back(values[output].toTensor());
  }
  return outputs;
}

}  // namespace millrace::graph
