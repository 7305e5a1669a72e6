#include "runtime/model/random.h"

#include <millrace/error.h>

#include <ATen/Context.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_fused_dropout.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <algorithm>
#include <limits>
#include <mutex>
#include <unordered_map>

namespace millrace {
namespace {

// Reserved for code outside libtorch, and no back-end key: with CustomRNGKeyId, operations such as
// layer norm would run their composite kernel in place of the device's own.
constexpr c10::DispatchKey kRngDispatchKey = c10::DispatchKey::DeferredInit;

/// One step of SplitMix64.
std::uint64_t mix(std::uint64_t state, std::uint64_t value) {
  std::uint64_t z = state + (value + 1) * 0x9e3779b97f4a7c15ULL;
  z = (z ^ (z >> 30U)) * 0xbf58476d1ce4e5b9ULL;
  z = (z ^ (z >> 27U)) * 0x94d049bb133111ebULL;
  return z ^ (z >> 31U);
}

std::uint64_t seed_for(const RngKey& key) {
  return mix(mix(mix(mix(0, key.seed), key.step), key.microbatch), key.layer);
}

at::Generator new_generator(at::Device device) {
  at::Generator global = at::globalContext().defaultGenerator(device);
  const std::lock_guard lock(global.mutex());
  return global.clone();
}

thread_local GraphGenerators* graph_generators = nullptr;
thread_local DeferredDraws* deferred_draws = nullptr;

/// Most layers draw nothing, so a generator is seeded only on its first use in a scope.
class ThreadGenerators {
 public:
  void begin_scope(const RngKey& key) {
    key_ = key;
    ++scope_;
  }

  [[nodiscard]] const RngKey& key() const { return key_; }

  const at::Generator& on(at::Device device) {
    if (graph_generators != nullptr) {
      return graph_generators->of(key_.layer, device);
    }
    auto& [generator, seeded_in] = generators_[device];
    if (!generator.defined()) {
      generator = new_generator(device);
    }
    if (std::exchange(seeded_in, scope_) != scope_) {
      generator.set_current_seed(seed_for(key_));
    }
    return generator;
  }

  [[nodiscard]] bool has(const at::Generator& generator) const {
    const auto found = generators_.find(generator.device());
    return found != generators_.end() && found->second.first == generator;
  }

 private:
  RngKey key_;
  std::uint64_t scope_ = 0;
  std::unordered_map<at::Device, std::pair<at::Generator, std::uint64_t>> generators_;
};

thread_local ThreadGenerators generators;

void pass_on(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kRngDispatchKey),
                     stack);
}

const c10::IValue& argument_named(const char* name, const c10::OperatorHandle& op,
                                  const torch::jit::Stack& stack) {
  const c10::FunctionSchema& schema = op.schema();
  return stack.end()[schema.argumentIndexWithName(name).value() - std::ssize(schema.arguments())];
}

bool is_generator(const c10::Argument& argument) {
  const auto optional = argument.type()->cast<c10::OptionalType>();
  return optional && optional->getElementType()->kind() == c10::TypeKind::GeneratorType;
}

void supply_generator(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                      torch::jit::Stack* stack) {
  const std::vector<c10::Argument>& declared = op.schema().arguments();
  const auto arguments = stack->end() - std::ssize(declared);
  c10::IValue& generator =
      arguments[std::ranges::find_if(declared, is_generator) - declared.begin()];
  const auto tensor = std::find_if(arguments, stack->end(), std::mem_fn(&c10::IValue::isTensor));
  const std::string& name = op.schema().name();
  if (deferred_draws != nullptr && (name == "aten::uniform_" || name == "aten::normal_") &&
      tensor->toTensor().dim() > 1) {
    deferred_draws->note(
        tensor->toTensor(),
        [op, rest = torch::jit::Stack(arguments + 1, stack->end())](const at::Tensor& target) {
          torch::jit::Stack call{target};
          call.insert(call.end(), rest.begin(), rest.end());
          op.callBoxed(call);
        });
    stack->erase(arguments + 1, stack->end());
    return;
  }
  // A factory such as `rand` has no tensor yet. It fills one in place, which comes back here.
  if (generator.isNone() && tensor != stack->end()) {
    generator = generators.on(tensor->toTensor().device());
  }
  pass_on(op, keys, stack);
}

/// `native_dropout` takes no generator, but its older twin for CUDA does.
std::tuple<at::Tensor, at::Tensor> keyed_dropout(const at::Tensor& input, double p,
                                                 std::optional<bool> train) {
  const double keep = train.value_or(true) ? 1 - p : 1;
  if (input.is_cuda() && keep > 0 && keep < 1) {
    const auto [output, mask] = at::_fused_dropout(input, keep);
    return {output, mask.view(at::kBool)};
  }
  at::Tensor mask = at::empty_like(input, input.options().dtype(at::kBool)).bernoulli_(keep);
  return {input.mul(mask).mul_(keep > 0 ? 1 / keep : 0), mask};
}

