#pragma once

#include "runtime/device/backend.h"

namespace millrace::test {

/// A GPU's stream whose clock moves only when a test moves it.
struct ClockedStream : Stream {
  struct Tick : Event {
    [[nodiscard]] bool done() const override { return true; }
    void wait() const override {}
    [[nodiscard]] double seconds_since(const Event& earlier) const override {
      return time - dynamic_cast<const Tick&>(earlier).time;
    }
    double time = 0;
  };

  ClockedStream() : Stream({at::kCUDA, 0}, std::make_shared<EventPool>()) {}
  std::unique_ptr<Event> new_event(bool /*timed*/) override { return std::make_unique<Tick>(); }
  void mark(Event& event) override { dynamic_cast<Tick&>(event).time = now; }

  double now = 0;
};

}  // namespace millrace::test
