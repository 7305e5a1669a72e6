// Options, plans and pipelines.

#include <millrace/balance.h>
#include <millrace/defaults.h>
#include <millrace/error.h>
#include <millrace/pipeline.h>

#include <algorithm>
#include <atomic>

#include "python/src/bindings.h"

// Binds a member under its own name.
#define MILLRACE_FIELD(name) def_readwrite(#name, &Bound::name)

namespace millrace::python {
namespace {

using TensorBatch = std::pair<Tensors, Tensors>;

Batch batch_of(const TensorBatch& batch) { return {value_of(batch.first), value_of(batch.second)}; }

/// Runs layers that take the output's tensors, followed by the target's.
auto on_output_and_target(std::vector<Layer> layers) {
  return [layers = std::move(layers)](const Value& output, const Value& target) {
    Tensors both = output.tensors();
    both.insert(both.end(), target.tensors().begin(), target.tensors().end());
    Value value = value_of(std::move(both));
    for (const Layer& layer : layers) {
      if (layer.check_input) {
        layer.check_input(value, /*trains=*/true);
      }
      value = layer.forward(value);
    }
    return value.tensor();
  };
}

/// What a micro-batch of a loss counts by.
enum class Weighing : std::uint8_t { rows_if_checked, rows, totals };

Loss::Weight weight_for(Weighing weighing) {
  if (weighing != Weighing::totals) {
    return weighing == Weighing::rows ? Loss::Weight(count_rows) : Loss::Weight();
  }
  // Each row of the last target has the rows that were loaded together, and their loss's divisor.
  return [](const Value& target) {
    const at::Tensor row = target.tensors().back()[0];
    return count_rows(target) * row[1].item<double>() / row[0].item<double>();
  };
}

/// A pipeline that Python may close at any time, and from any thread.
class Handle {
 public:
  Handle(const std::vector<Layer>& layers, const Plan& plan, const Options& options)
      : pipeline_(interruptibly(
            [&] { return std::make_unique<Pipeline>(Model(layers), plan, options); })) {}

  template <class Work>
  auto call(Work work) {
    return interruptibly([&] { return work(*pipeline_); }, [this] { return is_closing_.load(); });
  }

  /// Ends the waits of the calls under way.
  void cancel() { is_closing_ = true; }
  /// No call may be under way, or follow.
  void close() {
    interruptibly([&] { pipeline_.reset(); });
  }

