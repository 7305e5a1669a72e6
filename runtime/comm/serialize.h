#pragma once

#include <millrace/optimizer.h>
#include <millrace/pipeline.h>

#include <exception>
#include <tuple>

#include "runtime/comm/packet.h"

namespace millrace {

// C++ values in and out of packets. A struct lists the members that travel in a function
// `fields_of`, which returns a `std::tie` of them. Nothing here is stored, and all ranks have the
// same version, so the format may change freely.

inline auto fields_of(StageStats& stage) {
  auto& [busy, waiting, replays, obstacle, captures, compiled, compile_obstacle] = stage;
  return std::tie(busy, waiting, replays, obstacle, captures, compiled, compile_obstacle);
}

inline auto fields_of(Stats& stats) {
  auto& [pushed, completed, steps, skipped, lr, stages] = stats;
  return std::tie(pushed, completed, steps, skipped, lr, stages);
}

inline auto fields_of(Checkpoint& checkpoint) {
  auto& [steps, plan, online, notes, microbatches] = checkpoint;
  auto& [delay, damping, reach, ramp] = online;
  return std::tie(steps, plan, delay, damping, reach, ramp, notes, microbatches);
}

namespace serialization {

template <class T>
concept Struct = requires(T value) { fields_of(value); };
template <class T>
concept Map = !std::is_same_v<T, Json> && requires { typename T::mapped_type; };

/// Not for a CustomOptimizer.
Json write_optimizer(const Optimizer& optimizer);
Optimizer read_optimizer(const Json& json);

/// An exception arrives as the same class of Error, or as a plain Error if it was none.
Json write_exception(const std::exception_ptr& exception);
std::exception_ptr read_exception(const Json& json);

/// An Error of the same class, with `prefix` before its message.
std::exception_ptr with_prefix(const std::string& prefix, const std::exception_ptr& exception);

/// Appends the value's tensors to `tensors`, and returns all else.
template <class T>
Json write(const T& value, std::vector<at::Tensor>& tensors) {
  Json json = Json::array();
  if constexpr (std::is_same_v<T, at::Tensor>) {
    json = tensors.size();
    tensors.push_back(value);
  } else if constexpr (std::is_same_v<T, std::exception_ptr>) {
    json = write_exception(value);
  } else if constexpr (std::is_same_v<T, Plan>) {
    json = to_json(value);
  } else if constexpr (std::is_same_v<T, Optimizer>) {
    json = write_optimizer(value);
  } else if constexpr (Struct<T>) {
    std::apply([&](const auto&... field) { (json.push_back(write(field, tensors)), ...); },
               fields_of(const_cast<T&>(value)));
  } else if constexpr (Map<T>) {
    for (const auto& [key, item] : value) {
      json.push_back(Json::array({key, write(item, tensors)}));
    }
  } else if constexpr (IsList<T>) {
    for (const typename T::value_type& item : value) {
      json.push_back(write(item, tensors));
    }
  } else if constexpr (IsOptional<T>) {
    json = value ? Json::array({write(*value, tensors)}) : json;
  } else if constexpr (!std::is_empty_v<T>) {
    json = value;
  }
  return json;
}

template <class T>
T read(const Json& json, const std::vector<at::Tensor>& tensors) {
  T value{};
  if constexpr (std::is_same_v<T, at::Tensor>) {
    value = tensors.at(json);
  } else if constexpr (std::is_same_v<T, std::exception_ptr>) {
    value = read_exception(json);
  } else if constexpr (std::is_same_v<T, Plan>) {
    value = plan_from_json(json.get<std::string>());
  } else if constexpr (std::is_same_v<T, Optimizer>) {
    value = read_optimizer(json);
  } else if constexpr (Struct<T>) {
    std::size_t next = 0;
    std::apply([&]<class... Field>(
                   Field&... field) { ((field = read<Field>(json.at(next++), tensors)), ...); },
               fields_of(value));
  } else if constexpr (Map<T>) {
    for (const Json& entry : json) {
      value[entry.at(0).get<typename T::key_type>()] =
          read<typename T::mapped_type>(entry.at(1), tensors);
    }
  } else if constexpr (IsList<T>) {
    for (const Json& item : json) {
      value.push_back(read<typename T::value_type>(item, tensors));
    }
  } else if constexpr (IsOptional<T>) {
    value = json.empty() ? value : read<typename T::value_type>(json.at(0), tensors);
  } else if constexpr (!std::is_empty_v<T>) {
    value = json.get<T>();
  }
  return value;
}

}  // namespace serialization

/// The packet shares the value's tensors.
template <class T>
Packet serialize(const T& value) {
  Packet packet;
  packet.header = serialization::write(value, packet.tensors);
  return packet;
}

template <class T>
T deserialize(const Packet& packet) {
  return serialization::read<T>(packet.header, packet.tensors);
}

}  // namespace millrace
