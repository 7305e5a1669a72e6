#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include <utility>
#include <vector>

#include "runtime/ranks/circle.h"

namespace millrace {

inline c10::intrusive_ptr<c10d::Store> store_of(const Meeting& meeting) {
  return c10::intrusive_ptr<c10d::Store>::reclaim_copy(meeting.store.get());
}

/// c10d's sends and receives, for Gloo and NCCL alike.
class C10dCircle : public Circle {
 public:
  /// `patience` is for `Work::wait`.
  C10dCircle(c10::intrusive_ptr<c10d::Backend> backend, std::chrono::milliseconds patience)
      : backend_(std::move(backend)), patience_(patience) {}

  void exchange(std::span<const at::Tensor> sends, std::span<const at::Tensor> receives) override {
    const int peer = 1 - backend_->getRank();
    const bool groups = backend_->supportsCoalescing();
    if (groups) {
      backend_->startCoalescing();
    }
    std::vector<c10::intrusive_ptr<c10d::Work>> works;
    for (const at::Tensor& tensor : receives) {
      std::vector one{tensor};
      works.push_back(backend_->recv(one, peer, /*tag=*/0));
    }
    for (const at::Tensor& tensor : sends) {
      std::vector one{tensor};
      works.push_back(backend_->send(one, peer, /*tag=*/0));
    }
    if (groups) {
      works = {backend_->endCoalescing()};
    }
    for (const c10::intrusive_ptr<c10d::Work>& work : works) {
      work->wait(patience_);
    }
  }

 protected:
  [[nodiscard]] c10d::Backend& backend() const { return *backend_; }

 private:
  c10::intrusive_ptr<c10d::Backend> backend_;
  std::chrono::milliseconds patience_;
};

}  // namespace millrace