/// CUDA's fused attention draws only from the GPU's default generator. For the time of the launch,
/// that one shares the state of the layer's.
void keyed_attention(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                     torch::jit::Stack* stack) {
  if (argument_named("dropout_p", op, *stack).toDouble() == 0) {
    pass_on(op, keys, stack);
    return;
  }
  const at::Device device = argument_named("query", op, *stack).toTensor().device();
  if (graph_generators != nullptr) {
    graph_generators->used_by_attention = true;
  }
  static std::mutex default_generators;
  const std::lock_guard one_stage_at_a_time(default_generators);
  at::Generator other = generators.on(device);
  at::Generator global = at::globalContext().defaultGenerator(device);
  const auto swap = [&] {
    const std::lock_guard lock(global.mutex());
    global.graphsafe_set_state(std::exchange(other, global.graphsafe_get_state()));
  };
  swap();
  const auto swap_back = c10::make_scope_exit(swap);
  pass_on(op, keys, stack);
}

void check_rnn(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  if (generators.key().must_repeat && argument_named("train", op, *stack).toBool() &&
      argument_named("dropout", op, *stack).toDouble() > 0) {
    throw Error(
        "cuDNN cannot repeat the dropout inside an RNN; turn recomputation off, or put a "
        "Dropout between single-layer RNNs");
  }
  pass_on(op, keys, stack);
}

void register_kernels(torch::Library& library) {
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
    if (op && name.getNamespace() == "aten" &&
        std::ranges::any_of(op->schema().arguments(), is_generator)) {
      library.impl(c10::toString(name).c_str(),
                   torch::CppFunction::makeFromBoxedFunction<&supply_generator>());
    }
  }
  library.impl("native_dropout", &keyed_dropout);
  for (const char* name :
       {"_scaled_dot_product_flash_attention", "_scaled_dot_product_efficient_attention",
        "_scaled_dot_product_cudnn_attention"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&keyed_attention>());
  }
  library.impl("_cudnn_rnn", torch::CppFunction::makeFromBoxedFunction<&check_rnn>());
}

}  // namespace

// At load time: the dispatcher's tables must not change while other threads use them.
TORCH_LIBRARY_IMPL(_, DeferredInit, library) {
  library.fallback(torch::CppFunction::makeFallthrough());
}
TORCH_LIBRARY_IMPL(aten, DeferredInit, library) { register_kernels(library); }

RngScope::RngScope(const RngKey& key) : intercept_(kRngDispatchKey) { generators.begin_scope(key); }

int running_layer() { return generators.key().layer; }

bool is_keyed(const at::Generator& generator) { return generators.has(generator); }

DeferredDraws::DeferredDraws(std::uint64_t seed)
    : seed_(seed), others_({.seed = seed, .layer = -1}) {
  deferred_draws = this;
}

DeferredDraws::~DeferredDraws() { deferred_draws = nullptr; }

void DeferredDraws::note(const at::Tensor& tensor, std::function<void(const at::Tensor&)> draw) {
  draws_[tensor.unsafeGetTensorImpl()] = {tensor, std::move(draw)};
}

void DeferredDraws::defer(std::vector<Layer>& layers, at::ScalarType dtype) const {
  // No training or evaluation has this step.
  RngKey key{.seed = seed_, .step = std::numeric_limits<std::int64_t>::min()};
  for (Layer& layer : layers) {
    key.microbatch = 0;
    for (const auto& [name, parameter] : layer.parameters) {
      ++key.microbatch;
      if (is_placeholder(parameter)) {
        continue;
      }
      if (const auto found = draws_.find(parameter.unsafeGetTensorImpl()); found != draws_.end()) {
        layer.sources[name] = [key, draw = found->second.second, shape = parameter.sizes().vec()] {
          const at::Tensor fresh = at::empty(shape, at::kFloat);
          const RngScope scope(key);
          draw(fresh);
          return fresh;
        };
      } else {
        layer.sources[name] = [small = parameter.variable_data()] { return small.clone(); };
      }
      parameter.set_data(placeholder(parameter.sizes(), dtype));
    }
    ++key.layer;
  }
}

void GraphGenerators::lend_to(c10::function_ref<void()> work) {
  graph_generators = this;
  const auto take_back = c10::make_scope_exit([] { graph_generators = nullptr; });
  work();
}

void GraphGenerators::seed(RngKey key) {
  for (auto& [layer, generator] : by_layer_) {
    key.layer = layer;
    generator.set_current_seed(seed_for(key));
  }
}

std::vector<at::Generator> GraphGenerators::all() const {
  std::vector<at::Generator> all;
  for (const auto& [layer, generator] : by_layer_) {
    all.push_back(generator);
  }
  return all;
}

const at::Generator& GraphGenerators::of(int layer, at::Device device) {
  if (device != memory_) {
    throw Error("it draws random numbers on another device, which a graph would repeat");
  }
  at::Generator& generator = by_layer_[layer];
  if (!generator.defined()) {
    generator = new_generator(device);
  }
  return generator;
}

}  // namespace millrace
