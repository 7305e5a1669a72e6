#pragma once

#include <millrace/options.h>

#include <c10/util/FunctionRef.h>

#include "runtime/comm/control_channel.h"

namespace millrace {

/// All ranks call it. `describe` returns a JSON object of the things that must be equal everywhere.
/// If it throws on any rank, all throw that. If a value differs, all throw InvalidArgument, naming
/// its key.
void require_agreement(ControlChannel& channel, c10::function_ref<Json()> describe);

/// The part of the Options that can go to another rank: what is plain data, by name, and for each
/// function whether it is set.
struct PlainOptions {
  Json fields{};

  static PlainOptions of(const Options& options);

  /// `own` with these values. It keeps its optimizer and functions, but loses the loss or the
  /// metric if the sender had none.
  [[nodiscard]] Options applied_to(Options own) const;

  friend auto fields_of(PlainOptions& self) { return std::tie(self.fields); }
};

}  // namespace millrace
