#include "runtime/comm/serialize.h"

#include "runtime/util/errors.h"

namespace millrace::serialization {
namespace {

enum class Kind : std::uint8_t { stage, stage_memory, loss, rank, state, memory, argument, other };

template <class Settings>
auto numbers_of(Settings& settings) {
  if constexpr (requires { settings.beta1; }) {
    return std::tie(settings.lr, settings.weight_decay, settings.beta1, settings.beta2,
                    settings.eps);
  } else if constexpr (requires { settings.rho; }) {
    return std::tie(settings.lr, settings.weight_decay, settings.rho, settings.eps);
  } else if constexpr (requires { settings.momentum; }) {
    return std::tie(settings.lr, settings.weight_decay, settings.momentum, settings.nesterov);
  } else {
    return std::tie(settings.lr, settings.weight_decay);
  }
}

}  // namespace

Json write_optimizer(const Optimizer& optimizer) {
  const auto numbers = [](const auto& settings) { return Json(numbers_of(settings)); };
  return Json::array({optimizer.index(), std::visit(numbers, optimizer)});
}

Optimizer read_optimizer(const Json& json) {
  const std::array<Optimizer, std::variant_size_v<Optimizer>> kinds{Adam(), AdamW(), SGD(),
                                                                    CustomOptimizer(), Adadelta()};
  Optimizer optimizer = kinds.at(json.at(0));
  std::size_t next = 0;
  const auto read_each = [&](auto&... number) { (json.at(1).at(next++).get_to(number), ...); };
  std::visit([&](auto& settings) { std::apply(read_each, numbers_of(settings)); }, optimizer);
  return optimizer;
}

Json write_exception(const std::exception_ptr& exception) {
  if (!exception) {
    return {};
  }
  const std::string message = message_of(exception);
  try {
    std::rethrow_exception(exception);
  } catch (const StageError& error) {
    const Kind kind = is_any_of<OutOfMemory>(exception) ? Kind::stage_memory : Kind::stage;
    return {kind, message, error.stage(), error.layer()};
  } catch (const NonFiniteLoss& error) {
    return {Kind::loss, message, error.step()};
  } catch (const RankLost& error) {
    return {Kind::rank, message, error.rank()};
  } catch (const NonFiniteState&) {
    return {Kind::state, message};
  } catch (...) {
    const Kind kind = is_any_of<InvalidArgument>(exception) ? Kind::argument : Kind::other;
    return {is_out_of_memory(exception) ? Kind::memory : kind, message};
  }
}

std::exception_ptr read_exception(const Json& json) {
  if (json.is_null()) {
    return nullptr;
  }
  const std::string message = json.at(1);
  switch (json.at(0).get<Kind>()) {
    case Kind::stage:
      return std::make_exception_ptr(StageError(message, json.at(2), json.at(3)));
    case Kind::stage_memory:
      return std::make_exception_ptr(OutOfMemory(message, json.at(2), json.at(3)));
    case Kind::loss:
      return std::make_exception_ptr(NonFiniteLoss(message, json.at(2)));
    case Kind::rank:
      return std::make_exception_ptr(RankLost(message, json.at(2)));
    case Kind::state:
      return std::make_exception_ptr(NonFiniteState(message));
    case Kind::memory:
      return std::make_exception_ptr(DoesNotFit(message));
    case Kind::argument:
      return std::make_exception_ptr(InvalidArgument(message));
    case Kind::other:
      break;
  }
  return std::make_exception_ptr(Error(message));
}

std::exception_ptr with_prefix(const std::string& prefix, const std::exception_ptr& exception) {
  Json json = write_exception(exception);
  json[1] = prefix + message_of(exception);
  return read_exception(json);
}

}  // namespace millrace::serialization
