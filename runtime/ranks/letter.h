#pragma once

#include <c10/util/FunctionRef.h>

#include <exception>
#include <optional>
#include <vector>

#include "runtime/plan/json_fields.h"
#include "runtime/ranks/circle.h"

namespace millrace {

/// What one process sends another. Its tensors arrive with their dtypes, shapes and strides, and
/// may be undefined.
struct Letter {
  Json text{};
  std::vector<at::Tensor> tensors{};
};

/// The sizes of the tensors that have lately gone one way. Both ends keep it alike. While they
/// repeat, the tensors travel with their envelope, which spares a round trip.
struct Habit {
  std::vector<std::int64_t> sizes{};
  bool holds = false;
};
struct Habits {
  Habit out;
  Habit in;
};

/// The way to one other process.
struct Passage {
  Circle& host;
  /// If given, it carries the tensors in `memory`, on the calling thread's stream. Their shapes go
  /// by `host`, so no GPU waits for that.
  Circle* device = nullptr;
  at::Device memory = at::kCPU;
  Habits* habits = nullptr;
};

/// Sends `letter`, unless it is null, and receives one if `expects`. The other end does the
/// converse. `on_progress` is called whenever some megabytes have passed.
std::optional<Letter> swap_letters(
    const Passage& passage, const Letter* letter, bool expects,
    c10::function_ref<void()> on_progress = [] {});

/// For throwing an exception again in another process, as the same kind of Error.
Json failure_json(const std::exception_ptr& failure);
std::exception_ptr failure_from(const Json& json);

}  // namespace millrace
