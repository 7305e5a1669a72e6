#pragma once

#include <map>
#include <memory>

#include "runtime/compile/executable.h"
#include "runtime/stage/eager_executor.h"

namespace millrace {

/// What has become of compiling a chunk for one kind of micro-batch.
struct Compilation {
  /// Null if the passes run eagerly.
  std::shared_ptr<const compile::Executable> executable{};
  /// The executable gives the output's tensors (none if this is empty), then the loss if
  /// `has_loss`.
  Packing output{};
  bool has_loss = false;
  bool loss_has_gradient = false;
  Tensors stray_leaves{};
  std::vector<int> parameters_with_gradients{};

  /// Of the recorded forward pass.
  std::size_t fingerprint = 0;
  /// Whether the user may have changed the layers since that was last compared.
  bool is_in_doubt = false;
};

/// By the micro-batch's shapes and the layers' modes.
using Compilations = std::map<std::vector<std::int64_t>, Compilation>;

/// Records `eager`'s passes on a copy of the micro-batch, and leaves the chunk as it was. The loss
/// is compiled too if the micro-batch has it, and the output returned if it wants that. If the
/// passes are still those of `previous`, that is the result. Throws whatever stands in the way.
Compilation compile_by_trial(const ChunkSpec& spec, const ChunkState& state, EagerExecutor& eager,
                             Microbatch trial, const Compilation& previous);

}  // namespace millrace
