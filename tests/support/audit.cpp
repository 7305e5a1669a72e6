#include "tests/support/audit.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty_like.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <atomic>
#include <cstring>
#include <mutex>
#include <random>
#include <thread>

#include "runtime/comm/gloo.h"
#include "tests/support/recording.h"

namespace millrace::test {
namespace {

using Role = Audit::Role;

// Below the runtime's key for replicas, so that it sees the tensors that are really used.
constexpr c10::DispatchKey kKey = c10::DispatchKey::TESTING_ONLY_GenericWrapper;

struct Record {
  Audit::Settings settings;
  RaceDetector detector{};
  Audit::Counts counts{};
  std::set<std::thread::id> communicator_threads{};
  std::set<const void*> pinned{};
};

// Global, because the dispatcher's and the allocator's hooks are.
std::mutex record_mutex;
std::optional<Record> the_record;
thread_local int current = RaceDetector::kHost;
thread_local bool may_wait = true;

template <class Work>
auto with_record(Work work) {
  const std::lock_guard lock(record_mutex);
  return work(the_record.value());
}

void note_use(const at::Tensor& tensor, int stream, bool writes, std::string_view op) {
  if (tensor.defined() && tensor.has_storage() && tensor.numel() > 0) {
    with_record([&](Record& r) { r.detector.use(tensor.storage().data(), stream, writes, op); });
  }
}

void note_synchronization() {
  if (!may_wait) {
    throw std::runtime_error("called a synchronizing operation");
  }
  with_record([](Record& r) {
    r.counts.worker_synchronizations += r.detector.role(current) == Role::compute ? 1 : 0;
  });
}

void note_argument(const c10::IValue& value, bool writes, std::string_view op) {
  if (value.isTensor()) {
    note_use(value.toTensor(), current, writes, op);
  } else if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) {
      note_argument(item, writes, op);
    }
  }
}

