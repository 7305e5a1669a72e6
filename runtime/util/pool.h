#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <vector>

namespace millrace {

/// Idle objects that are expensive to make, by kind. Any thread may call it.
template <class Key, class Item>
class Pool {
 public:
  /// Null if there is none.
  std::unique_ptr<Item> take(const Key& key) {
    const std::lock_guard lock(mutex_);
    std::vector<std::unique_ptr<Item>>& items = idle_[key];
    if (items.empty()) {
      return nullptr;
    }
    std::unique_ptr<Item> item = std::move(items.back());
    items.pop_back();
    return item;
  }

  void put(const Key& key, std::unique_ptr<Item> item) {
    const std::lock_guard lock(mutex_);
    idle_[key].push_back(std::move(item));
  }

  void clear() {
    const std::lock_guard lock(mutex_);
    idle_.clear();
  }

 private:
  std::mutex mutex_;
  std::map<Key, std::vector<std::unique_ptr<Item>>> idle_;
};

}  // namespace millrace
