// Models whose layers are no modules, and errors that keep their type.

#include <millrace/millrace.h>

#include <ATen/ops/ones.h>
#include <gmock/gmock.h>

#include "tests/support/checks.h"
#include "tests/support/folder.h"

namespace millrace::test {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

Layer scaling_layer(const std::string& name, const Tensor& weight) {
  return {.name = name,
          .forward = [weight](const Value& x) { return x.tensor().mul(weight); },
          .parameters = {{name + ".weight", weight}}};
}

Tensor scalar_weight(double value) {
  return at::ones({1}, at::kDouble).mul(value).requires_grad_();
}

Options mean_under_sgd() {
  return {.loss = [](const Tensor& output) { return output.mean(); },
          .optimizer = SGD{.lr = 0.1},
          .schedule = "1f1b",
          .devices = {"cpu"}};
}

TEST(PlainLayers, TrainTheirTensorsAlsoWhenTiedAcrossStages) {
  const Tensor tied = scalar_weight(2);
  const Tensor own = scalar_weight(3);
  const Model model({scaling_layer("a", tied), scaling_layer("b", own), scaling_layer("c", tied)});
  Options options = mean_under_sgd();
  options.stages = 3;
  const Tensor input = at::ones({4, 1}, at::kDouble);
  Pipeline pipeline(model, balance(model, {input}, options), options);
  pipeline.push(input);
  pipeline.drain();
  // The loss is tied^2 * own.
  EXPECT_DOUBLE_EQ(pipeline.try_pop().value().loss, 12);
  EXPECT_DOUBLE_EQ(tied.item<double>(), 2 - 0.1 * 12);
  EXPECT_DOUBLE_EQ(own.item<double>(), 3 - 0.1 * 4);
  EXPECT_THAT(pipeline.weights(), testing::Contains(testing::Key("c.weight")));
}

TEST(PlainLayers, AreEvaluatedInEvaluationModeAndLeftInTraining) {
  const auto mode = std::make_shared<TrainingMode>();
  const auto forward = [mode](const Value& x) {
    return x.tensor().mul(mode->is_training() ? 5 : 7);
  };
  const Model model({scaling_layer("a", scalar_weight(1)), {"b", forward, {}, {}, {mode}}});
  Pipeline pipeline(model, {{1, 1}}, mean_under_sgd());
  const Tensor input = at::ones({4, 1}, at::kDouble);
  EXPECT_DOUBLE_EQ(pipeline.evaluate(input, {}).loss, 7);
  EXPECT_TRUE(mode->is_training());
  pipeline.push(input);
  pipeline.drain();
  EXPECT_DOUBLE_EQ(pipeline.try_pop().value().loss, 5);
}

TEST(PlainLayers, ThatCouldNotRunOrBeSavedAreRefused) {
  const auto expect_refusal = [](std::vector<Layer> layers, const char* cause) {
    EXPECT_THAT([&] { return Model(layers); }, ThrowsMessage<InvalidArgument>(HasSubstr(cause)));
  };
  const Layer sound = scaling_layer("a", scalar_weight(1));
  expect_refusal({}, "no layers");
  expect_refusal({{"a", {}}}, "'a' has no forward");
  expect_refusal({{"a", sound.forward, {}, {}, {nullptr}}}, "'a' has a null mode");
  expect_refusal({scaling_layer("a", {})}, "'a.weight' is undefined");
  expect_refusal({sound, scaling_layer("a", scalar_weight(1))}, "two tensors named 'a.weight'");
}

template <class Exception>
Model model_that_throws() {
  return Model({scaling_layer("a", scalar_weight(1)),
                {"b", [](const Value&) -> Value { throw Exception(); }}});
}

TEST(ErrorTypes, AStageErrorKeepsTheLayersOwnException) {
  Pipeline pipeline(model_that_throws<std::bad_cast>(), {{1, 1}}, mean_under_sgd());
  try {
    pipeline.push(at::ones({4, 1}, at::kDouble));
    pipeline.drain();
    FAIL() << "nothing was thrown";
  } catch (const StageError& error) {
    EXPECT_EQ(error.layer(), "b");
    EXPECT_EQ(dynamic_cast<const OutOfMemory*>(&error), nullptr);
    EXPECT_THROW(std::rethrow_exception(error.cause()), std::bad_cast);
  }
}

TEST(ErrorTypes, RunningOutOfMemoryHasItsOwnInPlanningAndInTraining) {
  const Model model = model_that_throws<std::bad_alloc>();
  const Tensor input = at::ones({4, 1}, at::kDouble);
  EXPECT_THROW(balance(model, {input}, mean_under_sgd()), DoesNotFit);
  Pipeline pipeline(model, {{1, 1}}, mean_under_sgd());
  EXPECT_THROW((pipeline.push(input), pipeline.drain()), OutOfMemory);
}

TEST(ResolvedSettings, AreThoseThatRunAndAreSaved) {
  const std::vector<Layer> layers(8, {"identity", std::identity()});
  const Plan plan{.balance = std::vector(8, 1), .layers = layer_names(Model(layers))};
  Options options = mean_under_sgd();
  options.schedule = "online";
  const Tensor input = at::ones({256, 1});
  const Settings settings = resolve_options(plan, options, size_to_split({input}));
  EXPECT_EQ(settings.microbatches, 16);
  EXPECT_EQ(settings.online.value().delay_per_stage, 2);

  Pipeline pipeline(Model(layers), plan, options);
  pipeline.push(input);
  const ScratchFolder folder;
  pipeline.save(folder.path());
  const Checkpoint saved = find_checkpoint(folder.path()).value();
  EXPECT_EQ(saved.microbatches, settings.microbatches);
  EXPECT_EQ(saved.online.delay_per_stage, 2);
  EXPECT_EQ(saved.plan.devices, settings.devices);
}

TEST(TimeSteps, CountsSteadyStepsAndRefusesAPipelineWithoutResults) {
  const Model model({scaling_layer("a", scalar_weight(1)), scaling_layer("b", scalar_weight(1))});
  const std::vector<Batch> batches{{at::ones({4, 1}, at::kDouble).mul(0)}};
  Options options = mean_under_sgd();
  {
    Pipeline pipeline(model, {{1, 1}}, options);
    const StepTimes times = time_steps(pipeline, batches, 0);
    EXPECT_EQ(times.steps, 4);
    EXPECT_GT(pipeline.stats().steps, times.steps);
    EXPECT_FALSE(pipeline.try_pop());
  }
  options.keep_results = false;
  for (const double seconds : {0.0, 0.01}) {
    Pipeline pipeline(model, {{1, 1}}, options);
    EXPECT_THROW(time_steps(pipeline, batches, seconds), InvalidArgument);
  }
}

}  // namespace
}  // namespace millrace::test
