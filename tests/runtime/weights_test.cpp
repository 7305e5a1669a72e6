#include <millrace/error.h>
#include <millrace/safetensors.h>

#include "tests/support/checks.h"
#include "tests/support/folder.h"

namespace millrace::test {
namespace {

TEST(Weights, GoThroughAFileIntoAnotherNet) {
  const ScratchFolder folder;
  const State before = mlp().state();
  const State after = trained(mlp(), {2, 3}, options_for("online"), vector_batches({4, 4}));
  write_safetensors(folder.path() / "weights", {.tensors = after});
  State loaded = read_safetensors(folder.path() / "weights").tensors;

  const Net whole = mlp();
  EXPECT_THAT(load_weights(whole, loaded), testing::IsEmpty());
  EXPECT_TRUE(identical(whole.state(), after));

  const Net partly = mlp();
  loaded.erase("0.bias");
  EXPECT_THAT([&] { load_weights(partly, loaded); },
              throws<InvalidArgument>("'0.bias' is missing"));
  EXPECT_TRUE(identical(partly.state(), before));
  EXPECT_THAT(load_weights(partly, loaded, /*partial=*/true), testing::SizeIs(1));
  loaded.emplace("0.bias", before.at("0.bias"));
  EXPECT_TRUE(identical(partly.state(), loaded));
}

}  // namespace
}  // namespace millrace::test
