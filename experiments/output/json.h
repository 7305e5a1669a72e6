#pragma once

#include <millrace/pipeline.h>

#include <optional>
#include <string>
#include <string_view>

#include "experiments/config.h"
#include "runtime/util/json_fields.h"

// What the summary.json of every program has in common. NaN and infinity are written as null.

namespace millrace::experiments {

template <class Value>
Json or_null(const std::optional<Value>& value) {
  return value ? Json(*value) : Json();
}

inline Json or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

Json stages_json(const std::vector<StageStats>& stages);

/// The versions and the status.
Json start_summary(std::string_view status);

/// The flags of the programs that train on data.
Json training_flags_json(const Config& config);
/// The flags of those that time a model on random input.
Json timing_flags_json(const Config& config);

}  // namespace millrace::experiments
