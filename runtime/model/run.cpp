#include "runtime/model/run.h"

#include <millrace/error.h>

#include <ATen/SequenceNumber.h>
#include <ATen/autocast_mode.h>
#include <ATen/record_function.h>
#include <c10/core/GradMode.h>
#include <fmt/format.h>

#include "runtime/util/errors.h"

namespace millrace {

Value run_layer(const Layer& layer, const Value& input, const RngKey& key) {
  try {
    if (layer.check_input && key.layer > 0) {
      layer.check_input(input, c10::GradMode::is_enabled());
    }
    const RngScope draws(key);
    return layer.forward(input);
  } catch (...) {
    throw LayerFailure(layer.name, message_of(std::current_exception()));
  }
}

void throw_loss_failure() {
  std::throw_with_nested(Error("the loss failed: " + message_of(std::current_exception())));
}

at::Tensor run_loss(const Loss& loss, const Value& output, const Value& target, const RngKey& key) {
  at::Tensor value;
  try {
    const RngScope draws(key);
    value = loss(output, target);
  } catch (...) {
    throw_loss_failure();
  }
  if (!value.defined() || value.numel() != 1) {
    throw Error(fmt::format("the loss gave {} numbers; it must give their mean",
                            value.defined() ? value.numel() : 0));
  }
  return value.dim() == 0 ? value : value.reshape({});
}

at::Tensor run_metric(const Metric& metric, const Value& output, const Value& target) {
  at::Tensor value;
  try {
    const c10::NoGradGuard no_grad;
    value = metric(output, target);
  } catch (...) {
    std::throw_with_nested(Error("the metric failed: " + message_of(std::current_exception())));
  }
  if (value.defined() && value.numel() != 1) {
    throw Error(fmt::format("the metric gave {} numbers; it must give their sum", value.numel()));
  }
  return !value.defined() || value.dim() == 0 ? value : value.reshape({});
}

namespace node_numbers {
namespace {

thread_local std::int64_t last = -1;

std::unique_ptr<at::ObserverContext> note(const at::RecordFunction& node) {
  last = node.seqNr();
  return nullptr;
}

}  // namespace

void track() {
  at::addThreadLocalCallback(
      at::RecordFunctionCallback(note).scopes({at::RecordScope::BACKWARD_FUNCTION}));
}

std::int64_t next() { return static_cast<std::int64_t>(at::sequence_number::peek()); }

std::int64_t last_run() { return last; }

}  // namespace node_numbers

namespace autocast = at::autocast;

Autocast::Autocast(c10::DeviceType device, bool enabled, c10::ScalarType type)
    : device_(device),
      was_enabled_(autocast::is_autocast_enabled(device)),
      was_caching_(autocast::is_autocast_cache_enabled()),
      previous_type_(autocast::get_autocast_dtype(device)) {
  autocast::set_autocast_enabled(device, enabled);
  autocast::set_autocast_dtype(device, type);
  // The cache of converted weights does not notice updates.
  autocast::set_autocast_cache_enabled(false);
}

Autocast::~Autocast() {
  autocast::set_autocast_enabled(device_, was_enabled_);
  autocast::set_autocast_dtype(device_, previous_type_);
  autocast::set_autocast_cache_enabled(was_caching_);
}

}  // namespace millrace
