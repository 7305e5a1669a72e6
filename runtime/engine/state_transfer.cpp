#include "runtime/engine/state_transfer.h"

#include <millrace/error.h>

#include <fmt/format.h>

#include <algorithm>

#include "runtime/model/layers.h"
#include "runtime/util/crc32c.h"

namespace millrace {
namespace {

using commands::StateAnswer;
using commands::StateRequest;
using RequestKind = StateRequest::Kind;

StateAnswer list_deferred(const PipelineSpec& spec) {
  StateAnswer found;
  for (const Deferred& each : spec.deferred) {
    if (!is_placeholder(each.tensor)) {
      found.entries.push_back({each.name});
    } else if (spec.holder_of(each.tensor)) {
      found.missing.push_back(each.name);
    }
  }
  return found;
}

StateAnswer describe_state(const StateRequest& request, WorkerGroup& workers) {
  StateAnswer found;
  for (const auto& [name, tensor] : workers.state(request.part)) {
    found.entries.push_back({name, tensor.scalar_type(), tensor.sizes().vec()});
  }
  return found;
}

StateAnswer find_not_finite(const StateRequest& request, WorkerGroup& workers) {
  StateAnswer found;
  for (const auto& named : workers.state(request.part)) {
    const at::Tensor tensor = named.second.variable_data();
    if (!tensor.is_floating_point() || tensor.numel() == 0) {
      continue;
    }
    const bool may_be_infinite =
        std::ranges::count(request.entries, named.first, &TensorEntry::name) > 0;
    workers.on_stream_of(tensor, [&] {
      // Unlike `isfinite`, these need no memory of the tensor's size. Both pass a NaN on.
      const Tensors ends{tensor.amin(), tensor.amax()};
      if (may_be_infinite ? ends.front().isnan().item<bool>() : !all_finite(ends)) {
        found.not_finite.push_back(named.first);
      }
    });
  }
  return found;
}

StateAnswer write_own(const StateRequest& request, WorkerGroup& workers) {
  StateAnswer written;
  const TensorMap state = workers.state(request.part);
  for (TensorEntry entry : request.entries) {
    const at::Tensor tensor = workers.on_host(state.at(entry.name));
    if (!io::try_to_write_into(request.path, entry.begin, bytes_in(tensor))) {
      break;
    }
    entry.checksum = crc32c(bytes_in(tensor));
    written.entries.push_back(std::move(entry));
  }
  return written;
}

/// Undefined unless the file has the tensor with that checksum.
at::Tensor read_if_same(std::optional<SafetensorsReader>& reader, const TensorEntry& entry) try {
  if (!reader || !reader->entries().contains(entry.name)) {
    return {};
  }
  const at::Tensor tensor = reader->read(entry.name);
  const bool is_same = tensor.scalar_type() == entry.type && tensor.sizes() == entry.shape &&
                       crc32c(bytes_in(tensor)) == entry.checksum;
  return is_same ? tensor : at::Tensor();
} catch (const InvalidArgument&) {
  return {};
}

StateAnswer read_own(const StateRequest& request, WorkerGroup& workers) {
  std::optional<SafetensorsReader> reader;
  try {
    reader.emplace(request.path);
  } catch (const InvalidArgument&) {
    reader.reset();
  }
  StateAnswer unread;
  for (const TensorEntry& entry : request.entries) {
    if (!workers.wants(request.part, entry.name)) {
      continue;
    }
    if (const at::Tensor tensor = read_if_same(reader, entry); tensor.defined()) {
      workers.put(request.part, {{entry.name, tensor}});
    } else {
      unread.missing.push_back(entry.name);
    }
  }
  return unread;
}

at::Tensor tensor_named(const StateRequest& request, const PipelineSpec& spec,
                        WorkerGroup& workers) {
  const std::string& name = request.entries.at(0).name;
  const auto deferred = std::ranges::find(spec.deferred, name, &Deferred::name);
  return request.part == StatePart::weights && deferred != spec.deferred.end()
             ? deferred->tensor
             : workers.state(request.part).at(name);
}

}  // namespace

StateAnswer answer(const StateRequest& request, const PipelineSpec& spec, WorkerGroup& workers) {
  switch (request.kind) {
    case RequestKind::list_deferred:
      return list_deferred(spec);
    case RequestKind::make_deferred:
      return {.missing = workers.make_deferred()};
    case RequestKind::check_finite:
      return find_not_finite(request, workers);
    case RequestKind::describe:
      return describe_state(request, workers);
    case RequestKind::write:
      return write_own(request, workers);
    case RequestKind::read:
      return read_own(request, workers);
    case RequestKind::fetch:
      return {.tensors = {{"", workers.on_host(tensor_named(request, spec, workers))}}};
    case RequestKind::put:
      workers.put(request.part, request.tensors);
      break;
    case RequestKind::forget_optimizer:
      workers.forget_optimizer();
      break;
  }
  return {};
}

StateAnswer StateTransfer::ask(int rank, const Request& request) {
  if (rank == 0) {
    return answer(request, spec_, workers_);
  }
  channel_->send(rank, request);
  return channel_->receive<Answer>(rank);
}

std::vector<StateAnswer> StateTransfer::ask_all(c10::function_ref<Request(int rank)> request_for) {
  for (int rank = 1; rank < ranks(); ++rank) {
    channel_->send(rank, request_for(rank));
  }
  std::vector<Answer> answers(1);
  std::exception_ptr failure;
  try {
    answers.front() = ask(0, request_for(0));
  } catch (...) {
    // The others' answers must not be left for a later question.
    failure = std::current_exception();
  }
  for (int rank = 1; rank < ranks(); ++rank) {
    answers.push_back(channel_->receive<Answer>(rank));
  }
  if (failure) {
    std::rethrow_exception(failure);
  }
  return answers;
}

at::Tensor StateTransfer::fetch(int rank, StatePart part, const std::string& name) {
  return ask(rank, {.kind = RequestKind::fetch, .part = part, .entries = {{name}}}).tensors.at("");
}

void StateTransfer::place_deferred() {
  if (spec_.deferred.empty()) {
    return;
  }
  const auto put = [&](int rank, const std::string& name, const at::Tensor& tensor) {
    ask(rank, {.kind = RequestKind::put, .tensors = {{name, tensor}}});
  };
  const std::vector<Answer> lists =
      ask_all([](int) { return Request{RequestKind::list_deferred}; });
  std::map<std::string, int> holders;
  for (int rank = 0; rank < ranks(); ++rank) {
    for (const TensorEntry& entry : lists[rank].entries) {
      holders.emplace(entry.name, rank);
    }
  }
  for (int rank = 0; rank < ranks(); ++rank) {
    for (const std::string& name : lists[rank].missing) {
      if (holders.contains(name)) {
        put(rank, name, fetch(holders.at(name), StatePart::weights, name));
      }
    }
  }
  const std::vector<Answer> made = ask_all([](int) { return Request{RequestKind::make_deferred}; });
  for (int rank = 1; rank < ranks(); ++rank) {
    for (const std::string& name : made[rank].missing) {
      put(rank, name, std::ranges::find(spec_.deferred, name, &Deferred::name)->make());
    }
  }
}

void StateTransfer::require_finite(StatePart part, const std::set<std::string>& may_be_infinite) {
  Request request{RequestKind::check_finite, part};
  for (const std::string& name : may_be_infinite) {
    request.entries.push_back({name});
  }
  for (const Answer& found : ask_all([&](int) { return request; })) {
    if (!found.not_finite.empty()) {
      throw NonFiniteState(
          fmt::format("'{}' is not finite, so nothing was saved", found.not_finite.front()));
    }
  }
}

void StateTransfer::write(StatePart part, const std::filesystem::path& path,
                          std::map<std::string, std::string> metadata) {
  metadata.emplace("format", "pt");
  TensorFile described{.metadata = std::move(metadata)};
  std::map<std::string, int> owners;
  const std::vector<Answer> lists =
      ask_all([&](int) { return Request{RequestKind::describe, part}; });
  for (int rank = 0; rank < ranks(); ++rank) {
    for (const TensorEntry& entry : lists[rank].entries) {
      if (owners.emplace(entry.name, rank).second) {
        described.tensors[entry.name] = placeholder(entry.shape, entry.type);
      }
    }
  }

  const io::AtomicFile file(path);
  TensorEntries unwritten = write_header(file, described);
  std::vector<Request> requests(ranks(), {RequestKind::write, part, absolute(file.temporary())});
  for (const auto& [name, entry] : unwritten) {
    requests[owners.at(name)].entries.push_back(entry);
  }
  const std::vector<Answer> written = ask_all([&](int rank) { return requests[rank]; });
  for (const Answer& some : written) {
    for (const TensorEntry& entry : some.entries) {
      unwritten.erase(entry.name);
    }
  }
  for (const auto& [name, entry] : unwritten) {
    file.write(entry.begin, bytes_in(fetch(owners.at(name), part, name)));
  }

  // A network file system may lose what several hosts write into one file.
  SafetensorsReader reader(file.temporary());
  for (const Answer& some : std::span(written).subspan(1)) {
    for (const TensorEntry& entry : some.entries) {
      if (reader.checksum_of(entry.name) != entry.checksum) {
        file.write(entry.begin, bytes_in(fetch(owners.at(entry.name), part, entry.name)));
      }
    }
  }
  file.commit();
}

void StateTransfer::read(StatePart part, const std::filesystem::path& path,
                         SafetensorsReader& reader) {
  if (part == StatePart::optimizer) {
    ask_all([](int) { return Request{RequestKind::forget_optimizer}; });
  }
  std::set<std::string> only_for_rank_0;
  for_each_tensor(spec_.layers, [&](const NamedTensor& named) {
    if (part == StatePart::weights && !spec_.is_deferred(named.tensor)) {
      only_for_rank_0.insert(named.name);
    }
  });
  Request request{RequestKind::read, part, absolute(path)};
  for (const auto& [name, entry] : reader.entries()) {
    if (workers_.wants(part, name)) {
      workers_.put(part, {{name, reader.read(name)}});
    }
    if (ranks() > 1 && !only_for_rank_0.contains(name)) {
      request.entries.emplace_back(entry).checksum = reader.checksum_of(name);
    }
  }
  const std::vector<Answer> unread =
      ask_all([&](int rank) { return rank > 0 ? request : Request{RequestKind::put, part}; });
  for (int rank = 1; rank < ranks(); ++rank) {
    for (const std::string& name : unread[rank].missing) {
      ask(rank, {.kind = RequestKind::put, .part = part, .tensors = {{name, reader.read(name)}}});
    }
  }
}

}  // namespace millrace
