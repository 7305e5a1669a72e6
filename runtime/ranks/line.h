#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <thread>

#include "runtime/ranks/letter.h"
#include "runtime/util/channel.h"

namespace millrace {

/// Letters to and from one other process, in order. Sending never waits. Any thread may call it.
class Line {
 public:
  /// Both are called on the line's own thread; `on_end` once, when the connection has closed.
  Line(std::unique_ptr<Circle> circle, std::function<void(Letter)> on_letter,
       std::function<void()> on_end);
  ~Line();
  Line(const Line&) = delete;
  Line& operator=(const Line&) = delete;

  /// The tensors must be on the CPU, and stay as they are.
  void send(Letter letter) { outgoing_.push(std::move(letter)); }
  /// Whether anything has arrived since the last call, be it part of a letter.
  bool take_sign_of_life() { return heard_.exchange(false); }
  /// Drops what has not been sent.
  void close();

 private:
  std::unique_ptr<Circle> circle_;
  Channel<Letter> outgoing_;
  std::atomic<bool> heard_ = true;
  std::jthread writer_;
  std::jthread reader_;
};

}  // namespace millrace
