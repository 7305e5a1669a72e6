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

/// A manifest with the two fields that are stored in another form.
struct StoredManifest {
  Manifest manifest{};
  Json plan{};
  std::uint32_t checksum = 0;
};

void each_field(StoredManifest& stored, auto field) {
  auto& [snapshot, generation, weights_checksum, optimizer_checksum] = stored.manifest;
  field("generation", generation, rules::kSize);
  field("weights_crc32c", weights_checksum, kUnsigned);
  field("optimizer_crc32c", optimizer_checksum, kUnsigned);
  field("steps", snapshot.counters.steps, rules::kSize);
  field("skipped", snapshot.counters.skipped, rules::kSize);
  field("pushed", snapshot.counters.pushed, rules::kSize);
  field("seed", snapshot.seed, kUnsigned);
  field("optimizer", snapshot.optimizer, rules::kText);
  field("lr", snapshot.lr, kAmount);
  field("latest_lr", snapshot.counters.lr, kAmount);
  field("online_delay", snapshot.about.online.delay_per_stage, rules::kCount);
  field("online_damping", snapshot.about.online.damping, kAmount);
  field("online_reach", snapshot.about.online.reach, kAmount);
  field("online_ramp", snapshot.about.online.ramp, rules::kIndex);
  field("notes", snapshot.about.notes, rules::kText);
  field("microbatches", snapshot.about.microbatches, rules::kCount.optional());
  field("plan", stored.plan, kObject);
  field("crc32c", stored.checksum, kUnsigned);
}

}  // namespace

std::string to_json(const Manifest& manifest) {
  const StoredManifest stored{manifest, Json::parse(to_json(manifest.snapshot.about.plan))};
  const std::string text = dump_json(write_fields(stored, kCheckpointFormat.header()));
  const std::string_view covered = covered_part(text);
  return fmt::format("{}{}: {}\n}}\n", covered, kOwnChecksum, crc32c(covered));
}

Manifest manifest_from_json(std::string_view text) {
  const Json json = kCheckpointFormat.parse(text);
  // First, so that damage is not reported as a wrong field.
  if (json.value("crc32c", Json()) != crc32c(covered_part(text))) {
    throw InvalidArgument("it does not match its checksum");
  }
  auto [manifest, plan, checksum] = read_fields<StoredManifest>(json, kCheckpointFormat);
  Snapshot& snapshot = manifest.snapshot;
  snapshot.about.plan = plan_from_json(plan.dump());
  snapshot.about.steps = snapshot.counters.steps;
  snapshot.counters.completed = snapshot.counters.pushed;
  return manifest;
}

}  // namespace millrace
