#include "partition/measure/footprint.h"

#include <torch/csrc/profiler/orchestration/observer.h>

#include <algorithm>
#include <map>
#include <mutex>

namespace millrace {
namespace {

namespace profiler = torch::profiler::impl;

/// Follows one thread's allocations on one device. libtorch's allocators report to the thread's
/// profiler, so nothing global changes.
class Meter final : public profiler::ProfilerStateBase {
 public:
  explicit Meter(at::Device memory)
      : ProfilerStateBase(profiler::ProfilerConfig(profiler::ProfilerState::Disabled, false,
                                                   /*profile_memory=*/true)),
        memory_(memory) {}

  [[nodiscard]] std::int64_t held() const { return held_; }
  /// The most that was held since the last call.
  std::int64_t take_peak() { return std::exchange(peak_, held_); }

 private:
  void reportMemoryUsage(void* /*memory*/, std::int64_t bytes, std::size_t /*total_allocated*/,
                         std::size_t /*total_reserved*/, at::Device device) override {
    if (device.type() == memory_.type()) {
      const std::lock_guard lock(state_mutex_);
      held_ += bytes;
      peak_ = std::max(peak_, held_);
    }
  }
  profiler::ActiveProfilerType profilerType() override {
    return profiler::ActiveProfilerType::NONE;
  }

  at::Device memory_;
  std::int64_t held_ = 0;
  std::int64_t peak_ = 0;
};

std::int64_t bytes_of(const at::Tensor& tensor) { return tensor.numel() * tensor.element_size(); }

/// Memory that a layer's inputs or outputs lie in.
struct Block {
  std::int64_t bytes = 0;
  bool is_input = false;
  bool is_output = false;
  bool saved_earlier = false;
  /// References that the backward pass gave up, and so had saved.
  std::int64_t released = 0;
};

class Blocks {
 public:
  Block& of(const at::Tensor& tensor) {
    if (!tensor.has_storage()) {
      return blocks_[tensor.unsafeGetTensorImpl()];
    }
    Block& block = blocks_[tensor.storage().unsafeGetStorageImpl()];
    block.bytes = static_cast<std::int64_t>(tensor.storage().nbytes());
    return block;
  }

  /// Autograd saves either a tensor itself, or another one with the same memory.
  void count_references(const LayerRun& layer, int sign) {
    for (const Tensors* tensors : {&layer.inputs(), &layer.output().tensors}) {
      for (const at::Tensor& tensor : *tensors) {
        const std::size_t aliases = tensor.has_storage() ? tensor.storage().use_count() : 0;
        of(tensor).released += sign * static_cast<std::int64_t>(tensor.use_count() + aliases);
      }
    }
  }

  [[nodiscard]] std::int64_t sum(bool (*counts)(const Block&)) const {
    std::int64_t bytes = 0;
    for (const auto& [memory, block] : blocks_) {
      bytes += counts(block) ? block.bytes : 0;
    }
    return bytes;
  }

 private:
  std::map<const void*, Block> blocks_;
};

/// `saved` says for each input whether an earlier layer has saved it, and then for each output.
void measure_layer(LayerRun& layer, Meter& meter, std::vector<bool>& saved, LayerSizes& sizes,
                   LayerCost& cost) {
  Blocks blocks;
  saved.resize(layer.inputs().size());
  for (std::size_t i = 0; i < saved.size(); ++i) {
    blocks.of(layer.inputs()[i]).is_input = true;
    blocks.of(layer.inputs()[i]).saved_earlier = saved[i];
  }

  const std::int64_t at_start = meter.held();
  meter.take_peak();
  layer.forward();
  const std::int64_t forward_peak = meter.take_peak() - at_start;
  const std::int64_t after_forward = meter.held();
  blocks.count_references(layer, 1);
  layer.backward(layer.seeds());
  blocks.count_references(layer, -1);
  const std::int64_t backward_peak = meter.take_peak() - after_forward;

  const std::int64_t new_outputs = blocks.sum([](const Block& b) { return !b.is_input; });
  cost.activation_bytes =
      std::max<std::int64_t>(after_forward - at_start - new_outputs, 0) +
      blocks.sum([](const Block& b) { return b.released > 0 && !b.saved_earlier; });
  const std::int64_t passing_inputs =
      blocks.sum([](const Block& b) { return b.is_input && !b.saved_earlier; });
  cost.workspace_bytes =
      std::max<std::int64_t>({passing_inputs + forward_peak - cost.activation_bytes,
                              backward_peak - sizes.gradient_bytes, 0});

  saved.clear();
  sizes.cut_bytes = sizes.cut_gradient_bytes = cost.unsaved_cut_bytes = 0;
  for (const at::Tensor& output : layer.output().tensors) {
    Block& block = blocks.of(output);
    block.is_output = true;
    saved.push_back(block.saved_earlier || block.released > 0);
    sizes.cut_bytes += bytes_of(output);
    sizes.cut_gradient_bytes += output.requires_grad() ? bytes_of(output) : 0;
    cost.unsaved_cut_bytes += saved.back() ? 0 : bytes_of(output);
  }
  cost.dropped_bytes = blocks.sum(
      [](const Block& b) { return !b.is_output && !b.saved_earlier && b.released <= 0; });
}

}  // namespace

void measure_footprints(const DryRun& dry_run, std::span<LayerSizes> sizes,
                        std::span<LayerCost> costs) {
  const auto meter = std::make_shared<Meter>(dry_run.memory);
  const c10::DebugInfoGuard metering(c10::DebugInfoKind::PROFILER_STATE, meter);
  std::vector<bool> saved;
  std::size_t index = 0;
  dry_run.walk([&](LayerRun& layer) {
    measure_layer(layer, *meter, saved, sizes[index], costs[index]);
    ++index;
  });
}

}  // namespace millrace