void slow_down(Link link) {
  if (with_record([&](Record& r) { return r.settings.slow_link == link; })) {
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
}

void note_copy(const at::Tensor& destination) {
  const bool transfers = with_record([&](Record& r) {
    if (r.detector.role(current) != Role::transfer) {
      return false;
    }
    if (r.pinned.contains(destination.storage().data())) {
      r.counts.bytes_downloaded += static_cast<std::int64_t>(destination.nbytes());
    }
    return true;
  });
  if (transfers) {
    slow_down(Link::copy);
  }
}

void audit_operation(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard only_the_outermost(kKey);
  const c10::FunctionSchema& schema = op.schema();
  const std::string& name = schema.name();
  if (name == "aten::item" || name == "aten::_local_scalar_dense" || name == "aten::is_nonzero") {
    note_synchronization();
  }
  if (name == "aten::copy_") {
    note_copy(stack->end()[-std::ssize(schema.arguments())].toTensor());
  }
  // These look only at their argument's shape.
  if (!name.ends_with("_like")) {
    auto value = stack->end() - std::ssize(schema.arguments());
    for (const c10::Argument& argument : schema.arguments()) {
      const bool declared = argument.alias_info() != nullptr && argument.alias_info()->isWrite();
      // Batch norm's schema keeps quiet about its statistics.
      note_argument(*value++, declared || argument.name().starts_with("running_"), name);
    }
  }
  op.callBoxed(stack);
  for (auto result = stack->end() - std::ssize(schema.returns()); result != stack->end();
       ++result) {
    if (!name.starts_with("aten::empty")) {
      note_argument(*result, /*writes=*/false, name);
    }
  }
}

struct AuditEvent final : Event {
  [[nodiscard]] bool done() const override { return true; }
  void wait() const override {
    note_synchronization();
    join_into(RaceDetector::kHost);
  }

  [[nodiscard]] double seconds_since(const Event& earlier) const override {
    return std::chrono::duration<double>(time - dynamic_cast<const AuditEvent&>(earlier).time)
        .count();
  }

  void join_into(int stream) const {
    with_record([&](Record& r) {
      if (r.settings.dropped_wait != std::pair(r.detector.role(stream), role)) {
        r.detector.wait(stream, clock);
      }
    });
  }

  RaceDetector::Clock clock;
  Role role{};
  bool timed = false;
  std::chrono::steady_clock::time_point time;
};

class AuditStream final : public Stream {
 public:
  AuditStream(at::Device device, int number, const std::shared_ptr<EventPool>& events)
      : Stream(device, device.is_cpu() ? nullptr : events), id(number) {}

  void run(c10::function_ref<void()> work) override {
    const auto restore =
        c10::make_scope_exit([outer = std::exchange(current, id)] { current = outer; });
    const c10::impl::IncludeDispatchKeyGuard audited(kKey);
    work();
  }

  void wait(const EventPtr& event) override {
    dawdle();
    if (event) {
      dynamic_cast<const AuditEvent&>(*event).join_into(id);
    }
  }

  void retain(const at::Tensor& tensor) override {
    with_record([&](Record& r) {
      if (r.settings.dropped_retain != r.detector.role(id)) {
        r.detector.retain(tensor.storage().data(), id);
      }
    });
  }

  void forbid_waits(c10::function_ref<void()> work) override {
    may_wait = false;
    const auto restore = c10::make_scope_exit([] { may_wait = true; });
    work();
  }

  std::unique_ptr<Graph> capture(c10::function_ref<void()> work,
                                 std::span<const at::Generator> generators) override {
    static std::atomic<int> under_way = 0;
    const bool is_alone = ++under_way == 1;
    const auto end = c10::make_scope_exit([] { --under_way; });
    with_record([&](Record& r) {
      ++r.counts.captures;
      if (!is_alone) {
        r.detector.report("two captures overlap");
      }
    });
    std::unique_ptr<Graph> graph;
    forbid_waits([&] { graph = record_graph(work, generators); });
    return graph;
  }

  const int id;

 private:
  std::unique_ptr<Event> new_event(bool timed) override {
    with_record([](Record& r) { ++r.counts.events_made; });
    auto event = std::make_unique<AuditEvent>();
    event->timed = timed;
    return event;
  }

  void mark(Event& any) override {
    dawdle();
    auto& event = dynamic_cast<AuditEvent&>(any);
    event.time = std::chrono::steady_clock::now();
    with_record([&](Record& r) {
      event.clock = r.detector.record(id);
      event.role = r.detector.role(id);
      r.counts.timed_events_recorded += event.timed ? 1 : 0;
    });
  }

  static void dawdle() {
    thread_local std::minstd_rand random{std::random_device()()};
    if (with_record([](Record& r) { return r.settings.jitter; }) && random() % 4 == 0) {
      std::this_thread::sleep_for(std::chrono::microseconds(random() % 500));
    }
  }
};

/// Like NCCL, it moves bytes and knows nothing of strides.
class AuditCommunicator final : public Communicator {
 public:
  void transmit(std::span<const at::Tensor> from, Stream& sender, std::span<const at::Tensor> to,
                Stream& receiver) override {
    const int sending = dynamic_cast<AuditStream&>(sender).id;
    const int receiving = dynamic_cast<AuditStream&>(receiver).id;
    with_record([&](Record& r) {
      r.communicator_threads.insert(std::this_thread::get_id());
      if (++r.counts.communicator_transfers >
          r.settings.transfers_until_failure.value_or(INT_MAX)) {
        throw std::runtime_error("the cable fell out");
      }
    });
    slow_down(Link::nccl);
    for (const at::Tensor& source : from) {
      note_use(source, sending, /*writes=*/false, "a send");
    }
    with_record([&](Record& r) { r.detector.wait(receiving, r.detector.record(sending)); });
    for (std::size_t i = 0; i < from.size(); ++i) {
      note_use(to[i], receiving, /*writes=*/true, "a receive");
      if (from[i].nbytes() > 0) {
        std::memcpy(to[i].mutable_data_ptr(), from[i].const_data_ptr(), from[i].nbytes());
      }
    }
  }

  void all_reduce(std::span<const at::Tensor> tensors,
                  std::span<const std::unique_ptr<Stream>> streams) override {
    with_record([](Record& r) {
      r.communicator_threads.insert(std::this_thread::get_id());
      ++r.counts.communicator_all_reduces;
    });
    const at::Tensor sum = tensors.front().clone();
    for (const at::Tensor& term : tensors.subspan(1)) {
      sum.add_(term);
    }
    for (std::size_t gpu = 0; gpu < tensors.size(); ++gpu) {
      note_use(tensors[gpu], dynamic_cast<AuditStream&>(*streams[gpu]).id, /*writes=*/true,
               "an all-reduce");
      tensors[gpu].copy_(sum);
    }
  }

  void check() override {}
  void abort() noexcept override { is_aborted_ = true; }
  [[nodiscard]] bool is_aborted() const override { return is_aborted_; }

 private:
  bool is_aborted_ = false;
};

/// Gloo in NCCL's place, as work of the calling thread's stream.
class AuditProcessGroup final : public ProcessGroup {
 public:
  explicit AuditProcessGroup(const GroupOptions& group_options)
      : ranks_(group_options.ranks), gloo_(Gloo(find_launch()).connect(group_options)) {}

  void exchange(std::span<const at::Tensor> sends, std::span<const at::Tensor> receives) override {
    note({ranks_, sends.size(), receives.size()});
    for (const at::Tensor& tensor : sends) {
      note_use(tensor, current, /*writes=*/false, "a send");
    }
    for (const at::Tensor& tensor : receives) {
      note_use(tensor, current, /*writes=*/true, "a receive");
    }
    gloo_->exchange(sends, receives);
    const bool aborts = !receives.empty() && with_record([](Record& r) {
      std::optional<int>& left = r.settings.exchanges_until_abort;
      return left && (*left)-- == 0;
    });
    if (aborts) {
      is_aborted_ = true;
      std::ranges::for_each(receives, &at::Tensor::zero_);
    }
  }

  void all_reduce(const at::Tensor& tensor) override {
    note({ranks_});
    note_use(tensor, current, /*writes=*/true, "an all-reduce");
    const c10::impl::ExcludeDispatchKeyGuard not_on_gloos_thread(kKey);
    gloo_->all_reduce(tensor);
  }

  void check() override {
    if (is_aborted_) {
      throw std::runtime_error("the watchdog has aborted the communicator");
    }
  }

  void close() noexcept override { gloo_->close(); }

 private:
  static void note(const Audit::Crossing& crossing) {
    with_record([&](Record& r) {
      r.communicator_threads.insert(std::this_thread::get_id());
      r.counts.crossings.push_back(crossing);
    });
  }

  std::vector<int> ranks_;
  std::unique_ptr<ProcessGroup> gloo_;
  std::atomic<bool> is_aborted_ = false;
};

void on_allocate(const void* memory, std::size_t /*bytes*/) {
  with_record([&](Record& r) { r.detector.allocate(memory, current); });
}

void on_release(const void* memory) {
  with_record([&](Record& r) {
    r.detector.release(memory);
    r.pinned.erase(memory);
  });
}

}  // namespace

