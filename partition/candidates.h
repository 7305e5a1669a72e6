#pragma once

#include <millrace/options.h>

#include <vector>

#include "partition/solve/search.h"
#include "runtime/engine/resolved_options.h"

namespace millrace {

/// One of the things that options with an "auto" in them may stand for.
struct Variant {
  /// Without any "auto".
  Options options;
  Placement placement;

  [[nodiscard]] int microbatches_for(BatchSize size) const {
    return millrace::microbatches_for(options, placement.stages(), placement.replicas, size);
  }
};

/// The powers of two below `most`, and that.
std::vector<int> counts_up_to(int most);

/// From the simplest on. `stage_counts` is for `auto_stages` and `auto_replicas`, and ends with the
/// number of devices. `check` may refuse one with
/// InvalidArgument; if none is left, this throws the first refusal.
std::vector<Variant> variants_of(const Options& options, const std::vector<int>& stage_counts,
                                 int layers, const Backend& backend,
                                 const std::function<void(const Variant&)>& check = {});

Candidate candidate_of(const Variant& variant, int batch_size, std::vector<StageDevice> devices);

/// A plan with all that the profile and the cut say. `asked` may have an "auto".
Plan plan_of(const Options& asked, const Variant& variant, const Profile& profile,
             const Candidate& candidate, const CandidateCut& cut);

}  // namespace millrace
