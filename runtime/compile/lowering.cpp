#include "runtime/compile/lowering.h"

#include <ATen/ops/scalar_tensor.h>

#include <cmath>
#include <functional>
#include <map>
#include <numeric>

#include "runtime/compile/call_site.h"
#include "runtime/compile/steps.h"
#include "runtime/kernels/arguments.h"
#include "runtime/kernels/convolution.h"
#include "runtime/kernels/matrix_product.h"

namespace millrace::compile {
namespace {

using kernels::Formula;
using kernels::Function;
using kernels::Pass;

constexpr float kNoBound = std::numeric_limits<float>::quiet_NaN();

bool is_absent_or_vector(const View& view, Index size) {
  return !view || (view.dtype == at::kFloat && view.numel() == size && view.is_contiguous() &&
                   (view.dim() == 0 || view.sizes.back() == size));
}

kernels::Pixels pixels_of(const View& images) {
  return {images.numel() / images.sizes[1], images.sizes[1]};
}

/// Each of its rules appends the nodes for one call and returns true. If it returns false, what
/// it has appended is dropped.
class Lowering {
 public:
  explicit Lowering(Graph& graph) : graph_(graph), uses_(graph) {}

  void run() {
    recorded_ = std::exchange(graph_.nodes, {});
    for (Node& node : recorded_) {
      layer_ = node.layer;
      const std::size_t before = graph_.nodes.size();
      if (!node.is<LibtorchCall>() || !lower_call(node)) {
        graph_.nodes.resize(before);
        graph_.nodes.push_back(node);
      }
    }
  }

 private:
  using Rule = std::function<bool(Lowering&, const CallSite&)>;
  static const std::map<std::string_view, Rule>& rules();

  bool lower_call(Node& node) {
    const c10::OperatorName& name = node.as<LibtorchCall>()->op.operator_name();
    std::string_view base = std::string_view(name.name).substr(std::string_view("aten::").size());
    // In place, it does the same.
    base.remove_suffix(base.ends_with('_') ? 1 : 0);
    const auto rule =
        rules().find(name.overload_name.empty() ? std::string(base)
                                                : std::string(base) + "." + name.overload_name);
    return rule != rules().end() && !node.outputs.empty() && rule->second(*this, CallSite(node));
  }

  void emit(Operation operation, std::vector<View> inputs, std::vector<View> outputs) {
    graph_.nodes.push_back({std::move(operation), std::move(inputs), std::move(outputs), layer_});
  }

  static bool has_floats(const View& view) {
    return view && view.dtype == at::kFloat && view.numel() > 0;
  }

  View constant(double number) {
    return graph_.add_constant(at::scalar_tensor(number, at::kFloat));
  }

  /// A tensor or a number.
  View operand(const CallSite& call, int argument) {
    const View view = call.tensor(argument);
    return view ? view : constant(call.number(argument));
  }

  /// `source` in the layout of `dense`, which takes a copy if it has another. Undefined if no
  /// kernel can make that copy.
  View rearranged(const View& source, const View& dense) {
    if (source.has_layout_of(dense)) {
      return source;
    }
    if (!has_floats(source) || !plan_map({}, source, source, dense)) {
      return {};
    }
    View copy = graph_.add_temporary(dense);
    emit(Map{}, {source, source}, {copy});
    return copy;
  }

  View as_channels_last(const View& images) { return rearranged(images, images.channels_last()); }

  bool map(const Formula& formula, View a, View b, const View& result) {
    if (!has_floats(a) || !has_floats(b) || !has_floats(result)) {
      return false;
    }
    a = a.broadcast_to(result.sizes);
    b = b.broadcast_to(result.sizes);
    if (!plan_map(formula, a, b, result)) {
      if (!result.is_dense()) {
        return false;
      }
      const bool is_unary = a.buffer == b.buffer && a.offset == b.offset && a.has_layout_of(b);
      const auto fitted = [&](const View& view) {
        return plan_map({Function::add}, view, view, result) ? view : rearranged(view, result);
      };
      a = fitted(a);
      b = is_unary ? a : fitted(b);
      if (!a || !b || !plan_map(formula, a, b, result)) {
        return false;
      }
    }
    emit(Map{formula}, {a, b}, {result});
    return true;
  }

  bool unary(const Formula& formula, const View& a, const CallSite& call) {
    return map(formula, a, a, call.output());
  }

  bool binary(const Formula& formula, const CallSite& call) {
    return has_floats(call.output()) &&
           map(formula, operand(call, 0), operand(call, 1), call.output());
  }

  bool fill(const CallSite& call, double number) {
    return has_floats(call.output()) && unary({}, constant(number), call);
  }

