#pragma once

#include <millrace/model.h>

#include <ATen/core/Generator.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/FunctionRef.h>

#include <cstdint>
#include <functional>
#include <map>
#include <vector>

namespace millrace {

/// All that a layer's random draws depend on. The cut and the timing are not part of it.
struct RngKey {
  std::uint64_t seed = 0;
  /// Training batches count from 0; the others get negative numbers.
  std::int64_t step = 0;
  int microbatch = 0;
  int layer = 0;
  /// The pass will be run again, so a draw that ignores this key is an error.
  bool must_repeat = false;
};

/// While it lives, random operations on this thread that were given no generator draw from one
/// seeded with the key, and leave libtorch's global generators alone. The modules need no edits.
///
/// Dropout inside cuDNN's RNNs takes no generator, and is not covered.
class RngScope {
 public:
  explicit RngScope(const RngKey& key);

 private:
  c10::impl::IncludeDispatchKeyGuard intercept_;
};

/// The layer of this thread's latest RngScope.
int running_layer();

/// Whether an RngScope on this thread has supplied the generator.
bool is_keyed(const at::Generator& generator);

/// Lets a network be built without drawing its weights. While it lives, this thread's `uniform_`
/// and `normal_` on matrices and kernels are only noted, so their memory is never touched. Nothing
/// may read those tensors, or change them in another way.
class DeferredDraws {
 public:
  explicit DeferredDraws(std::uint64_t seed);
  ~DeferredDraws();
  DeferredDraws(const DeferredDraws&) = delete;
  DeferredDraws& operator=(const DeferredDraws&) = delete;

  /// Makes every parameter a placeholder of that dtype, with a source that depends only on the seed
  /// and the parameter's place.
  void defer(std::vector<Layer>& layers, at::ScalarType dtype) const;
  void note(const at::Tensor& tensor, std::function<void(const at::Tensor&)> draw);

 private:
  std::uint64_t seed_;
  RngScope others_;
  /// By tensor, which the pair keeps alive: the latest draw into it.
  std::map<const void*, std::pair<at::Tensor, std::function<void(const at::Tensor&)>>> draws_;
};

/// A generator for each layer of a graph that draws. A capture cannot seed one, but each replay
/// reads its seed anew, and so draws what a plain pass would.
class GraphGenerators {
 public:
  explicit GraphGenerators(at::Device memory) : memory_(memory) {}

  /// Calls `work`, whose random draws under an RngScope come from these generators as they are. A
  /// layer gets its own at its first draw, so that must come before the capture.
  void lend_to(c10::function_ref<void()> work);
  /// For the next replay. Each takes the key with its own layer.
  void seed(RngKey key);
  [[nodiscard]] std::vector<at::Generator> all() const;

  /// Throws Error for another device than the graph's.
  const at::Generator& of(int layer, at::Device device);

  /// Whether fused attention has drawn from them. Its backward pass then works only in a graph,
  /// since it finds the seed on the GPU.
  bool used_by_attention = false;

 private:
  at::Device memory_;
  std::map<int, at::Generator> by_layer_;
};

}  // namespace millrace
