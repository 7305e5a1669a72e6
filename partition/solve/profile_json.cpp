#include <fmt/format.h>

#include "partition/solve/profile.h"
#include "runtime/util/json_fields.h"

namespace millrace {
namespace {

constexpr JsonFormat kProfileFormat{"profile", 1};

constexpr FieldRule kShare{
    [](const Json& value) { return value.is_number() && value >= 0 && value <= 1; },
    "a number from 0 to 1"};
constexpr FieldRule kRate{[](const Json& value) { return value.is_number() && value >= 1; },
                          "a number of bytes a second, from 1 up"};

// Each of these lists an object's fields, for reading and for writing alike. `list` is for a field
// that holds more objects.

void each_field(LayerSizes& layer, auto field, auto /*list*/) {
  field("name", rules::kText, layer.name);
  field("parameters", rules::kSize, layer.parameters);
  field("parameter_bytes", rules::kSize, layer.parameter_bytes);
  field("gradient_bytes", rules::kSize, layer.gradient_bytes);
  field("optimizer_bytes", rules::kSize, layer.optimizer_bytes);
  field("cut_bytes", rules::kSize, layer.cut_bytes);
  field("cut_gradient_bytes", rules::kSize, layer.cut_gradient_bytes);
}

void each_field(LayerCost& cost, auto field, auto /*list*/) {
  field("forward", rules::kSeconds, cost.forward);
  field("backward", rules::kSeconds, cost.backward);
  field("backward_input", rules::kSeconds, cost.backward_input);
  field("backward_weights", rules::kSeconds, cost.backward_weights);
  field("update", rules::kSeconds, cost.update);
  field("copy", rules::kSeconds, cost.copy);
  field("activation_bytes", rules::kSize, cost.activation_bytes);
  field("unsaved_cut_bytes", rules::kSize, cost.unsaved_cut_bytes);
  field("workspace_bytes", rules::kSize, cost.workspace_bytes);
  field("dropped_bytes", rules::kSize, cost.dropped_bytes);
}

void each_field(DeviceProfile& device, auto field, auto list) {
  field("name", rules::kText, device.name);
  field("device", rules::kText, device.device);
  field("threads", rules::kCount, device.threads);
  field("memory_bytes", rules::kSize, device.memory_bytes);
  field("overhead", rules::kSeconds, device.overhead);
  field("fixed_share", kShare, device.fixed_share);
  list("layers", device.layers);
}

void each_field(LinkProfile& link, auto field, auto /*list*/) {
  field("from", rules::kText, link.from);
  field("to", rules::kText, link.to);
  field("latency", rules::kSeconds, link.latency);
  field("bandwidth", kRate, link.bandwidth);
  field("copies", rules::kFlag, link.copies);
}

void each_field(Sharing& sharing, auto field, auto /*list*/) {
  field("first", rules::kIndex, sharing.first);
  field("last", rules::kIndex, sharing.last);
  field("bytes", rules::kSize, sharing.bytes);
}

void each_field(Profile& profile, auto field, auto list) {
  field("model", rules::kText, profile.model);
  field("batch_size", rules::kCount, profile.batch_size);
  field("rows", rules::kCount, profile.rows);
  field("trains", rules::kFlag, profile.trains);
  field("channels_last", rules::kFlag, profile.channels_last);
  field("input_bytes", rules::kSize, profile.input_bytes);
  list("links", profile.links);
  list("shared_buffers", profile.shared_buffers);
  list("tied_weights", profile.tied_weights);
  list("layers", profile.layers);
  list("devices", profile.devices);
}

template <class Object>
Json write_object(Object object, Json json = {}) {
  each_field(
      object, [&](const char* name, const FieldRule&, const auto& value) { json[name] = value; },
      [&](const char* name, const auto& items) {
        json[name] = Json::array();
        for (const auto& item : items) {
          json[name].push_back(write_object(item));
        }
      });
  return json;
}

template <class Object>
Object read_object(JsonFields& fields) {
  Object object;
  each_field(
      object,
      [&](const char* name, const FieldRule& rule, auto& value) { fields.read(name, rule, value); },
      [&]<class Item>(const char* name, std::vector<Item>& items) {
        items = fields.read_objects(name, read_object<Item>);
      });
  return object;
}

void require_agreement(const Profile& profile, const JsonFields& fields) {
  for (const auto& [name, size] : {std::pair{"layers", profile.layers.size()},
                                   {"devices", profile.devices.size()},
                                   {"links", profile.links.size()}}) {
    if (size == 0) {
      fields.refuse(name, "not be empty");
    }
  }
  if (profile.rows > profile.batch_size) {
    fields.refuse("rows", "be at most \"batch_size\"");
  }
  for (std::size_t i = 0; i < profile.devices.size(); ++i) {
    if (profile.devices[i].layers.size() != profile.layers.size()) {
      fields.refuse(fmt::format("devices[{}].layers", i), "be as long as \"layers\"");
    }
  }
  for (const auto& [name, list] : {std::pair{"shared_buffers", &profile.shared_buffers},
                                   {"tied_weights", &profile.tied_weights}}) {
    for (std::size_t i = 0; i < list->size(); ++i) {
      if (const Sharing& each = (*list)[i];
          each.last < each.first || each.last >= profile.layer_count()) {
        fields.refuse(fmt::format("{}[{}].last", name, i), "be a layer from \"first\" on");
      }
    }
  }
}

}  // namespace

std::string to_json(const Profile& profile) {
  return dump_json(write_object(profile, kProfileFormat.header()));
}

Profile profile_from_json(std::string_view text) {
  const Json json = kProfileFormat.parse(text);
  JsonFields fields(json, kProfileFormat);
  auto profile = read_object<Profile>(fields);
  fields.refuse_unread_fields();
  require_agreement(profile, fields);
  return profile;
}

}  // namespace millrace