  bool add(const CallSite& call, float sign) {
    const View& counter = call.output();
    if (counter.dtype == at::kLong && counter.numel() == 1 && !call.result(0) && !call.tensor(1)) {
      emit(Increment{std::llround(sign * call.number(1) * call.number(2))}, {counter}, {counter});
      return true;
    }
    return has_floats(call.output()) &&
           binary({Function::add, sign * static_cast<float>(call.number(2))}, call);
  }

  bool power(const CallSite& call) {
    const double exponent = has_floats(call.output()) ? call.number(1) : 0;
    return (exponent == 2 || exponent == 3) &&
           unary({exponent == 2 ? Function::multiply : Function::cube}, call.tensor(0), call);
  }

  /// Over dimensions that are adjacent in memory, and not the innermost.
  bool sum(const CallSite& call, bool is_mean) {
    const View input = call.tensor(0);
    View output = call.output();
    const at::DimVector dimensions = call.integers(1);
    if (!has_floats(input) || !has_floats(output) || !input.is_dense() || input.dim() == 0 ||
        dimensions.empty()) {
      return false;
    }
    std::vector<bool> is_summed(input.dim());
    for (const Index dimension : dimensions) {
      is_summed[c10::maybe_wrap_dim(dimension, input.dim())] = true;
    }
    for (Index i = 0; output.dim() < input.dim(); ++i) {
      if (is_summed[i]) {
        output.sizes.insert(output.sizes.begin() + i, 1);
        output.strides.insert(output.strides.begin() + i, 0);
      }
    }
    std::vector<Index> order(input.dim());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, {}, [&](Index i) { return input.strides[i]; });
    Sum total{1, {1, 1}, 1};
    for (const Index i : order) {
      const Index size = input.sizes[i];
      const Index kept = total.groups * total.pixels.channels;
      if (size > 1 && (is_summed[i] ? total.groups > 1 : output.strides[i] != kept)) {
        return false;
      }
      (is_summed[i] ? total.pixels.count
                    : (total.pixels.count > 1 ? total.groups : total.pixels.channels)) *= size;
    }
    total.scale = is_mean ? 1 / static_cast<double>(total.pixels.count) : 1;
    emit(total, {input}, {call.output()});
    return total.pixels.channels >= 4;
  }

  bool product(View a, View b, const View& bias, View c) {
    if (!has_floats(a) || !has_floats(b) || !has_floats(c) || !c.is_contiguous() ||
        !is_absent_or_vector(bias, c.sizes.back()) || !has_matrices(a) || !has_matrices(b) ||
        !kernels::beats_libtorch(product_sizes(a, b))) {
      return false;
    }
    emit(MatrixProduct{}, {std::move(a), std::move(b), bias, {}}, {std::move(c)});
    return true;
  }

  /// `first` is the position of the stride.
  static std::optional<kernels::Geometry> geometry_of(const CallSite& call, const View& input,
                                                      const View& weight, int first) {
    const std::optional<kernels::Geometry> g = kernels::convolution_geometry(
        input.sizes, weight.sizes,
        {call.integers(first), call.integers(first + 1), call.integers(first + 2)},
        call[first + 5].toInt());
    const bool is_transposed = call[first + 3].toBool();
    return g && !is_transposed && has_floats(input) && has_floats(weight) &&
                   weight.is_channels_last() && kernels::beats_libtorch(*g)
               ? g
               : std::nullopt;
  }

  bool convolution(const CallSite& call) {
    const auto g = geometry_of(call, call.tensor(0), call.tensor(1), 3);
    if (!g || !call.output().is_channels_last() ||
        !is_absent_or_vector(call.tensor(2), g->filters)) {
      return false;
    }
    const View input = as_channels_last(call.tensor(0));
    emit(Convolution{*g, Pass::output}, {input, call.tensor(1), call.tensor(2), {}},
         {call.output()});
    return static_cast<bool>(input);
  }

  bool convolution_backward(const CallSite& call) {
    const auto g = geometry_of(call, call.tensor(1), call.tensor(2), 4);
    const auto fits = [](const View& result) { return !result || result.is_channels_last(); };
    if (!g || !fits(call.result(0)) || !fits(call.result(1))) {
      return split_convolution_backward(call);
    }
    const View gradient = as_channels_last(call.tensor(0));
    const View input = call.result(1) ? as_channels_last(call.tensor(1)) : call.tensor(1);
    if (!gradient || !input) {
      return false;
    }
    if (call.result(2)) {
      emit(Sum{1, pixels_of(gradient), 1}, {gradient}, {call.result(2)});
    }
    if (call.result(1)) {
      emit(Convolution{*g, Pass::weight_gradient}, {gradient, input, {}, {}}, {call.result(1)});
    }
    // Last, so that the next layer finds it in the cache.
    if (call.result(0)) {
      emit(Convolution{*g, Pass::input_gradient}, {gradient, call.tensor(2), {}, {}},
           {call.result(0)});
    }
    return true;
  }

