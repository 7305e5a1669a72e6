#pragma once

#include <millrace/pipeline.h>

#include <string_view>

#include "runtime/engine/job.h"
#include "runtime/model/layer.h"
#include "runtime/ranks/letter.h"

// A pipeline's things in and out of letters. Each `enclose` gives the text that its counterpart
// needs. No format here is stored, and all ranks have one version.

namespace millrace {

Letter letter_of_kind(std::string_view kind);

/// Without its event.
Json enclose(const Message& message, Letter& letter);
Message enclosed_message(const Json& json, const Letter& letter);

Json enclose(const TensorMap& tensors, Letter& letter);
TensorMap enclosed_tensors(const Json& json, const Letter& letter);

/// What every process's copy of the job has in common, but for the agenda.
Json job_json(const Job& job);
std::shared_ptr<Job> job_from(const Json& json);

Json stats_json(const Stats& stats);
Stats stats_from(const Json& json);

}  // namespace millrace
