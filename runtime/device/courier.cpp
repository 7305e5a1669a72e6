#include "runtime/device/courier.h"

#include <millrace/error.h>

#include <fmt/format.h>

#include <algorithm>

#include "runtime/util/errors.h"

namespace millrace {
namespace {

constexpr std::chrono::milliseconds kWatchInterval{20};

}  // namespace

Courier::Courier(std::vector<Wire*> wires, OnFailure on_failure, std::chrono::milliseconds patience)
    : wires_(std::move(wires)),
      on_failure_(std::move(on_failure)),
      patience_(patience),
      thread_([this] { work(); }) {}

Courier::~Courier() { orders_.close(); }

void Courier::send(Route& route, Parcel parcel, std::function<void(Parcel)> deliver) {
  orders_.push([this, &route, parcel = std::move(parcel), deliver = std::move(deliver)] {
    Parcel carried = route.carry(parcel);
    follow(parcel.ready, carried.ready);
    deliver(std::move(carried));
  });
}

void Courier::sum(AllReduce& all_reduce, std::vector<Parcel> parcels,
                  std::function<void(std::vector<Parcel>)> deliver) {
  orders_.push([this, &all_reduce, parcels = std::move(parcels), deliver = std::move(deliver)] {
    std::vector<Parcel> sums = all_reduce.sum(parcels);
    // The patience starts only once every GPU's data is ready.
    for (const Parcel& parcel : parcels) {
      follow(parcel.ready, parcel.ready);
    }
    for (const Parcel& sum : sums) {
      follow(parcels.back().ready, sum.ready);
    }
    deliver(std::move(sums));
  });
}

void Courier::follow(EventPtr ready, EventPtr arrived) {
  if (under_way_.empty()) {
    last_progress_ = Clock::now();
  }
  under_way_.push_back({std::move(ready), std::move(arrived)});
}

void Courier::work() {
  try {
    while (!orders_.closed()) {
      if (const auto order = under_way_.empty() ? orders_.pop() : orders_.pop(kWatchInterval)) {
        const std::lock_guard not_during_a_capture(capture_mutex());
        (*order)();
      }
      watch();
    }
    for (watch(); !under_way_.empty(); watch()) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  } catch (...) {
    // First, so that nobody takes the data of an aborted transfer for a result.
    on_failure_(std::make_exception_ptr(
        Error("a transfer between GPUs failed: " + message_of(std::current_exception()))));
    std::ranges::for_each(wires_, &Wire::abort);
  }
}

void Courier::watch() {
  const Clock::time_point now = Clock::now();
  while (!under_way_.empty() && under_way_.front().arrived->done()) {
    under_way_.pop_front();
    last_progress_ = now;
  }
  if (under_way_.empty()) {
    return;
  }
  std::ranges::for_each(wires_, &Wire::check);
  if (!under_way_.front().ready->done()) {
    last_progress_ = now;
  } else if (now - last_progress_ > patience_) {
    throw Error(
        fmt::format("it has not arrived {} ms after its data was ready", patience_.count()));
  }
}

}  // namespace millrace
