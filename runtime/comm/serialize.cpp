#include "runtime/comm/serialize.h"

#include "runtime/util/errors.h"

namespace millrace::serialization {
namespace {

enum class Kind : std::uint8_t { stage, stage_memory, loss, rank, state, memory, argument, other };

}  // namespace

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
