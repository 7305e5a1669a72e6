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

std::uint32_t fingerprint_of(const PipelineSpec& spec) {
  std::uint32_t fingerprint = 0;
  for (const Layer& layer : spec.layers) {
    fingerprint = crc32c(std::to_string(layer.sources_fingerprint), fingerprint);
  }
  return fingerprint;
}

/// By tensor, the ranks other than 0 whose stages use it.
std::map<const void*, std::set<int>> other_users(const PipelineSpec& spec) {
  const Placement& placement = spec.placement;
  std::map<const void*, std::set<int>> users;
  for (int replica = 0; replica < placement.replicas; ++replica) {
    for (int chunk = 0; chunk < placement.chunks(); ++chunk) {
      if (const int rank = placement.ranks[placement.worker_of(replica, chunk)]; rank > 0) {
        for_each_tensor(spec.layers_of(chunk), [&](const NamedTensor& named) {
          users[named.tensor.unsafeGetTensorImpl()].insert(rank);
        });
      }
    }
  }
  return users;
}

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
  for (const auto& [name, each] : workers.state(request.part)) {
    found.entries.push_back({name, each.tensor.scalar_type(), each.tensor.sizes().vec()});
  }
  return found;
}

StateAnswer find_not_finite(const StateRequest& request, WorkerGroup& workers) {
  StateAnswer found;
  for (const auto& named : workers.state(request.part)) {
    const at::Tensor tensor = named.second.tensor.variable_data();
    if (!tensor.is_floating_point() || tensor.numel() == 0) {
      continue;
    }
    const bool may_be_infinite =
        std::ranges::count(request.entries, named.first, &TensorEntry::name) > 0;
    workers.on_stream_of(named.second, [&] {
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
  const auto state = workers.state(request.part);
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

TensorOnDevice tensor_named(const StateRequest& request, const PipelineSpec& spec,
                            WorkerGroup& workers) {
  const std::string& name = request.entries.at(0).name;
  const auto deferred = std::ranges::find(spec.deferred, name, &Deferred::name);
  return request.part == StatePart::weights && deferred != spec.deferred.end()
             ? workers.with_device(deferred->tensor)
             : workers.state(request.part).at(name);
}

}  // namespace

StateAnswer answer(const StateRequest& request, const PipelineSpec& spec, WorkerGroup& workers) {
  switch (request.kind) {
    case RequestKind::list_deferred:
      return list_deferred(spec);
    case RequestKind::make_deferred:
      return {.missing = workers.make_deferred(request.fingerprint == fingerprint_of(spec))};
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

void StateTransfer::put(int rank, const std::string& name, const at::Tensor& tensor) {
  ask(rank, {.kind = RequestKind::put, .tensors = {{name, tensor}}});
}

void StateTransfer::compare_deferred(bool sends) {
  if (ranks() == 1 || spec_.deferred.empty()) {
    return;
  }
  const auto users = other_users(spec_);
  for (const auto& [name, tensor, source] : spec_.deferred) {
    const auto found = users.find(tensor.unsafeGetTensorImpl());
    if (is_placeholder(tensor) || found == users.end()) {
      continue;
    }
    const at::Tensor numbers = workers_.on_host(workers_.with_device(tensor));
    const std::uint32_t checksum = crc32c(bytes_in(numbers));
    if (std::exchange(checksums_[name], checksum) != checksum && sends) {
      for (const int rank : found->second) {
        put(rank, name, numbers);
      }
    }
    if (sends && !spec_.holder_of(tensor)) {
      make_placeholder(tensor);
      checksums_.erase(name);
    }
  }
}

void StateTransfer::place_deferred() {
  if (spec_.deferred.empty()) {
    return;
  }
  send_changed();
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
  const std::vector<Answer> made = ask_all([&](int) {
    return Request{.kind = RequestKind::make_deferred, .fingerprint = fingerprint_of(spec_)};
  });
  for (int rank = 1; rank < ranks(); ++rank) {
    for (const std::string& name : made[rank].missing) {
      put(rank, name, std::ranges::find(spec_.deferred, name, &Deferred::name)->make());
    }
  }
  note_unchanged();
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
  const TensorEntries entries = write_header(file, described);
  std::vector<Request> requests(ranks(), {RequestKind::write, part, absolute(file.temporary())});
  for (const auto& [name, entry] : entries) {
    requests[owners.at(name)].entries.push_back(entry);
  }
  const std::vector<Answer> written = ask_all([&](int rank) { return requests[rank]; });
  std::map<std::string, std::uint32_t> checksums;
  for (const Answer& some : written) {
    for (const TensorEntry& entry : some.entries) {
      checksums[entry.name] = entry.checksum;
    }
  }
  const auto write_fetched = [&](const std::string& name) {
    file.write(entries.at(name).begin, bytes_in(fetch(owners.at(name), part, name)));
  };
  for (const auto& [name, entry] : entries) {
    if (!checksums.contains(name)) {
      write_fetched(name);
    }
  }

  // A network file system may lose what several hosts write into one file, and rank 0's bytes too.
  if (std::ranges::any_of(std::span(written).subspan(1),
                          [](const Answer& some) { return !some.entries.empty(); })) {
    SafetensorsReader reader(file.temporary());
    for (const auto& [name, checksum] : checksums) {
      if (reader.checksum_of(name) != checksum) {
        write_fetched(name);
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
  if (part == StatePart::weights) {
    note_unchanged();
  }
}

}  // namespace millrace
