// Users' own torch::nn modules, unedited.

#include <millrace/millrace.h>

#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>

#include "tests/support/checks.h"

namespace millrace::test {
namespace {

namespace nn = torch::nn;
using Pair = std::tuple<Tensor, Tensor>;

struct Masked : nn::Module {
  Pair forward(Tensor x, Tensor mask) { return {linear(x), mask}; }
  nn::Linear linear = register_module("linear", nn::Linear(kWidth, kWidth));
};

struct Widen : nn::Module {
  std::tuple<Tensor, Tensor, Tensor> forward(Pair in) {
    return {std::get<0>(in), Tensor(), std::get<1>(in)};
  }
};

struct Apply : nn::Module {
  Tensor forward(std::tuple<Tensor, Tensor, Tensor> in) {
    return std::get<0>(in).mul(std::get<2>(in));
  }
};

/// A Sequential with a forward of its own, which must not be flattened.
struct Residual : nn::SequentialImpl {
  using SequentialImpl::SequentialImpl;
  Tensor forward(Tensor x) { return x.add(SequentialImpl::forward(x)); }
};

nn::Sequential users_net() {
  at::manual_seed(0);
  Sequence inner;
  inner->push_back("fc", nn::Linear(kWidth, kWidth));
  inner->push_back("deeper", Sequence(nn::Tanh(), nn::Linear(kWidth, kWidth)));
  nn::Sequential net;
  net->push_back("masked", Masked());
  net->push_back("widen", Widen());
  net->push_back("apply", Apply());
  net->push_back("body", inner);
  net->push_back("residual", std::make_shared<Residual>(nn::Linear(kWidth, kWidth), nn::Tanh()));
  net->push_back("head", nn::Linear(kWidth, kClasses));
  net->to(at::kDouble);
  return net;
}

State parameters_of(const nn::Sequential& net) {
  State state;
  for (const auto& item : net->named_parameters()) {
    state[item.key()] = item.value().detach().clone();
  }
  return state;
}

void descend(nn::Sequential& net, const Tensor& loss, double lr) {
  net->zero_grad();
  loss.backward();
  for (const Tensor& parameter : net->parameters()) {
    if (parameter.grad().defined()) {
      parameter.variable_data().sub_(parameter.grad(), lr);
    }
  }
}

Options plain_sgd() {
  Options options = options_for("1f1b");
  options.optimizer = SGD{.lr = 0.1};
  return options;
}

TEST(Modules, OnlySequencesAreFlattened) {
  EXPECT_THAT(layer_names(users_net()),
              testing::ElementsAre("masked", "widen", "apply", "body.fc", "body.deeper.0",
                                   "body.deeper.1", "residual", "head"));
}

TEST(Modules, TakeArgumentsAndTuplesAndKeepTheirNames) {
  const nn::Sequential net = users_net();
  nn::Sequential plain = users_net();
  Pipeline pipeline(net, {std::vector(8, 1)}, plain_sgd());
  for (const auto& [input, target] : vector_batches({8, 8, 3})) {
    const Tensor x = input.tensor();
    const Tensor mask = x.gt(-1);
    pipeline.push({x, mask}, target);
    descend(plain, cross_entropy(plain->forward(x, mask), target), 0.1);
  }
  EXPECT_TRUE(near(pipeline.weights(), parameters_of(plain)));
  pipeline.drain();
  EXPECT_TRUE(near(parameters_of(net), parameters_of(plain)));
}

TEST(Modules, MayBeTiedByAssigningTheWeight) {
  const auto make = [] {
    at::manual_seed(0);
    const nn::Embedding embedding(nn::EmbeddingOptions(kClasses, kWidth));
    nn::Linear head(kWidth, kClasses);
    nn::Sequential net(embedding, nn::Tanh(), head);
    net->to(at::kDouble);
    head->weight = embedding->weight;
    return net;
  };
  const nn::Sequential net = make();
  nn::Sequential plain = make();
  Pipeline pipeline(net, {{1, 1, 1}}, plain_sgd());
  for (const Batch& batch : vector_batches({8, 8, 8})) {
    const Tensor tokens = batch.target.tensor();
    pipeline.push(tokens, tokens.flip(0));
    descend(plain, cross_entropy(plain->forward(tokens), tokens.flip(0)), 0.1);
  }
  pipeline.drain();
  EXPECT_TRUE(near(parameters_of(net), parameters_of(plain)));
  EXPECT_TRUE(near(pipeline.weights().at("2.weight"), parameters_of(plain).at("0.weight")));
}

TEST(Modules, MayHaveSparseGradients) {
  const auto train_with = [](bool sparse) {
    at::manual_seed(0);
    nn::Sequential net(nn::Embedding(nn::EmbeddingOptions(9, kClasses).sparse(sparse)), nn::Tanh());
    net->to(at::kDouble);
    Pipeline pipeline(net, {{1, 1}}, plain_sgd());
    for (const Batch& batch : vector_batches({8, 8})) {
      pipeline.push(batch.target, batch.target);
    }
    return pipeline.weights();
  };
  EXPECT_TRUE(near(train_with(true), train_with(false)));
}

/// Has one weight and one buffer, and does with them what it is told.
struct Stateful : nn::Module {
  using Body = std::function<Tensor(Stateful&, const Tensor&)>;

