#include "runtime/comm/serialize.h"

namespace millrace {
namespace {

/// Each of the `tie` functions lists the fields that travel.
auto tie_message(auto& message) {
  return std::tie(message.packing.form, message.packing.places, message.packing.requires_grad,
                  message.packing.overlapping, message.skip, message.arrow);
}

auto tie_job(auto& job) {
  return std::tie(job.kind, job.call.kind, job.call.microbatches, job.call.first_replica_only,
                  job.call.labelled, job.serial, job.batch, job.index, job.seed, job.step,
                  job.first_batch, job.lr, job.has_loss, job.wants_result, job.wants_outputs,
                  job.shares);
}

auto tie_counters(auto& stats) {
  return std::tie(stats.pushed, stats.completed, stats.steps, stats.skipped, stats.lr);
}

auto tie_stage(auto& stage) {
  return std::tie(stage.busy_seconds, stage.waiting_seconds, stage.replays, stage.graph_obstacle,
                  stage.captures);
}

Json write_fields(const auto& fields) {
  return std::apply([](const auto&... field) { return Json::array({Json(field)...}); }, fields);
}

void read_fields(const Json& json, const auto& fields) {
  std::size_t next = 0;
  std::apply([&](auto&... field) { (json.at(next++).get_to(field), ...); }, fields);
}

}  // namespace

Packet packet_of_kind(std::string_view kind) { return {{{"kind", kind}}}; }

Json enclose(const Message& message, Packet& packet) {
  const std::size_t first = packet.tensors.size();
  std::ranges::copy(message.payload.tensors, std::back_inserter(packet.tensors));
  return Json::array({write_fields(tie_message(message)), first, packet.tensors.size()});
}

Message enclosed_message(const Json& json, const Packet& packet) {
  Message message;
  read_fields(json.at(0), tie_message(message));
  for (std::size_t i = json.at(1); i < json.at(2).get<std::size_t>(); ++i) {
    message.payload.tensors.push_back(packet.tensors.at(i));
  }
  return message;
}

Json enclose(const TensorMap& tensors, Packet& packet) {
  Json places = Json::array();
  for (const auto& [name, tensor] : tensors) {
    places.push_back(Json::array({name, packet.tensors.size()}));
    packet.tensors.push_back(tensor);
  }
  return places;
}

TensorMap enclosed_tensors(const Json& json, const Packet& packet) {
  TensorMap tensors;
  for (const Json& place : json) {
    tensors.emplace(place.at(0), packet.tensors.at(place.at(1)));
  }
  return tensors;
}

Json job_json(const Job& job) { return write_fields(tie_job(job)); }

std::shared_ptr<Job> job_from(const Json& json) {
  auto job = std::make_shared<Job>();
  read_fields(json, tie_job(*job));
  return job;
}

Json stats_json(const Stats& stats) {
  Json json = Json::array({write_fields(tie_counters(stats))});
  for (const StageStats& stage : stats.stages) {
    json.push_back(write_fields(tie_stage(stage)));
  }
  return json;
}

Stats stats_from(const Json& json) {
  Stats stats;
  read_fields(json.at(0), tie_counters(stats));
  for (std::size_t i = 1; i < json.size(); ++i) {
    read_fields(json[i], tie_stage(stats.stages.emplace_back()));
  }
  return stats;
}

}  // namespace millrace
