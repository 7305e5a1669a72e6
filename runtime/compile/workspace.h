#pragma once

#include <ATen/ops/empty.h>

#include <algorithm>
#include <memory>
#include <vector>

#include "runtime/compile/frame.h"

namespace millrace::compile {

/// The memory that one chunk's compiled passes reuse, whatever their shapes.
class Workspace {
 public:
  /// Memory that only grows.
  class Block {
   public:
    std::byte* reserve(Index bytes) {
      if (!memory_.defined() || memory_.numel() < bytes) {
        memory_.reset();
        memory_ = at::empty({bytes}, at::kByte);
      }
      return static_cast<std::byte*>(memory_.mutable_data_ptr());
    }

   private:
    at::Tensor memory_;
  };

  /// What one micro-batch has to itself.
  struct Slot {
    Frame frame;
    Block arena;
  };

  /// The one that was given back last, which the cache may still have.
  std::unique_ptr<Slot> take() {
    if (idle_.empty()) {
      return std::make_unique<Slot>();
    }
    std::unique_ptr<Slot> slot = std::move(idle_.back());
    idle_.pop_back();
    return slot;
  }

  void give_back(std::unique_ptr<Slot> slot) {
    slot->frame.holders.clear();
    idle_.push_back(std::move(slot));
  }

  /// Valid until the next call.
  std::byte* scratch(Index bytes) { return scratch_.reserve(bytes); }

  /// Writes to that much of an arena and of the scratch memory.
  void touch(Index arena_bytes, Index scratch_bytes) {
    std::unique_ptr<Slot> slot = take();
    std::fill_n(slot->arena.reserve(arena_bytes), arena_bytes, std::byte());
    std::fill_n(scratch(scratch_bytes), scratch_bytes, std::byte());
    give_back(std::move(slot));
  }

  /// Frees all that no micro-batch is using.
  void release() { *this = {}; }

 private:
  std::vector<std::unique_ptr<Slot>> idle_;
  Block scratch_;
};

}  // namespace millrace::compile