  Stateful(Body given, const Tensor& state)
      : body(std::move(given)), buffer(register_buffer("buffer", state)) {}
  Tensor forward(Tensor x) { return body(*this, x); }

  Body body;
  Tensor weight = register_parameter("weight", at::randn({kWidth, kWidth}, at::kDouble));
  Tensor buffer;
};

/// Trains it in the first of two stages, and as gradient accumulation.
testing::AssertionResult trains_as_plain(const Stateful::Body& body, const Tensor& state,
                                         const Options& options) {
  const auto make = [&] {
    at::manual_seed(0);
    return nn::Sequential(std::make_shared<Stateful>(body, state.clone()), nn::Tanh(), nn::Tanh());
  };
  const nn::Sequential net = make();
  nn::Sequential plain = make();
  Pipeline pipeline(net, {{1, 1, 1}}, options);
  for (const auto& [input, target] : vector_batches({8, 8, 8})) {
    pipeline.push(input, target);
    plain->zero_grad();
    const Tensors inputs = input.tensor().tensor_split(4);
    for (int microbatch = 0; microbatch < 4; ++microbatch) {
      const Tensor labels = target.tensor().tensor_split(4)[microbatch];
      cross_entropy(plain->forward(inputs[microbatch]), labels).div(4).backward();
    }
    plain->parameters()[0].variable_data().sub_(plain->parameters()[0].grad(), 0.1);
  }
  pipeline.drain();
  return near(parameters_of(net), parameters_of(plain));
}

const Tensor kOne = at::ones({}, at::kDouble);

TEST(Modules, MayConstrainTheirWeightUnlessThereAreVersions) {
  const auto anew = [](Stateful& self, const Tensor& x) {
    self.weight.set_data(self.weight.detach().clamp(-0.5, 0.5));
    return x.mm(self.weight);
  };
  const auto in_place = [](Stateful& self, const Tensor& x) {
    self.weight.detach().clamp_(-0.5, 0.5);
    return x.add(self.weight.sum(0));
  };
  for (const Stateful::Body& body : {Stateful::Body(anew), Stateful::Body(in_place)}) {
    EXPECT_TRUE(trains_as_plain(body, kOne, plain_sgd()));
    EXPECT_THAT([&] { return trains_as_plain(body, kOne, options_for("online")); },
                throws<StageError>("changes the weight '0.weight'"));
  }
}

TEST(Modules, CannotGiveABufferNewMemoryWhenReplicasShareThem) {
  const auto anew = [](Stateful& self, const Tensor& x) {
    // Only the first replica's micro-batch has three rows, so the two do not race.
    if (x.size(0) == 3) {
      self.buffer.set_data(self.buffer.add(1));
    }
    return x.mm(self.weight);
  };
  Options options = options_for("1f1b");
  options.replicas = options.microbatches = 2;
  Pipeline pipeline(nn::Sequential(std::make_shared<Stateful>(anew, kOne.clone())), {{1}}, options);
  EXPECT_THAT([&] { train(pipeline, vector_batches({5})); },
              throws<StageError>("gives its buffer new memory"));
}

TEST(Modules, MayComputeWithABufferThatTheyUpdate) {
  const auto anew = [](Stateful& self, const Tensor& x) {
    self.buffer.set_data(self.buffer.lerp(x.std(), 0.5));
    return x.mm(self.weight).mul(self.buffer);
  };
  const auto in_place = [](Stateful& self, const Tensor& x) {
    return x.mm(self.weight).mul(self.buffer.lerp_(x.std(), 0.5));
  };
  Options options = plain_sgd();
  for (const char* schedule : {"gpipe", "1f1b", "zero-bubble"}) {
    options.schedule = schedule;
    options.recompute = false;
    EXPECT_TRUE(trains_as_plain(anew, kOne, options)) << schedule;
    EXPECT_THAT([&] { return trains_as_plain(in_place, kOne, options); },
                throws<StageError>("inplace"));
    options.recompute = true;
    EXPECT_TRUE(trains_as_plain(anew, kOne, options)) << schedule;
    EXPECT_TRUE(trains_as_plain(in_place, kOne, options)) << schedule;
  }
}

TEST(Modules, MayHaveASparseBuffer) {
  const auto body = [](Stateful& self, const Tensor& x) {
    return x.mm(self.buffer.mm(self.weight));
  };
  EXPECT_TRUE(trains_as_plain(body, at::eye(kWidth, at::kDouble).to_sparse(), plain_sgd()));
}

TEST(Modules, AnInfiniteMaskDoesNotMakeEveryBatchLookBad) {
  const auto count = [](Stateful& self, const Tensor& x) {
    self.buffer.add_(1);
    return x.mm(self.weight);
  };
  const auto counter = std::make_shared<Stateful>(count, kOne.clone());
  counter->register_buffer("mask", kOne.mul(-INFINITY));
  Options options = options_for("online");
  options.on_nonfinite = OnNonFinite::skip;
  Pipeline pipeline(nn::Sequential(counter, nn::Tanh()), {{1, 1}}, options);
  train(pipeline, vector_batches({4, 4, 4}));
  EXPECT_EQ(counter->buffer.item<double>(), 4);
}

TEST(Modules, TheSequentialsOwnParameterIsTrainedThroughTheLoss) {
  nn::Sequential net{nn::Tanh(), nn::Tanh()};
  const Tensor temperature = net->register_parameter("temperature", kOne.clone());
  Options options = plain_sgd();
  options.loss = [&](const Tensor& /*output*/) { return temperature.mul(2); };
  Pipeline pipeline(net, {{1, 1}}, options);
  pipeline.push(vector_batch(4).input);
  EXPECT_TRUE(near(pipeline.weights().at("temperature"), kOne.mul(0.8)));
}

TEST(Modules, ThatReturnSomethingElseAreNamed) {
  struct Counts : nn::Module {
    int forward(Tensor x) { return static_cast<int>(x.numel()); }
  };
  const nn::Sequential net{Counts()};
  EXPECT_THAT([&] { balance(net, {vector_batch(1).input}, {.devices = {"cpu"}}); },
              throws<InvalidArgument>("layer '0': it returns a int"));
}

TEST(Losses, MayBeAnyKindOfCallable) {
  const Tensor x = at::tensor({1.0, 3.0});
  const auto value = [&](const Loss& loss) { return loss(x, x.mul(2)).item<double>(); };
  EXPECT_EQ(value([](const auto& a, const auto& b) { return (a - b).sum(); }), -4);
  EXPECT_EQ(value([](const auto& a) { return a.sum(); }), 4);
  EXPECT_EQ(value(+[](const Tensor& a, const Tensor& b) { return a.dot(b); }), 20);
  EXPECT_EQ(value([](const Value& a) { return a.tensor().mean(); }), 2);
  EXPECT_EQ(value(mean_squared_error), 5);
  const Loss two_outputs = [](const Value& a, const Tensor& b) { return a.tensors()[1].dot(b); };
  EXPECT_EQ(two_outputs({x, x.neg()}, x).item<double>(), -10);
  const Loss two_targets = [](const Tensor& a, const Value& b) { return b.tensors()[1].dot(a); };
  EXPECT_EQ(two_targets(x, {x, x.neg()}).item<double>(), -10);
  EXPECT_FALSE(Loss([](const Tensor& a) { return a; }).needs_target());
}

}  // namespace
}  // namespace millrace::test
