#include "runtime/engine/checkpoint_store.h"

#include <millrace/error.h>

#include <fmt/format.h>

#include <algorithm>
#include <charconv>

#include "runtime/util/crc32c.h"
#include "runtime/util/file.h"
#include "runtime/util/json_fields.h"

namespace millrace {
namespace {

/// What checkpoint.json holds.
struct Manifest {
  Snapshot snapshot{};
  /// In the names of the tensors' files, which thus never replace those of the last checkpoint.
  std::int64_t generation = 0;
  std::uint32_t weights_checksum = 0;
  std::uint32_t optimizer_checksum = 0;
};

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

std::string manifest_to_json(const Manifest& manifest) {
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

namespace fs = std::filesystem;

constexpr std::string_view kManifestFile = "checkpoint.json";
constexpr std::string_view kWeightsPart = "weights";
constexpr std::string_view kOptimizerPart = "optimizer";

std::string part_name(std::string_view part, std::int64_t generation) {
  return fmt::format("{}-{}.safetensors", part, generation);
}

/// 0 unless `part_name` gives that name.
std::int64_t generation_in(const std::string& name) {
  const std::string digits = name.substr(name.find('-') + 1);
  std::int64_t generation = 0;
  std::from_chars(digits.data(), digits.data() + digits.size(), generation);
  const bool is_ours =
      name == part_name(kWeightsPart, generation) || name == part_name(kOptimizerPart, generation);
  return is_ours ? generation : 0;
}

std::optional<Manifest> read_intact_manifest(const fs::path& folder) {
  if (!has_checkpoint(folder)) {
    return std::nullopt;
  }
  const fs::path path = folder / kManifestFile;
  const std::string text = io::read_file(path);
  Manifest manifest;
  try {
    manifest = manifest_from_json(text);
  } catch (const InvalidArgument& error) {
    throw InvalidArgument(fmt::format("cannot use {}: {}", path.string(), error.what()));
  }
  for (const auto& [part, checksum] : {std::pair{kWeightsPart, manifest.weights_checksum},
                                       std::pair{kOptimizerPart, manifest.optimizer_checksum}}) {
    const fs::path file = folder / part_name(part, manifest.generation);
    if (io::checksum_of(file) != checksum) {
      throw InvalidArgument(
          fmt::format("{} is damaged: it does not match its checksum", file.string()));
    }
  }
  return manifest;
}

}  // namespace

bool has_checkpoint(const fs::path& folder) {
  std::error_code ignored;
  return fs::symlink_status(folder / kManifestFile, ignored).type() != fs::file_type::not_found;
}

void write_snapshot(const fs::path& folder, const Snapshot& snapshot,
                    c10::function_ref<void(StatePart, const fs::path&)> write_part) {
  io::create_folder(folder);
  std::error_code ignored;
  for (const fs::path& file : leftovers_in(folder)) {
    fs::remove(file, ignored);  // The disk may have room for only two checkpoints.
  }
  Manifest manifest{.snapshot = snapshot, .generation = 1};
  for (const fs::path& file : checkpoint_files(folder)) {
    manifest.generation = std::max(manifest.generation, generation_of(file) + 1);
  }
  const fs::path weights = folder / part_name(kWeightsPart, manifest.generation);
  const fs::path optimizer = folder / part_name(kOptimizerPart, manifest.generation);
  try {
    write_part(StatePart::weights, weights);
    manifest.weights_checksum = io::checksum_of(weights);
    write_part(StatePart::optimizer, optimizer);
    manifest.optimizer_checksum = io::checksum_of(optimizer);
  } catch (const Error&) {
    fs::remove(weights, ignored);  // A full disk needs the room.
    throw;
  }
  io::write_atomically(folder / kManifestFile, manifest_to_json(manifest));

  for (const fs::path& file : checkpoint_files(folder)) {
    if (file.filename() != kManifestFile && file != weights && file != optimizer) {
      fs::remove(file, ignored);  // The next save tries again.
    }
  }
}

StoredSnapshot read_snapshot(const fs::path& folder) {
  std::optional<Manifest> manifest = read_intact_manifest(folder);
  if (!manifest) {
    throw InvalidArgument(
        fmt::format("there is no checkpoint in {}: it has no {}", folder.string(), kManifestFile));
  }
  return {manifest->snapshot, folder / part_name(kWeightsPart, manifest->generation),
          folder / part_name(kOptimizerPart, manifest->generation)};
}

std::optional<Checkpoint> find_checkpoint(const fs::path& folder) {
  const std::optional<Manifest> manifest = read_intact_manifest(folder);
  return manifest ? std::optional(manifest->snapshot.about) : std::nullopt;
}

std::int64_t generation_of(const fs::path& file) { return generation_in(file.filename().string()); }

std::vector<fs::path> checkpoint_files(const fs::path& folder) {
  std::vector<fs::path> files;
  std::error_code ignored;
  for (const fs::path& file : fs::directory_iterator(folder, ignored)) {
    const std::string name = io::intended_name(file);
    if (name == kManifestFile) {
      files.insert(files.begin(), file);
    } else if (generation_in(name) > 0) {
      files.push_back(file);
    }
  }
  return files;
}

std::vector<fs::path> leftovers_in(const fs::path& folder) {
  std::optional<std::int64_t> current;
  try {
    current = manifest_from_json(io::read_file(folder / kManifestFile)).generation;
  } catch (const InvalidArgument&) {
    // Without a sound manifest, any whole part may be the only copy of the weights.
    current.reset();
  }
  std::vector<fs::path> files = checkpoint_files(folder);
  std::erase_if(files, [&](const fs::path& file) {
    const std::int64_t generation = generation_of(file);
    return io::intended_name(file) == file.filename() &&
           (generation == 0 || generation == current.value_or(generation));
  });
  return files;
}

}  // namespace millrace
