#pragma once

#include <millrace/pipeline.h>

#include <string_view>

#include "runtime/comm/packet.h"
#include "runtime/engine/job.h"
#include "runtime/model/layer.h"

// A pipeline's things in and out of packets. Each `enclose` gives the text that its counterpart
// needs. No format here is stored, and all ranks have one version.

namespace millrace {

Packet packet_of_kind(std::string_view kind);

/// Without its event.
Json enclose(const Message& message, Packet& packet);
Message enclosed_message(const Json& json, const Packet& packet);

Json enclose(const TensorMap& tensors, Packet& packet);
TensorMap enclosed_tensors(const Json& json, const Packet& packet);

/// What every process's copy of the job has in common, but for the step program.
Json job_json(const Job& job);
std::shared_ptr<Job> job_from(const Json& json);

Json stats_json(const Stats& stats);
Stats stats_from(const Json& json);

}  // namespace millrace
