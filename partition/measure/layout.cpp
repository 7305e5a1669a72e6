#include "partition/measure/layout.h"

#include <millrace/error.h>

#include <ATen/Context.h>

#include <algorithm>

#include "runtime/kernels/own_kernels.h"
#include "runtime/model/run.h"

namespace millrace {
namespace {

bool is_float_image(const at::Tensor& tensor) {
  return tensor.dim() == 4 && tensor.scalar_type() == at::kFloat;
}

/// Equal but for rounding, which a deep network in bfloat16 makes a few percent.
bool agree(const at::Tensor& a, const at::Tensor& b) {
  constexpr double kTolerance = 0.05;
  const at::Tensor reference = a.to(at::kFloat);
  return a.sizes() == b.sizes() && reference.sub(b.to(at::kFloat)).norm().item<double>() <=
                                       kTolerance * reference.norm().item<double>();
}

bool runs_own_kernels(const DryRun& dry_run) {
  return dry_run.stream.device().is_cpu() && dry_run.options.own_kernels && OwnKernels::available();
}

/// With a stride, libtorch 2.11's channels-last kernel for its gradient writes beyond its memory.
bool is_narrow_pointwise(const at::Tensor& weight) {
  return is_float_image(weight) && weight.size(1) < 16 && weight.size(2) * weight.size(3) == 1;
}

bool has_weight_that(bool (*is_wanted)(const at::Tensor&), std::span<const Layer> layers) {
  return std::ranges::any_of(layers, [&](const Layer& layer) {
    return std::ranges::any_of(layer.parameters, is_wanted, &NamedTensor::tensor);
  });
}

/// Channels-last saves rearranging the activations, but makes rearranging the weights dearer.
/// This is also the dry run of both passes.
bool activations_matter(const DryRun& dry_run) {
  constexpr std::int64_t kMostWeightsPerActivation = 4;
  std::int64_t weights = 0;
  std::int64_t activations = 0;
  dry_run.walk([&](LayerRun& current) {
    current.forward(/*checks_loss=*/true);
    current.backward(current.seeds());
    const Tensors& outputs = current.output().tensors;
    for (const auto& [name, parameter] : current.layer().parameters) {
      if (is_float_image(parameter)) {
        weights += parameter.numel();
        activations += outputs.empty() ? 0 : outputs.front().numel();
      }
    }
  });
  // Our kernels read the weights as they lie.
  return runs_own_kernels(dry_run) || weights <= kMostWeightsPerActivation * activations;
}

}  // namespace

bool suits_channels_last(const DryRun& dry_run) {
  // oneDNN's convolutions are channels-last inside; cuDNN's only on the tensor cores.
  const bool kernels_gain =
      dry_run.stream.device().is_cpu() || dry_run.options.autocast_bfloat16 ||
      at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::CONV) ==
          at::Float32Precision::TF32;
  const bool is_unsafe = dry_run.stream.device().is_cpu() && !runs_own_kernels(dry_run) &&
                         has_weight_that(is_narrow_pointwise, dry_run.layers);
  // The dry run does not run a user's own update, which may well call `view`.
  const bool untried = std::holds_alternative<CustomOptimizer>(dry_run.options.optimizer);
  if (!kernels_gain || !has_weight_that(is_float_image, dry_run.layers) || is_unsafe || untried) {
    return false;
  }
  DryRun contiguous = dry_run;
  contiguous.channels_last = false;
  DryRun channels_last = dry_run;
  channels_last.channels_last = true;
  try {
    return activations_matter(channels_last) &&
           std::ranges::equal(contiguous.predict().tensors, channels_last.predict().tensors, agree);
  } catch (const LayerFailure&) {
    return false;
  } catch (const Error&) {
    return false;
  }
}

}  // namespace millrace