 private:
  std::unique_ptr<Pipeline> pipeline_;
  std::atomic<bool> is_closing_ = false;
};

/// Binds a method of Pipeline whose arguments need no conversion.
template <class... Arguments>
auto forwarded(auto method) {
  return [method](Handle& handle, const Arguments&... arguments) {
    return handle.call([&](Pipeline& pipeline) { return (pipeline.*method)(arguments...); });
  };
}

auto on_a_batch(auto method) {
  return [method](Handle& handle, const Tensors& input, const Tensors& target) {
    return handle.call(
        [&](Pipeline& pipeline) { return (pipeline.*method)(value_of(input), value_of(target)); });
  };
}

template <class Bound>
py::class_<Bound> plain_class(py::module_& module, const char* name) {
  return std::move(py::class_<Bound>(module, name, py::module_local()).def(py::init()));
}

void bind_optimizers(py::module_& module) {
  plain_class<Adam>(module, "Adam").def(py::init<double, double, double, double, double>());
  plain_class<AdamW>(module, "AdamW").def(py::init<double, double, double, double, double>());
  plain_class<SGD>(module, "SGD").def(py::init<double, double, double, bool>());
  plain_class<Adadelta>(module, "Adadelta").def(py::init<double, double, double, double>());
  plain_class<CustomOptimizer>(module, "CustomOptimizer");
}

void bind_choices(py::module_& module) {
  py::enum_<Link>(module, "Link", py::module_local())
      .value("automatic", Link::automatic)
      .value("nccl", Link::nccl)
      .value("copy", Link::copy);
  py::enum_<Layout>(module, "Layout", py::module_local())
      .value("automatic", Layout::automatic)
      .value("contiguous", Layout::contiguous)
      .value("channels_last", Layout::channels_last);
  py::enum_<Weighing>(module, "Weighing", py::module_local())
      .value("rows_if_checked", Weighing::rows_if_checked)
      .value("rows", Weighing::rows)
      .value("totals", Weighing::totals);
  py::enum_<OnNonFinite>(module, "OnNonFinite", py::module_local())
      .value("stop", OnNonFinite::stop)
      .value("skip", OnNonFinite::skip);
  using Bound = OnlineRule;
  plain_class<Bound>(module, "OnlineRule")
      .MILLRACE_FIELD(delay_per_stage)
      .MILLRACE_FIELD(damping)
      .MILLRACE_FIELD(reach)
      .MILLRACE_FIELD(ramp);
}

void bind_options(py::module_& module) {
  using Bound = Options;
  plain_class<Bound>(module, "Options")
      .MILLRACE_FIELD(stages)
      .MILLRACE_FIELD(schedule)
      .MILLRACE_FIELD(devices)
      .MILLRACE_FIELD(balance)
      .MILLRACE_FIELD(microbatches)
      .MILLRACE_FIELD(chunks)
      .MILLRACE_FIELD(threads)
      .MILLRACE_FIELD(seed)
      .MILLRACE_FIELD(lr_schedule)
      .MILLRACE_FIELD(clip_norm)
      .MILLRACE_FIELD(recompute)
      .MILLRACE_FIELD(autocast_bfloat16)
      .MILLRACE_FIELD(on_nonfinite)
      .MILLRACE_FIELD(keep_results)
      .MILLRACE_FIELD(max_in_flight)
      .MILLRACE_FIELD(online)
      .MILLRACE_FIELD(link)
      .MILLRACE_FIELD(layout)
      .MILLRACE_FIELD(auto_stages)
      .MILLRACE_FIELD(memory_limit)
      .MILLRACE_FIELD(trace)
      .MILLRACE_FIELD(cuda_graphs)
      .MILLRACE_FIELD(own_kernels)
      .MILLRACE_FIELD(compile)
      .MILLRACE_FIELD(trace_limit)
      .MILLRACE_FIELD(replicas)
      .MILLRACE_FIELD(auto_replicas)
      .MILLRACE_FIELD(alone)
      .MILLRACE_FIELD(timeout)
      .MILLRACE_FIELD(keep_outputs)
      .MILLRACE_FIELD(max_unlabelled)
      .MILLRACE_FIELD(on_planning)
      .def("set_optimizer",
           [](Options& options, const Optimizer& first, std::map<std::string, int> group_by_name) {
             options.optimizer = first;
             options.parameter_options = [groups = std::move(group_by_name)](
                                             const std::string& name, const at::Tensor&) {
               return ParameterOptions{.group = groups.contains(name) ? groups.at(name) : 0};
             };
           })
      .def("set_loss",
           [](Options& options, std::vector<Layer> layers, Weighing weighing) {
             const bool is_static = std::ranges::all_of(layers, &Layer::is_static);
             options.loss = {on_output_and_target(std::move(layers)), weight_for(weighing),
                             is_static};
           })
      .def("take_loss_from_output",
           [](Options& options, std::size_t position, Weighing weighing) {
             options.loss = {[=](const Value& output) { return output.tensors().at(position); },
                             weight_for(weighing), /*is_static=*/true};
           })
      .def("set_loader",
           [](Options& options,
              const std::function<TensorBatch(std::int64_t, std::int64_t, std::int64_t)>& load) {
             options.load_rows = [load](auto... place) { return batch_of(load(place...)); };
           })
      .def("set_metric", [](Options& options, std::vector<Layer> layers) {
        options.metric = on_output_and_target(std::move(layers));
      });
}

void bind_plan(py::module_& module) {
  using Bound = Plan;
  plain_class<Bound>(module, "Plan")
      .MILLRACE_FIELD(balance)
      .MILLRACE_FIELD(devices)
      .MILLRACE_FIELD(chunks)
      .MILLRACE_FIELD(channels_last)
      .MILLRACE_FIELD(layers)
      .MILLRACE_FIELD(seconds)
      .MILLRACE_FIELD(parameters)
      .MILLRACE_FIELD(schedule)
      .MILLRACE_FIELD(recompute)
      .MILLRACE_FIELD(step_seconds)
      .MILLRACE_FIELD(advised_microbatches)
      .MILLRACE_FIELD(replicas)
      .MILLRACE_FIELD(peer_copies)
      .MILLRACE_FIELD(v_shaped)
      .def("to_json", py::overload_cast<const Plan&>(&to_json))
      .def_static("from_json", &plan_from_json);
  module.def("balance", [](const std::vector<Layer>& layers, const TensorBatch& sample,
                           const Options& options) {
    return interruptibly([&] { return balance(Model(layers), batch_of(sample), options); });
  });
}

py::dict dict_of(const Result& result) {
  constexpr std::array kOutcomes{"trained", "predicted", "skipped"};
  using py::literals::operator""_a;
  return py::dict("index"_a = result.index, "output"_a = result.outputs, "loss"_a = result.loss,
                  "outcome"_a = kOutcomes.at(static_cast<int>(result.outcome)),
                  "metric"_a = result.metric);
}

py::dict dict_of(const Stats& stats) {
  using py::literals::operator""_a;
  py::list stages;
  for (const StageStats& stage : stats.stages) {
    stages.append(py::dict("busy_seconds"_a = stage.busy_seconds,
                           "waiting_seconds"_a = stage.waiting_seconds, "replays"_a = stage.replays,
                           "graph_obstacle"_a = stage.graph_obstacle, "captures"_a = stage.captures,
                           "compiled_passes"_a = stage.compiled_passes,
                           "compile_obstacle"_a = stage.compile_obstacle));
  }
  return py::dict("pushed"_a = stats.pushed, "completed"_a = stats.completed,
                  "steps"_a = stats.steps, "skipped"_a = stats.skipped, "lr"_a = stats.lr,
                  "stages"_a = stages);
}

void bind_handle(py::module_& module) {
  using Path = std::filesystem::path;
  using Metadata = std::map<std::string, std::string>;
  py::class_<Handle>(module, "Pipeline", py::module_local())
      .def(py::init<const std::vector<Layer>&, const Plan&, const Options&>())
      .def("cancel", &Handle::cancel)
      .def("close", &Handle::close)
      .def("push", on_a_batch(&Pipeline::push))
      .def("try_push", on_a_batch(&Pipeline::try_push))
      .def("push_rows",
           [](Handle& handle, std::int64_t batch, std::int64_t rows, const TensorBatch& example) {
             const BatchSize size{rows, size_to_split(batch_of(example)).samples_per_row};
             return forwarded<std::int64_t, BatchSize>(&Pipeline::push_rows)(handle, batch, size);
           })
      .def("save_weights", forwarded<Path, Metadata>(&Pipeline::save_weights))
      .def("drain", forwarded<>(&Pipeline::drain))
      .def("follow", forwarded<>(&Pipeline::follow))
      .def("weights", forwarded<>(&Pipeline::weights))
      .def("trace", forwarded<>(&Pipeline::trace))
      .def("plan", forwarded<>(&Pipeline::plan))
      .def("set_lr", forwarded<double>(&Pipeline::set_lr))
      .def("set_groups", forwarded<std::vector<Optimizer>>(&Pipeline::set_groups))
      .def("save", forwarded<Path, std::string, Metadata>(&Pipeline::save))
      .def("load",
           [](Handle& handle, const Path& folder) {
             const Checkpoint loaded = forwarded<Path>(&Pipeline::load)(handle, folder);
             return std::tuple(loaded.steps, loaded.plan, loaded.notes);
           })
      .def("label",
           [](Handle& handle, std::int64_t index, const Tensors& target) {
             return forwarded<std::int64_t, Value>(&Pipeline::label)(handle, index,
                                                                     value_of(target));
           })
      .def("stats", [](Handle& handle) { return dict_of(forwarded<>(&Pipeline::stats)(handle)); })
      .def("pop",
           [](Handle& handle, std::chrono::nanoseconds timeout) {
             const auto result = handle.call([&](Pipeline& each) { return each.pop(timeout); });
             return result ? std::optional(dict_of(*result)) : std::nullopt;
           })
      .def("evaluate", [](Handle& handle, const std::vector<TensorBatch>& given) {
        std::vector<Batch> batches;
        std::ranges::transform(given, std::back_inserter(batches), batch_of);
        py::list results;
        for (const Result& result :
             handle.call([&](Pipeline& each) { return each.evaluate(batches); })) {
          results.append(dict_of(result));
        }
        return results;
      });
}

}  // namespace

void bind_pipeline(py::module_& module) {
  bind_optimizers(module);
  bind_choices(module);
  bind_options(module);
  bind_plan(module);
  bind_handle(module);
}

}  // namespace millrace::python