TORCH_LIBRARY_IMPL(_, TESTING_ONLY_GenericWrapper, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&audit_operation>());
}

Audit::Audit(const Settings& settings) : settings_(settings) {
  enable_recording();
  the_record.emplace(Record{settings});
  for (int gpu = 0; gpu < settings.gpus; ++gpu) {
    callers_streams_[gpu] = the_record->detector.add_stream(
        Role::caller, {at::kCUDA, static_cast<at::DeviceIndex>(gpu)});
  }
  allocations_.emplace(on_allocate, on_release);
}

Audit::~Audit() {
  allocations_.reset();
  the_record.reset();
}

std::set<std::string> Audit::findings() {
  return with_record([](Record& r) { return r.detector.findings(); });
}

Audit::Counts Audit::take_counts() {
  return with_record([](Record& r) {
    r.counts.threads_using_communicators = std::exchange(r.communicator_threads, {}).size();
    return std::exchange(r.counts, {});
  });
}

void Audit::describe(SystemInfo& info) const { info.gpus = settings_.gpus; }

DeviceInfo Audit::inspect(at::Device device) const {
  if (device.is_cpu() || settings_.gpu_kinds.empty()) {
    return Backend::inspect(device);
  }
  return settings_.gpu_kinds.at(device.index());
}

std::unique_ptr<Stream> Audit::new_stream(at::Device device, Purpose purpose) {
  const Role role = purpose == Purpose::compute ? Role::compute : Role::transfer;
  return std::make_unique<AuditStream>(
      device, device.is_cpu() ? RaceDetector::kHost : with_record([&](Record& r) {
        return r.detector.add_stream(role, device);
      }),
      events());
}

std::unique_ptr<Stream> Audit::current_stream(at::Device device) {
  return std::make_unique<AuditStream>(
      device, device.is_cpu() ? RaceDetector::kHost : callers_streams_.at(device.index()),
      events());
}

std::unique_ptr<Communicator> Audit::new_communicator(const std::vector<int>& /*gpus*/) {
  with_record([](Record& r) { ++r.counts.communicators_made; });
  return std::make_unique<AuditCommunicator>();
}

std::unique_ptr<ProcessGroup> Audit::join(const GroupOptions& group_options) {
  with_record([](Record& r) { ++r.counts.communicators_made; });
  return std::make_unique<AuditProcessGroup>(group_options);
}

at::Tensor Audit::pinned_like(const at::Tensor& tensor, at::MemoryFormat format) {
  at::Tensor pinned = at::empty_like(tensor, {}, format);
  with_record([&](Record& r) {
    r.detector.pin(pinned.storage().data());
    r.pinned.insert(pinned.storage().data());
    ++r.counts.pinned_buffers;
  });
  return pinned;
}

bool Audit::is_pinned(const at::Tensor& tensor) const {
  return with_record([&](Record& r) { return r.pinned.contains(tensor.storage().data()); });
}

at::Device Audit::memory_of(at::Device /*device*/) const { return at::kCPU; }

at::Device Audit::device_of(const at::Tensor& /*tensor*/) const { return settings_.callers_device; }

}  // namespace millrace::test
