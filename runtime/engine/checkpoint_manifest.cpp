#include "runtime/engine/checkpoint_manifest.h"

#include <fmt/format.h>

#include "runtime/util/crc32c.h"
#include "runtime/util/json_fields.h"

namespace millrace {
namespace {

constexpr JsonFormat kCheckpointFormat{"checkpoint", 2};
/// The last field. It covers the text before it.
constexpr std::string_view kOwnChecksum = "\"crc32c\"";

constexpr FieldRule kUnsigned{[](const Json& value) { return value.is_number_unsigned(); },
                              "a whole number from 0 up"};
constexpr FieldRule kAmount{[](const Json& value) { return value.is_number() && value >= 0; },
                            "a number from 0 up"};
constexpr FieldRule kObject{[](const Json& value) { return value.is_object(); }, "an object"};

std::string_view covered_part(std::string_view text) {
  return text.substr(0, text.rfind(kOwnChecksum));
}

/// Calls `visit(name, rule, field)` for each field that is stored as it is.
template <class AnyManifest, class Visit>
void visit_fields(AnyManifest& manifest, Visit visit) {
  auto& snapshot = manifest.snapshot;
  visit("generation", rules::kSize, manifest.generation);
  visit("weights_crc32c", kUnsigned, manifest.weights_checksum);
  visit("optimizer_crc32c", kUnsigned, manifest.optimizer_checksum);
  visit("steps", rules::kSize, snapshot.counters.steps);
  visit("skipped", rules::kSize, snapshot.counters.skipped);
  visit("pushed", rules::kSize, snapshot.counters.pushed);
  visit("seed", kUnsigned, snapshot.seed);
  visit("optimizer", rules::kText, snapshot.optimizer);
  visit("lr", kAmount, snapshot.lr);
  visit("latest_lr", kAmount, snapshot.counters.lr);
  visit("online_delay", rules::kCount, snapshot.about.online.delay_per_stage);
  visit("online_damping", kAmount, snapshot.about.online.damping);
  visit("online_reach", kAmount, snapshot.about.online.reach);
  visit("online_ramp", rules::kIndex, snapshot.about.online.ramp);
  visit("notes", rules::kText, snapshot.about.notes);
}

}  // namespace

std::string to_json(const Manifest& manifest) {
  Json json = kCheckpointFormat.header();
  visit_fields(manifest,
               [&](const char* name, const FieldRule&, const auto& field) { json[name] = field; });
  json["microbatches"] = manifest.snapshot.about.microbatches;
  json["plan"] = Json::parse(to_json(manifest.snapshot.about.plan));
  json["crc32c"] = 0;
  const std::string text = dump_json(json);
  const std::string_view covered = covered_part(text);
  return fmt::format("{}{}: {}\n}}\n", covered, kOwnChecksum, crc32c(covered));
}

Manifest manifest_from_json(std::string_view text) {
  const Json json = kCheckpointFormat.parse(text);
  JsonFields fields(json, kCheckpointFormat);
  std::uint32_t checksum = 0;
  fields.read("crc32c", kUnsigned, checksum);
  if (checksum != crc32c(covered_part(text))) {
    throw InvalidArgument("it does not match its checksum");
  }
  Manifest manifest;
  visit_fields(manifest, [&](const char* name, const FieldRule& rule, auto& field) {
    fields.read(name, rule, field);
  });
  Json plan;
  fields.read("plan", kObject, plan);
  Snapshot& snapshot = manifest.snapshot;
  fields.read_if_given("microbatches", rules::kCount, snapshot.about.microbatches);
  snapshot.about.plan = plan_from_json(plan.dump());
  snapshot.about.steps = snapshot.counters.steps;
  snapshot.counters.completed = snapshot.counters.pushed;
  return manifest;
}

}  // namespace millrace
