#pragma once

#include <millrace/loss.h>

#include <c10/core/DeviceType.h>
#include <c10/core/ScalarType.h>

#include <cstdint>
#include <stdexcept>
#include <string>

#include "runtime/model/layers.h"
#include "runtime/model/random.h"

// Running users' code so that a failure says where it happened.

namespace millrace {

/// Turns autocast on or off for this thread while it lives.
class Autocast {
 public:
  Autocast(c10::DeviceType device, bool enabled, c10::ScalarType type = c10::kBFloat16);
  ~Autocast();
  Autocast(const Autocast&) = delete;
  Autocast& operator=(const Autocast&) = delete;

 private:
  c10::DeviceType device_;
  bool was_enabled_;
  bool was_caching_;
  c10::ScalarType previous_type_;
};

/// Made inside a handler, it keeps the exception that the layer threw.
struct LayerFailure : std::runtime_error, std::nested_exception {
  LayerFailure(std::string name, const std::string& message)
      : runtime_error(message), layer(std::move(name)) {}

  std::string layer;
};

/// Throws LayerFailure.
Value run_layer(const Layer& layer, const Value& input, const RngKey& key);

/// Call it inside the handler of what a loss has thrown.
[[noreturn]] void throw_loss_failure();

/// The loss as a tensor without dimensions. Throws Error, also for a result that is no scalar.
at::Tensor run_loss(const Loss& loss, const Value& output, const Value& target, const RngKey& key);

/// Likewise, but a metric may also give nothing.
at::Tensor run_metric(const Metric& metric, const Value& output, const Value& target);

/// One backward call covers many layers. Autograd numbers the nodes that a thread makes, so the
/// number of the node that ran last tells which layer failed.
namespace node_numbers {

/// Makes `last_run` work on this thread.
void track();
std::int64_t next();
std::int64_t last_run();

}  // namespace node_numbers

}  // namespace millrace
