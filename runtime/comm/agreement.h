#pragma once

#include <millrace/options.h>

#include <c10/util/FunctionRef.h>

#include "runtime/comm/world.h"

namespace millrace {

/// For all ranks at once. `describe` gives an object of things that must be equal everywhere.
/// If it throws on any rank, all throw that. If a value differs, all throw InvalidArgument, naming
/// its key.
void require_agreement(World& world, c10::function_ref<Json()> describe);

/// Every option that is plain data, by its name; of the others, whether they are set.
Json options_json(const Options& options);
/// `own`, with the plain options of another rank. The loss, the functions and the optimizer stay.
Options with_options_of(const Json& json, Options own);

}  // namespace millrace
