#include <millrace/profile.h>

#include <fmt/format.h>

#include "runtime/util/json_fields.h"

namespace millrace {
namespace {

constexpr JsonFormat kProfileFormat{"profile", 2};

constexpr FieldRule kShare{
    [](const Json& value) { return value.is_number() && value >= 0 && value <= 1; },
    "a number from 0 to 1"};
constexpr FieldRule kRate{[](const Json& value) { return value.is_number() && value >= 1; },
                          "a number of bytes a second, from 1 up"};

void require_consistent(const Profile& profile) {
  for (const auto& [name, size] : {std::pair{"layers", profile.layers.size()},
                                   {"devices", profile.devices.size()},
                                   {"links", profile.links.size()}}) {
    if (size == 0) {
      kProfileFormat.refuse(name, "not be empty");
    }
  }
  if (profile.rows > profile.batch_size) {
    kProfileFormat.refuse("rows", "be at most \"batch_size\"");
  }
  for (std::size_t i = 0; i < profile.devices.size(); ++i) {
    if (profile.devices[i].layers.size() != profile.layers.size()) {
      kProfileFormat.refuse(fmt::format("devices[{}].layers", i), "be as long as \"layers\"");
    }
  }
  for (const auto& [name, list] : {std::pair{"shared_buffers", &profile.shared_buffers},
                                   {"tied_weights", &profile.tied_weights}}) {
    for (std::size_t i = 0; i < list->size(); ++i) {
      if (const Sharing& each = (*list)[i];
          each.last < each.first || each.last >= profile.layer_count()) {
        kProfileFormat.refuse(fmt::format("{}[{}].last", name, i), "be a layer from \"first\" on");
      }
    }
  }
}

}  // namespace

void each_field(LayerSizes& layer, auto field) {
  field("name", layer.name, rules::kText);
  field("parameters", layer.parameters, rules::kSize);
  field("parameter_bytes", layer.parameter_bytes, rules::kSize);
  field("gradient_bytes", layer.gradient_bytes, rules::kSize);
  field("optimizer_bytes", layer.optimizer_bytes, rules::kSize);
  field("cut_bytes", layer.cut_bytes, rules::kSize);
  field("cut_gradient_bytes", layer.cut_gradient_bytes, rules::kSize);
}

void each_field(LayerCost& cost, auto field) {
  field("forward", cost.forward, rules::kSeconds);
  field("backward", cost.backward, rules::kSeconds);
  field("backward_input", cost.backward_input, rules::kSeconds);
  field("backward_weights", cost.backward_weights, rules::kSeconds);
  field("update", cost.update, rules::kSeconds);
  field("copy", cost.copy, rules::kSeconds);
  field("activation_bytes", cost.activation_bytes, rules::kSize);
  field("unsaved_cut_bytes", cost.unsaved_cut_bytes, rules::kSize);
  field("workspace_bytes", cost.workspace_bytes, rules::kSize);
  field("dropped_bytes", cost.dropped_bytes, rules::kSize);
  field("compiled", cost.compiled, rules::kFlag.optional());
  field("deferred_bytes", cost.deferred_bytes, rules::kSize.optional());
}

void each_field(DeviceProfile& device, auto field) {
  field("name", device.name, rules::kText);
  field("device", device.device, rules::kText);
  field("threads", device.threads, rules::kCount);
  field("memory_bytes", device.memory_bytes, rules::kSize);
  field("overhead", device.overhead, rules::kSeconds);
  field("fixed_share", device.fixed_share, kShare);
  field("layers", device.layers);
}

void each_field(LinkProfile& link, auto field) {
  field("from", link.from, rules::kText);
  field("to", link.to, rules::kText);
  field("latency", link.latency, rules::kSeconds);
  field("bandwidth", link.bandwidth, kRate);
  field("copies", link.copies, rules::kFlag);
}

void each_field(Sharing& sharing, auto field) {
  field("first", sharing.first, rules::kIndex);
  field("last", sharing.last, rules::kIndex);
  field("bytes", sharing.bytes, rules::kSize);
}

void each_field(Profile& profile, auto field) {
  field("model", profile.model, rules::kText);
  field("batch_size", profile.batch_size, rules::kCount);
  field("rows", profile.rows, rules::kCount);
  field("trains", profile.trains, rules::kFlag);
  field("channels_last", profile.channels_last, rules::kFlag);
  field("input_bytes", profile.input_bytes, rules::kSize);
  field("links", profile.links);
  field("shared_buffers", profile.shared_buffers);
  field("tied_weights", profile.tied_weights);
  field("layers", profile.layers);
  field("devices", profile.devices);
}

std::string to_json(const Profile& profile) {
  return dump_json(write_fields(profile, kProfileFormat.header()));
}

Profile profile_from_json(std::string_view text) {
  auto profile = read_fields<Profile>(kProfileFormat.parse(text), kProfileFormat);
  require_consistent(profile);
  return profile;
}

}  // namespace millrace
