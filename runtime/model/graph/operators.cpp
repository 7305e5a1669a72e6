#include "runtime/model/graph/operators.h"

#include <millrace/error.h>

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/generic_math.h>
#include <fmt/format.h>
#include <torch/csrc/jit/frontend/function_schema_parser.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <optional>
#include <set>

namespace millrace::graph {
namespace {

using c10::Scalar;

/// Python's arithmetic on sizes. An operator of one argument ignores `b`.
struct Arithmetic {
  /// Null if the result is real even for two whole numbers.
  Scalar (*on_integers)(std::int64_t a, std::int64_t b);
  Scalar (*on_reals)(double a, double b);
};

constexpr Arithmetic for_both(auto function) { return {function, function}; }

std::int64_t divisor(std::int64_t number) {
  if (number == 0) {
    throw Error("a size is divided by zero");
  }
  return number;
}

Scalar whole(double number) { return Scalar(number).toLong(); }

const std::map<std::string_view, Arithmetic>& arithmetic() {
  // Sums and products wrap around, where signed ones would be undefined.
  using Bits = std::uint64_t;
  static const std::map<std::string_view, Arithmetic> kAll{
      {"millrace::add",
       {[](auto a, auto b) -> Scalar { return static_cast<std::int64_t>(Bits(a) + Bits(b)); },
        [](auto a, auto b) -> Scalar { return a + b; }}},
      {"millrace::mul",
       {[](auto a, auto b) -> Scalar { return static_cast<std::int64_t>(Bits(a) * Bits(b)); },
        [](auto a, auto b) -> Scalar { return a * b; }}},
      {"millrace::floordiv",
       {[](auto a, auto b) -> Scalar {
          return b == -1 ? static_cast<std::int64_t>(-Bits(a))
                         : c10::div_floor_integer(a, divisor(b));
        },
        [](auto a, auto b) -> Scalar { return std::floor(a / b); }}},
      {"millrace::truediv", {nullptr, [](auto a, auto b) -> Scalar { return a / b; }}},
      {"millrace::pow", {nullptr, [](auto a, auto b) -> Scalar { return std::pow(a, b); }}},
      {"millrace::floor", {nullptr, [](auto a, auto) { return whole(std::floor(a)); }}},
      {"millrace::ceil", {nullptr, [](auto a, auto) { return whole(std::ceil(a)); }}},
      {"millrace::trunc", {nullptr, [](auto a, auto) { return whole(std::trunc(a)); }}},
      {"millrace::round", {nullptr, [](auto a, auto) { return whole(std::nearbyint(a)); }}},
      {"millrace::min", for_both([](auto a, auto b) -> Scalar { return std::min(a, b); })},
      {"millrace::max", for_both([](auto a, auto b) -> Scalar { return std::max(a, b); })},
      {"millrace::eq", for_both([](auto a, auto b) -> Scalar { return a == b; })},
      {"millrace::ne", for_both([](auto a, auto b) -> Scalar { return a != b; })},
      {"millrace::lt", for_both([](auto a, auto b) -> Scalar { return a < b; })},
      {"millrace::le", for_both([](auto a, auto b) -> Scalar { return a <= b; })},
  };
  return kAll;
}

Operator operator_for(const Arithmetic& function) {
  static const c10::FunctionSchema kSchema =
      torch::jit::parseSchema("millrace::arithmetic(Scalar a, Scalar b=0) -> Scalar");
  return {&kSchema, [function](torch::jit::Stack& stack) {
            const Scalar a = stack.at(0).toScalar();
            const Scalar b = stack.at(1).toScalar();
            const bool is_whole = a.isIntegral(/*includeBool=*/true) &&
                                  b.isIntegral(/*includeBool=*/true) &&
                                  function.on_integers != nullptr;
            stack = {is_whole ? function.on_integers(a.toLong(), b.toLong())
                              : function.on_reals(a.toDouble(), b.toDouble())};
          }};
}

/// Those with a leading underscore are libtorch's own, and may trust their arguments.
bool is_public(const std::string& name) {
  static const std::set<std::string_view> kExceptions{
      "_assert_async", "_assert_scalar", "_is_all_true", "_is_any_true",        "_log_softmax",
      "_softmax",      "_to_copy",       "_unsafe_view", "_local_scalar_dense", "_weight_norm"};
  return !name.starts_with('_') || name.starts_with("__") || kExceptions.contains(name);
}

bool is_tensor_operator(const c10::OperatorHandle& op) {
  // Any other text could name a file.
  static const std::set<std::string_view> kHarmlessTexts{
      "approximate", "assert_msg", "equation", "indexing", "interpolation", "mode", "norm",
      "ord",         "p",          "padding",  "reduce",   "rounding_mode", "side", "UPLO"};
  // These reach past a tensor's numbers, or are kernels that check little.
  constexpr std::array kRefusedWords{"backward", "cudnn",      "fbgemm", "miopen", "mkldnn",
                                     "native_",  "pin_memory", "quant",  "resize", "sparse"};
  const std::string name = op.schema().name().substr(std::string_view("aten::").size());
  const auto is_in_name = [&](const char* word) { return name.find(word) != std::string::npos; };
  const auto is_free_text = [](const c10::Argument& argument) {
    return c10::StringType::get()->isSubtypeOf(*argument.type()) &&
           !kHarmlessTexts.contains(argument.name());
  };
  // The tag marks the operators of libtorch's own table.
  return op.schema().getNamespace() == "aten" && op.hasTag(at::Tag::pt2_compliant_tag) &&
         is_public(name) && !name.starts_with("set_") &&
         (name.starts_with("fake_quantize") || std::ranges::none_of(kRefusedWords, is_in_name)) &&
         std::ranges::none_of(op.schema().arguments(), is_free_text);
}

/// These take lengths or places as a tensor, and read them without calling `item`.
bool reads_values_unseen(const std::string& name) {
  return name.ends_with(".data") || name.ends_with("_sequence") ||
         name.starts_with("aten::ctc_loss") || name.ends_with(".tensor_indices_or_sections");
}

}  // namespace

Operator find_operator(const std::string& name, bool is_trusted) {
  if (const auto found = arithmetic().find(name); found != arithmetic().end()) {
    return operator_for(found->second);
  }
  const std::size_t dot = name.find('.');
  const std::optional<c10::OperatorHandle> op = c10::Dispatcher::singleton().findSchema(
      {name.substr(0, dot), dot == std::string::npos ? "" : name.substr(dot + 1)});
  if (!op) {
    throw InvalidArgument(fmt::format("this libtorch has no operator '{}'", name));
  }
  if (!is_trusted && !is_tensor_operator(*op)) {
    throw InvalidArgument(
        fmt::format("'{}' is not among the tensor operators that a file may call", name));
  }
  return {&op->schema(), [op = *op](torch::jit::Stack& stack) { op.callBoxed(stack); },
          reads_values_unseen(name)};
}

}  // namespace millrace::graph
