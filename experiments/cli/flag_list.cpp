#include "experiments/cli/flag_list.h"

#include "experiments/cli/config.h"
#include "experiments/cli/flag_group.h"
#include "models/registry.h"

namespace millrace::experiments {
namespace {

// Far beyond any use. They turn a slip of the finger into a message, not into a full memory.
constexpr int kLongestSide = 8192;
constexpr int kMostOutputs = 1'000'000;
constexpr int kDeepest = 2000;
constexpr int kMostMicrobatches = 65536;
constexpr int kMostDevices = 4096;

Parser count_or_auto(std::optional<int>& field, bool& automatic) {
  return [&field, &automatic](const std::string& value) {
    automatic = value == "auto";
    try {
      field = automatic ? std::nullopt : std::optional(parse_count(value));
    } catch (const Expected& expected) {
      throw Expected(fmt::format("{}, or auto", expected.what()));
    }
  };
}

template <class Item>
void require_each_once(const std::vector<Item>& items, const char* noun) {
  if (std::set(items.begin(), items.end()).size() < items.size()) {
    throw Expected(fmt::format("each {} once", noun));
  }
}

Parser stages_to_compare(Config& config) {
  return [&config](const std::string& value) {
    config.stage_counts.clear();
    if (split_list(value).size() == 1) {
      count_or_auto(config.stages, config.auto_stages)(value);
      return;
    }
    config.stages.reset();
    config.auto_stages = false;
    config.stage_counts = parse_counts(value);
    require_each_once(config.stage_counts, "number");
  };
}

Parser seeds(Config& config) {
  return [&config](const std::string& value) {
    config.seeds.clear();
    std::ranges::transform(split_list(value), std::back_inserter(config.seeds), parse_seed);
    require_each_once(config.seeds, "seed");
    config.seed = config.seeds.front();
  };
}

Parser timeout(std::optional<double>& field) {
  return [&field](const std::string& value) {
    field = parse_duration(value);
    if (*field < 1) {
      throw Expected("at least 1 second");
    }
  };
}

Parser deviations(std::vector<double>& field) {
  return [&field](const std::string& value) {
    field = parse_reals(value);
    if (std::ranges::min(field) <= 0) {
      throw Expected("numbers above 0, such as 0.229,0.224,0.225");
    }
  };
}

Parser smoothing(double& field) {
  return [&field](const std::string& value) {
    field = parse_real(value);
    if (field >= 1) {
      throw Expected("a number of 0 or more and below 1, such as 0.1");
    }
  };
}

Parser balance(Config& config) {
  return [&config](const std::string& value) {
    config.equal_balance = value == "equal";
    config.balance = config.equal_balance ? std::vector<int>() : parse_balance(value);
  };
}

Parser input_shape(std::vector<std::int64_t>& field) {
  return [&field](std::string value) {
    std::ranges::replace(value, 'x', ',');
    const std::vector<int> sizes = parse_counts(value);
    field.assign(sizes.begin(), sizes.end());
  };
}

Parser devices(std::vector<std::string>& field) {
  return [&field](const std::string& value) {
    if (value != "auto") {
      field = split_list(value);
    }
  };
}

Parser schedules(std::vector<std::string>& field, Program program) {
  return [&field, program](const std::string& value) {
    field = split_list(value);
    if (program != Program::compare && field.size() > 1) {
      throw Expected("one schedule; millrace-compare runs several");
    }
    for (const std::string& name : field) {
      if (!is_schedule(name)) {
        throw Expected(fmt::format("one of {}", fmt::join(schedule_names(), ", ")));
      }
    }
    require_each_once(field, "schedule");
  };
}

void add_model_flags(Group flags, Config& config, Program program) {
  flags.value(
      "--model", "NAME|FILE", text(config.model),
      fmt::format(
          "A TorchScript nn.Sequential (code: use only files that you trust), or "
          "one of {} [convnet]",
          fmt::join(is_timing(program) ? models::names() : models::image_model_names(), ", ")));
  flags.choice("--dtype", config.dtype, {"float32", "float64", "bfloat16"},
               "Precision, with bfloat16 by autocast");
  flags.on_or_off("--tf32", config.tf32, "TensorFloat-32 on GPUs [for convolutions only]");
  flags.on_or_off("--cudnn-benchmark", config.cudnn_benchmark,
                  "Let cuDNN time its kernels and take the fastest [on]");
  if (is_timing(program)) {
    flags.value("--depth", "N", count_up_to(kDeepest, config.depth),
                "Layers of pixelnet and framenet [150]");
    flags.value("--pool-every", "N", count(config.pool_every),
                "Make every Nth of framenet's a pool [50]");
    return;
  }
  flags.value("--init", "FILE", text(config.init),
              fmt::format("{}, as safetensors; a normalisation stored with them applies",
                          program == Program::eval ? "The weights to test" : "Starting weights"));
  if (program == Program::eval) {
    return;
  }
  flags.toggle("--init-partial", config.init_partial,
               "Take from --init only the tensors whose names and shapes match");
  flags.value("--freeze", "PATTERNS", store(config.freeze, split_list),
              "Parameters or modules that do not train, such as conv1,bn1,layer1.*");
}

void add_loss_flags(Group flags, Config& config) {
  flags.choice("--loss", config.loss, {"cross-entropy", "mse"}, "What to minimise",
               "by the targets");
  flags.value("--label-smoothing", "X", smoothing(config.label_smoothing),
              "Spread this share of each label over all classes [0]");
}

void add_random_input_flags(Group flags, Config& config) {
  flags.value("--batch-size", "N", count(config.batch_size), "Samples in one step [32]");
  flags.value("--resolution", "N", count_up_to(kLongestSide, config.resolution),
              "Height and width of the images, or length of the token sequences [32]");
  flags.value("--outputs", "N", count_up_to(kMostOutputs, config.outputs),
              "Classes, outputs or vocabulary [10]");
  flags.value("--input-shape", "LIST", input_shape(config.input_shape),
              "The shape of one sample, such as 1,28,28, in place of --resolution");
  flags.choice("--dataset", config.dataset,
               {"shapes", "cifar10", "mnist", "fashion-mnist", "folder"},
               "Take the shape and the classes from this data set");
  flags.value("--data", "DIR", text(config.data), "Where that data set is");
  flags.value("--seed", "N", store(config.seed, parse_seed), "Decides weights and input [0]");
}

void add_data_flags(Group flags, Config& config, Program program) {
  flags.choice("--dataset", config.dataset,
               {"shapes", "cifar10", "mnist", "fashion-mnist", "folder", "tensors"},
               "Synthetic shapes, or what --data holds, which is usually recognised");
  flags.value("--data", "PATH", text(config.data),
              "The data set's folder, its parent, or its file");
  flags.toggle("--download", config.download, "Fetch --dataset into --data, unless it is there");
  flags.value("--mirror", "URL", text(config.mirror),
              "Fetch from here, not from the official site");
  flags.value("--resolution", "N", count_up_to(kLongestSide, config.resolution),
              "Resize the images to N by N pixels");
  flags.value("--samples", "N", count(config.samples), "Use the first N training samples [all]");
  flags.value("--test-samples", "N", count(config.test_samples), "Test on the first N [all]");
  flags.toggle("--normalize", config.normalize, "Give each channel mean 0 and deviation 1");
  flags.value("--mean", "R,G,B", store(config.mean, parse_reals),
              "Subtract this from each channel, whose pixels go from 0 to 1");
  flags.value("--std", "R,G,B", deviations(config.stddev), "Then divide it by this");
  if (program == Program::eval) {
    return;
  }
  flags.toggle("--augment", config.augment, "Crop after 4 pixels of padding, and flip, at random");
  flags.choice("--stream", config.stream, {"batches", "window"},
               "A fresh batch each step, or one new sample");
  flags.value("--batch-size", "N", count(config.batch_size), "Samples in one update [32]");
  flags.toggle("--drop-last", config.drop_last, "Leave out each epoch's short last batch");
  flags.toggle("--no-shuffle", config.no_shuffle, "Keep the data set's order");
  flags.value("--seed", "N", store(config.seed, parse_seed),
              "Decides weights, order and dropout [0]");
  if (program == Program::compare) {
    flags.value("--seeds", "LIST", seeds(config),
                "Repeat everything with each of these, and give means and standard errors");
  }
}

void add_schedule_flags(Group flags, Config& config, Program program) {
  flags.value(
      "--schedule", program == Program::compare ? "A,B" : "NAME",
      schedules(config.schedules, program),
      fmt::format("{} (the fastest exact one) [online]", fmt::join(schedule_names(), ", ")));
  flags.value("--microbatches", "N", count_up_to(kMostMicrobatches, config.microbatches),
              "Micro-batches of a batch [4 under the exact pipelined schedules; under online, by "
              "the batch and "
              "the stages; else 1]");
  flags.value("--chunks", "N", count(config.chunks), "Chunks per stage under interleaved [2]");
  flags.toggle("--recompute", config.recompute, "Save memory by running each forward pass twice");
  flags.value("--online-delay", "N", count(config.online_delay),
              "Under online, the micro-batches of delay per later stage [1 or 2]");
  flags.value("--online-damping", "X", real(config.online_damping),
              "Under online, how far weights are predicted, from 0 to 1 [0.6, or 1 with a reach]");
  flags.value("--online-reach", "X", real(config.online_reach),
              "Under online, a factor on that [4, or 1.5 with a damping]");
  flags.value("--online-ramp", "N", count(config.online_ramp, 0),
              "Under online, the steps of warm-up for each update of a stage's delay [0]");
  flags.on_or_off("--cuda-graphs", config.cuda_graphs, "Replay GPU stages from CUDA graphs [off]");
}

void add_pipeline_flags(Group flags, Config& config, Program program) {
  if (program == Program::speedup) {
    flags.value("--stages", "LIST", store(config.stage_counts, parse_counts),
                "Numbers of stages, such as 1,2,4 [1, and one per process or GPU, or 2]");
  } else if (program == Program::compare) {
    flags.value("--stages", "LIST|auto", stages_to_compare(config),
                "Numbers of stages, such as 4 or 2,4,8 [one per process or GPU, or 2 on the CPU]");
  } else {
    flags.value("--stages", "N|auto", count_or_auto(config.stages, config.auto_stages),
                "Stages [one per process or GPU, or 2 on the CPU]");
  }
  if (program == Program::eval) {
    flags.value("--replicas", "N", count(config.replicas), "Copies of the pipeline [1]");
  } else {
    flags.value("--replicas", "N|auto", count_or_auto(config.replicas, config.auto_replicas),
                "Copies of the pipeline, which share out the micro-batches [1]");
  }
  flags.value("--balance", "LIST", balance(config),
              "Layers per stage, such as 3,3,3,-1 (-1: the rest), or equal [measured]");
  flags.value("--plan", "FILE", text(config.plan), "The plan.json of an earlier run");
  flags.value("--devices", "LIST", devices(config.devices),
              "auto, cpu, cuda, or a list such as cuda:0,cuda:1 [auto]");
  flags.value("--threads", "N", count(config.threads),
              "CPU threads in all, at least one a stage [all that the process may use]");
  flags.value("--max-microbatch-size", "N", count(config.max_microbatch_size),
              "Split each batch so that no pass has more samples than this");
  flags.value("--memory-limit", "SIZE", store(config.memory_limit, parse_bytes),
              "What each stage's tensors may take, such as 512MiB [its share of its device]");
  flags.choice("--kernels", config.kernels, {"own", "libtorch"}, "Whose CPU kernels to prefer");
  flags.choice("--link", config.link, {"auto", "nccl", "copy"}, "What connects stages on GPUs");
  flags.choice("--layout", config.layout, {"auto", "contiguous", "channels-last"}, "Memory format");
}

void add_process_flags(Group flags, Config& config) {
  flags.value("--timeout", "S", timeout(config.timeout),
              "Give up on a rank that does not join, or falls silent, within this time [120]");
  flags.toggle("--alone", config.alone, "Keep to this process, whatever the launcher says");
}

void add_training_flags(Group flags, Config& config, Program program) {
  flags.choice("--optimizer", config.optimizer, {"adam", "adamw", "sgd", "adadelta"},
               "As in PyTorch");
  flags.value("--momentum", "X", real(config.momentum), "For sgd [0]");
  flags.value("--weight-decay", "X", real(config.weight_decay), "[0.01 for adamw, else 0]");
  flags.value("--clip-norm", "X", real(config.clip_norm), "Clip the whole gradient to this norm");
  if (is_timing(program)) {
    return;
  }
  flags.value("--lr", "X", real(config.lr), "Learning rate [0.001, or 1 for adadelta]");
  flags.choice("--lr-schedule", config.lr_schedule, {"constant", "linear", "cosine", "step"},
               "How the rate falls");
  flags.value("--gamma", "X", real(config.gamma), "Factor per epoch for --lr-schedule step [0.1]");
  flags.value("--warmup-steps", "N", count(config.warmup_steps, 0),
              "Raise the rate linearly over the first N steps [0]");
  flags.value("--epochs,--max-epochs", "N", count(config.epochs), "Passes over the data [1]");
  flags.value("--steps", "N", count(config.steps), "Batches to train on; wins over --epochs");
  flags.choice("--on-nonfinite", config.on_nonfinite, {"stop", "skip"},
               "At a batch whose loss or gradient is NaN or infinite");
}

void add_timing_flags(Group flags, Config& config, Program program) {
  flags.choice("--mode", config.mode, {"train", "infer"}, "What a step does");
  flags.value("--seconds", "S", store(config.seconds, parse_duration),
              "How long to time each cut or number of stages [2]");
  if (program == Program::speedup) {
    flags.value("--max-in-flight", "N", count_up_to(kMostMicrobatches, config.max_in_flight),
                "Unfinished batches at once; fewer lower the latency [enough to fill the stages]");
  }
}

void add_prediction_flags(Group flags, Config& config) {
  flags.value("--profile", "FILE", text(config.profile),
              "Predict from this profile.json, with a device for each stage, and run nothing");
  flags.value("--device-count", "N", count_up_to(kMostDevices, config.device_count),
              "For the stages and replicas to share [as --devices lists; under auto, 64]");
  flags.value("--link-bandwidth", "RATE", store(config.link_bandwidth, parse_bandwidth),
              "Between stages, such as 25GB/s or 100Gbit/s [as profiled]");
  flags.value("--link-latency", "TIME", store(config.link_latency, parse_duration),
              "Between stages, such as 5us [as profiled]");
}

void add_output_flags(Group flags, Config& config, Program program) {
  if (program == Program::train || program == Program::compare) {
    flags.value("--eval-every", "N", count(config.eval_every),
                "Test after every N new samples [after each epoch]");
    flags.value("--log-every", "N", count(config.log_every),
                "Add a row to train.csv after every N steps [about 100 rows a run]");
    flags.value("--target-accuracy", "X", store(config.target_accuracy, parse_share),
                "Report the training time until a test first reaches this, such as 0.6 or 60%");
    flags.value("--checkpoint-every", "N", count(config.checkpoint_every),
                "Save after every N steps [after each epoch]");
    flags.value("--checkpoint-seconds", "S", store(config.checkpoint_seconds, parse_duration),
                "Save this often");
    flags.toggle("--resume", config.resume, "Go on from the checkpoint in --out, if it has one");
  }
  if (program == Program::eval) {
    flags.value("--predictions", "FILE", text(config.predictions),
                "Write each sample's name, class and probability as CSV; it needs no labels");
  }
  flags.value("--out", "DIR", text(config.out), "Where results go [a new folder under runs/]");
  flags.toggle("--overwrite", config.overwrite, "Replace an earlier run in --out");
  if (program != Program::eval) {
    flags.toggle("--trace", config.trace,
                 "Write a timeline of every action and transfer, for Perfetto");
  }
}

}  // namespace

void declare_flags(CLI::App& app, Program program, Config& config) {
  Group(app, "OPTIONS")
      .value("--config,--config-file", "FILE", text(config.config_file),
             "The same options from a YAML file; flags win");
  add_model_flags({app, "Model"}, config, program);
  if (is_timing(program)) {
    add_random_input_flags({app, "Random input"}, config);
    add_timing_flags({app, "Timing"}, config, program);
  } else {
    add_data_flags({app, "Data"}, config, program);
    add_loss_flags({app, "Loss"}, config);
  }
  add_pipeline_flags({app, "Pipeline"}, config, program);
  if (program != Program::eval) {
    add_schedule_flags({app, "Schedule"}, config, program);
    add_training_flags({app, "Training"}, config, program);
  }
  if (program == Program::balance) {
    add_prediction_flags({app, "Hardware that is not here"}, config);
  }
  add_process_flags({app, "Under torchrun, mpirun or srun"}, config);
  add_output_flags({app, "Output"}, config, program);
}

}  // namespace millrace::experiments