  /// Into a call for the weight and the bias and one for the input, as a split pass needs them.
  bool split_convolution_backward(const CallSite& call) {
    if (!call.result(0) || call.node().outputs.size() == 1) {
      return false;
    }
    for (const bool is_for_input : {false, true}) {
      Node half = call.node();
      LibtorchCall& part = *half.as<LibtorchCall>();
      const auto keep = [&](auto& list) {
        list.erase(list.begin() + (is_for_input ? 1 : 0),
                   is_for_input ? list.end() : list.begin() + 1);
      };
      keep(half.outputs);
      keep(part.result_slots);
      part.arguments.back() = c10::List<bool>(
          {is_for_input, !is_for_input && call.result(1), !is_for_input && call.result(2)});
      graph_.nodes.push_back(std::move(half));
    }
    return true;
  }

  static bool can_normalize(const CallSite& call, const View& images,
                            std::initializer_list<int> vectors) {
    return has_floats(images) && images.is_channels_last() && images.sizes[1] > 1 &&
           std::ranges::all_of(vectors, [&](int argument) {
             return is_absent_or_vector(call.tensor(argument), images.sizes[1]);
           });
  }

  bool batch_norm(const CallSite& call) {
    const View images = call.tensor(0);
    const bool trains = call[5].toBool();
    const double epsilon = call[7].toDouble();
    if (!can_normalize(call, images, {1, 2, 3, 4}) || !call.result(0).has_layout_of(images) ||
        !(epsilon > 0) || (trains ? pixels_of(images).count == 1 : !call.tensor(4))) {
      return false;
    }
    View mean = call.result(1);
    View inverse = call.result(2);
    if (trains) {
      emit(Statistics{pixels_of(images), epsilon, call[6].toDouble()},
           {images, call.tensor(3), call.tensor(4)},
           {mean, inverse, call.tensor(3), call.tensor(4)});
    } else {
      mean = call.tensor(3);
      inverse = graph_.add_temporary(mean);
      emit(InverseDeviation{epsilon}, {call.tensor(4)}, {inverse});
    }
    emit(Normalize{pixels_of(images)}, {images, mean, inverse, call.tensor(1), call.tensor(2), {}},
         {call.result(0)});
    return true;
  }

  bool batch_norm_backward(const CallSite& call) {
    const View images = call.tensor(1);
    if (!call[7].toBool() || !can_normalize(call, images, {2, 5, 6}) || !call.tensor(5) ||
        !call.tensor(6) || (call.result(0) && !call.result(0).has_layout_of(images))) {
      return false;
    }
    const View gradient = as_channels_last(call.tensor(0));
    emit(NormalizeBackward{pixels_of(images)},
         {images, call.tensor(5), call.tensor(6), call.tensor(2), {}, gradient, {}},
         {call.result(0), call.result(1), call.result(2), {}});
    return static_cast<bool>(gradient);
  }

  /// Its indices are narrower than libtorch's, so only its own backward pass may read them.
  bool max_pool(const CallSite& call) {
    const View images = call.tensor(0);
    View indices = call.result(1);
    const auto g = kernels::pooling_geometry(
        images.sizes, call.integers(1), {call.integers(2), call.integers(3), call.integers(4)});
    const auto is_its_backward = [&](int reader) {
      const LibtorchCall* const other = recorded_[reader].as<LibtorchCall>();
      return other != nullptr &&
             other->op.schema().name() == "aten::max_pool2d_with_indices_backward" &&
             CallSite(recorded_[reader]).output().is_channels_last() &&
             can_rearrange(CallSite(recorded_[reader]).tensor(0));
    };
    if (!g || call[5].toBool() || !has_floats(images) || !images.is_channels_last() ||
        !call.result(0).is_channels_last() ||
        !std::ranges::all_of(uses_.readers[indices.buffer], is_its_backward)) {
      return false;
    }
    indices.dtype = at::kInt;
    indices = graph_.add_temporary(indices.channels_last());
    pooled_.emplace(call.result(1).buffer, std::pair(indices, *g));
    emit(MaxPool{*g}, {images}, {call.result(0), indices});
    return true;
  }

  static bool can_rearrange(const View& images) {
    return plan_map({}, images, images, images.channels_last()).has_value();
  }

  bool max_pool_backward(const CallSite& call) {
    const auto pooled = pooled_.find(call.tensor(7).buffer);
    if (pooled == pooled_.end()) {
      return false;
    }
    const auto& [indices, g] = pooled->second;
    emit(MaxPoolBackward{g}, {as_channels_last(call.tensor(0)), indices}, {call.output()});
    return true;
  }

