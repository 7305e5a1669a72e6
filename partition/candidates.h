#pragma once

#include <millrace/planner.h>

#include "partition/solve/search.h"
#include "runtime/engine/resolved_options.h"

namespace millrace {

/// The powers of two below `most`, and `most` itself.
std::vector<int> counts_up_to(int most);

/// Everything that options with an "auto" in them may stand for, from the simplest on.
/// `stage_counts` is for `auto_stages` and `auto_replicas`, and ends with the number of devices.
/// `check` may refuse a choice with InvalidArgument. If none is left, this throws the first
/// refusal.
std::vector<ResolvedOptions> resolve_choices(
    const Options& options, const std::vector<int>& stage_counts, int layers,
    const Cluster& cluster, const std::function<void(const ResolvedOptions&)>& check = {});

/// The solver's view of one choice on those devices.
Candidate candidate_of(const ResolvedOptions& choice, int batch_size,
                       std::vector<StageDevice> devices);

/// The report on the cut that has won. `asked` are the options that may still have an "auto".
PlanReport report_on(const Options& asked, const ResolvedOptions& choice, const Profile& profile,
                     const Candidate& candidate, const CandidateCut& cut);

}  // namespace millrace
