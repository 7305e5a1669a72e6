#include "runtime/engine/microbatch.h"

#include <millrace/error.h>

#include <ATen/TensorIterator.h>
#include <ATen/ops/empty_like.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "runtime/util/tensors.h"

namespace millrace {
namespace {

std::int64_t rows_of(const Batch& batch) { return batch.input.tensors().front().size(0); }

void require_usable(const Value& value, std::string_view role) {
  for (const at::Tensor& tensor : value.tensors()) {
    if (!tensor.defined() || tensor.layout() != at::kStrided || tensor.is_nested()) {
      throw InvalidArgument(fmt::format("the {} must hold defined, dense tensors", role));
    }
    const at::Device first = value.tensors().front().device();
    if (tensor.device() != first || !(first.is_cpu() || first.is_cuda())) {
      throw InvalidArgument(
          fmt::format("the {} has a tensor on {}; put all of them on the CPU or on one GPU", role,
                      tensor.device().str()));
    }
  }
}

void require_rows(const Value& value, std::string_view role, std::int64_t rows) {
  for (const at::Tensor& tensor : value.tensors()) {
    if (tensor.dim() == 0 || tensor.size(0) != rows) {
      throw InvalidArgument(
          fmt::format("the batch has {} samples along dimension 0, but its {} has the shape [{}]",
                      rows, role, fmt::join(tensor.sizes(), ", ")));
    }
  }
}

Value narrowed(const Value& value, std::int64_t first, std::int64_t count) {
  Packed packed = pack(value);
  for (at::Tensor& tensor : packed.tensors) {
    tensor = tensor.tensor_data().narrow(0, first, count);
  }
  return unpack(packed);
}

Batch rows_between(const Batch& batch, std::int64_t first, std::int64_t end) {
  return {narrowed(batch.input, first, end - first), narrowed(batch.target, first, end - first)};
}

/// A large `copy_` would wake the caller's OpenMP threads, which then spin on the stages' cores.
void copy_on_this_thread(const at::Tensor& to, const at::Tensor& from) {
  constexpr std::int64_t kLargestSerialCopy = at::internal::GRAIN_SIZE - 1;
  if (to.numel() <= kLargestSerialCopy) {
    to.copy_(from);
    return;
  }
  // Interleaving a few channels is much faster one channel at a time.
  constexpr std::int64_t kFewChannels = 4;
  const bool by_channel = to.dim() == 4 && to.stride(1) == 1 && to.size(1) > 1 &&
                          to.size(1) <= kFewChannels && from.stride(1) > 1;
  std::int64_t dim = by_channel ? 1 : 0;
  while (to.size(dim) == 1) {
    ++dim;
  }
  const std::int64_t half = to.size(dim) / 2;
  const std::int64_t rest = to.size(dim) - half;
  copy_on_this_thread(to.narrow(dim, 0, half), from.narrow(dim, 0, half));
  copy_on_this_thread(to.narrow(dim, half, rest), from.narrow(dim, half, rest));
}

}  // namespace

BatchSize size_to_split(const Batch& batch) {
  BatchSize size;
  for (const at::Tensor& tensor : batch.input.tensors()) {
    if (!tensor.defined() || tensor.is_nested() || tensor.dim() == 0 ||
        tensor.size(0) != rows_of(batch)) {
      return {};
    }
    size.rows = tensor.size(0);
  }
  const auto tokens_per_row = [](const Value& value) -> std::int64_t {
    const at::Tensor first = value.empty() ? at::Tensor() : value.tensors().front();
    const bool is_tokens = first.defined() && !first.is_nested() && first.dim() == 2 &&
                           at::isIntegralType(first.scalar_type(), /*includeBool=*/false);
    return is_tokens ? first.size(1) : 1;
  };
  if (tokens_per_row(batch.input) == tokens_per_row(batch.target)) {
    size.samples_per_row = tokens_per_row(batch.input);
  }
  return size;
}

void require_target(const Value& target, std::int64_t rows) {
  require_usable(target, "target");
  require_rows(target, "target", rows);
}

std::vector<Batch> split_batch(const Batch& batch, int microbatches) {
  require_usable(batch.input, "input");
  if (batch.input.empty() || batch.input.tensors().front().dim() == 0 || rows_of(batch) == 0) {
    throw InvalidArgument("the input has no samples along dimension 0");
  }
  const std::int64_t rows = rows_of(batch);
  require_target(batch.target, rows);
  if (microbatches == 1) {
    return {batch};
  }
  require_rows(batch.input, "input", rows);

  std::vector<Batch> parts;
  const RowRequest layout{0, rows, static_cast<int>(std::min<std::int64_t>(microbatches, rows))};
  for (int number = 0; number < layout.microbatches; ++number) {
    parts.push_back(rows_between(batch, layout.first_row(number), layout.first_row(number + 1)));
  }
  return parts;
}

std::vector<Batch> load_microbatches(const Options& options, const RowRequest& request, int first,
                                     int end) {
  if (!options.load_rows) {
    throw InvalidArgument("there is nothing to load the rows with; set Options::load_rows");
  }
  const std::int64_t start = request.first_row(first);
  const std::int64_t rows = request.first_row(end) - start;
  const Batch loaded = split_batch(options.load_rows(request.batch, start, rows), 1).front();
  require_rows(loaded.input, "input from load_rows", rows);
  if (loaded.target.empty() && options.loss.needs_target()) {
    throw InvalidArgument("load_rows has given no target");
  }
  std::vector<Batch> parts;
  for (int number = first; number < end; ++number) {
    parts.push_back(rows_between(loaded, request.first_row(number) - start,
                                 request.first_row(number + 1) - start));
  }
  return parts;
}

double loss_weight(const Batch& microbatch, const Loss& loss) {
  const double weight = loss.weight() && !microbatch.target.empty()
                            ? loss.weight()(microbatch.target)
                            : static_cast<double>(rows_of(microbatch));
  if (!std::isfinite(weight) || weight < 0) {
    throw InvalidArgument(
        fmt::format("the loss gives a micro-batch the weight {}; it must be 0 or more", weight));
  }
  return weight;
}

std::vector<double> loss_shares(std::vector<double> weights, std::int64_t rows) {
  // If nothing counts at all, the loss gets to say what the mean of nothing is.
  if (std::accumulate(weights.begin(), weights.end(), 0.0) == 0) {
    const RowRequest layout{0, rows, static_cast<int>(weights.size())};
    for (int number = 0; number < layout.microbatches; ++number) {
      weights[number] =
          static_cast<double>(layout.first_row(number + 1) - layout.first_row(number));
    }
  }
  const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
  for (double& weight : weights) {
    weight /= total;
  }
  return weights;
}

Message to_device(const Value& value, at::Device device, bool channels_last, Backend& backend,
                  Router& router) {
  Message message = Message::of(pack(value));
  if (value.empty()) {
    return message;
  }
  message.packing.requires_grad.assign(message.payload.tensors.size(), false);

  const at::Device source = backend.device_of(value.tensors().front());
  Payload& payload = message.payload;
  const bool uploads = source.is_cpu() && !device.is_cpu();
  // For less, a copy on the host is sooner done than the wait for the upload.
  constexpr std::int64_t kLeastDirectUpload = 256 << 10;
  if (uploads && payload.bytes() >= kLeastDirectUpload &&
      std::ranges::all_of(payload.tensors, [&](const at::Tensor& tensor) {
        return tensor.is_contiguous() && backend.is_pinned(tensor);
      })) {
    payload = router.import(std::move(payload), source, device, channels_last);
    payload.ready->wait();  // The caller may then reuse its memory.
    return message;
  }

  const std::unique_ptr<Stream> callers = backend.current_stream(source);
  callers->run([&] {
    for (at::Tensor& tensor : payload.tensors) {
      const at::MemoryFormat format = format_for(tensor, channels_last);
      // A GPU rearranges far faster than the host.
      const at::Tensor copy =
          uploads ? backend.pinned_like(
                        tensor, tensor.is_contiguous() ? at::MemoryFormat::Contiguous : format)
                  : at::empty_like(tensor, {}, format);
      if (source.is_cpu() && device.is_cpu()) {
        copy_on_this_thread(copy, tensor);
      } else {
        copy.copy_(tensor);
      }
      tensor = copy;
    }
  });
  payload.ready = callers->record();
  payload = router.import(std::move(payload), source, device, uploads && channels_last);
  return message;
}

}  // namespace millrace