  bool embedding_backward(const CallSite& call) {
    const View indices = call.tensor(1);
    const View gradient = rearranged(call.tensor(0), call.tensor(0).contiguous());
    emit(EmbeddingBackward{call[3].toInt()}, {gradient, indices}, {call.output()});
    const bool scales_by_frequency = call[4].toBool();
    return has_floats(gradient) && indices.dtype == at::kLong && indices.is_contiguous() &&
           call.output().is_contiguous() && !scales_by_frequency;
  }

  Graph& graph_;
  std::vector<Node> recorded_;
  /// Of the recorded nodes.
  const Uses uses_;
  int layer_ = -1;
  /// By the buffer of libtorch's indices.
  std::map<int, std::pair<View, kernels::Geometry>> pooled_;
};

const std::map<std::string_view, Lowering::Rule>& Lowering::rules() {
  using Self = Lowering&;
  using Call = const CallSite&;
  const auto unary = [](Formula formula) -> Rule {
    return [=](Self self, Call call) { return self.unary(formula, call.tensor(0), call); };
  };
  const auto binary = [](Function function) -> Rule {
    return [=](Self self, Call call) { return self.binary({function}, call); };
  };
  const auto fill = [](double number) -> Rule {
    return [=](Self self, Call call) { return self.fill(call, number); };
  };
  const auto add = [](float sign) -> Rule {
    return [=](Self self, Call call) { return self.add(call, sign); };
  };
  const auto bounds = [](Function function, Call call, int first) {
    return Formula{function, 1, static_cast<float>(call.number(first)),
                   static_cast<float>(call.number(first + 1))};
  };
  const auto product = [](Self self, Call call) {
    return self.product(call.tensor(0), call.tensor(1), {}, call.output());
  };
  static const std::map<std::string_view, Rule> kRules{
      {"clone", unary({})},
      {"copy", [](Self self, Call call) { return self.unary({}, call.tensor(1), call); }},
      {"zero", fill(0)},
      {"zeros", fill(0)},
      {"new_zeros", fill(0)},
      {"zeros_like", fill(0)},
      {"add.Tensor", add(1)},
      {"add.Scalar", add(1)},
      {"sub.Tensor", add(-1)},
      {"mul.Tensor", binary(Function::multiply)},
      {"mul.Scalar", binary(Function::multiply)},
      {"div.Tensor", binary(Function::divide)},
      {"div.Scalar", binary(Function::divide)},
      {"pow.Tensor_Scalar", &Lowering::power},
      {"relu", unary({Function::clamp, 1, 0, kNoBound})},
      {"hardsigmoid", unary({Function::hardsigmoid})},
      {"hardswish", unary({Function::hardswish})},
      {"hardtanh",
       [=](Self self, Call call) {
         return self.unary(bounds(Function::clamp, call, 1), call.tensor(0), call);
       }},
      {"threshold_backward",
       [](Self self, Call call) {
         return self.binary(
             {Function::clamp_backward, 1, static_cast<float>(call.number(2)), kNoBound}, call);
       }},
      {"hardtanh_backward",
       [=](Self self, Call call) {
         return self.binary(bounds(Function::clamp_backward, call, 2), call);
       }},
      {"hardsigmoid_backward", binary(Function::hardsigmoid_backward)},
      {"hardswish_backward", binary(Function::hardswish_backward)},
      {"tanh_backward", binary(Function::tanh_backward)},
      {"sum.dim_IntList", [](Self self, Call call) { return self.sum(call, /*is_mean=*/false); }},
      {"mean.dim", [](Self self, Call call) { return self.sum(call, /*is_mean=*/true); }},
      {"mm", product},
      {"bmm", product},
      {"addmm",
       [](Self self, Call call) {
         return call.result(0) && has_floats(call.output()) && call.number(3) == 1 &&
                call.number(4) == 1 &&
                self.product(call.tensor(1), call.tensor(2), call.tensor(0), call.output());
       }},
      {"convolution", &Lowering::convolution},
      {"convolution_backward", &Lowering::convolution_backward},
      {"native_batch_norm", &Lowering::batch_norm},
      {"native_batch_norm_backward", &Lowering::batch_norm_backward},
      {"max_pool2d_with_indices", &Lowering::max_pool},
      {"max_pool2d_with_indices_backward", &Lowering::max_pool_backward},
      {"embedding_dense_backward", &Lowering::embedding_backward},
  };
  return kRules;
}

}  // namespace

void lower(Graph& graph) { Lowering(graph).run(); }

}  // namespace millrace::compile
