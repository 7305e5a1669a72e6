// From a launcher's variables and the hosts to ranks, devices and threads.

#include "runtime/comm/launch.h"

#include <millrace/error.h>

#include "runtime/engine/placement.h"
#include "tests/support/checks.h"

namespace millrace::test {
namespace {

using Variables = std::map<std::string, std::string>;

Launch launch_under(Variables variables, const Variables& more = {}) {
  for (const auto& [name, value] : more) {
    variables[name] = value;
  }
  return find_launch([&](const char* name) {
    return variables.contains(name) ? std::optional(variables.at(name)) : std::nullopt;
  });
}

const Variables kBatchScript{{"SLURM_PROCID", "0"},
                             {"SLURM_NTASKS", "8"},
                             {"SLURM_JOB_ID", "41"},
                             {"SLURM_JOB_NODELIST", "gpu[03-06]"}};
const Variables kSrunTask{{"SLURM_PROCID", "5"},
                          {"SLURM_STEP_ID", "0"},
                          {"SLURM_STEP_NUM_TASKS", "6"},
                          {"SLURM_STEP_NODELIST", "gpu[04-06]"}};
const Variables kTorchrun{
    {"RANK", "1"}, {"WORLD_SIZE", "2"}, {"MASTER_ADDR", "head"}, {"MASTER_PORT", "29500"}};

TEST(Launch, IsOneProcessWithoutALauncherOrInABatchScript) {
  EXPECT_EQ(launch_under({}).size, 1);
  EXPECT_EQ(launch_under(kBatchScript).size, 1);
}

TEST(Launch, UnderSrunHasTheStepsFirstNodeAndAPortOfItsOwn) {
  const Launch launch = launch_under(kBatchScript, kSrunTask);
  EXPECT_EQ(std::tuple(launch.rank, launch.size, launch.master), std::tuple(5, 6, "gpu04"));
  Variables task = kSrunTask;
  task["SLURM_PROCID"] = "2";
  EXPECT_EQ(launch_under(kBatchScript, task).port, launch.port);
  for (const char* other : {"SLURM_STEP_ID", "SLURM_JOB_ID"}) {
    task[other] = "1";
    EXPECT_NE(launch_under(kBatchScript, task).port, launch.port);
  }
}

TEST(Launch, IsSrunsIfTheScriptExportsOnlyTheWorldSize) {
  const Launch launch = launch_under(kSrunTask, {{"WORLD_SIZE", "6"}, {"MASTER_PORT", "29500"}});
  EXPECT_EQ(std::tuple(launch.rank, launch.size, launch.port), std::tuple(5, 6, 29500));
}

TEST(Launch, IsThatOfTheInnerLauncher) {
  const Launch launch = launch_under(kSrunTask, kTorchrun);
  EXPECT_EQ(std::tuple(launch.rank, launch.size, launch.master, launch.port),
            std::tuple(1, 2, "head", 29500));
}

TEST(Launch, UnderMpirunNeedsAMasterOnlyAcrossHosts) {
  const Variables job{{"OMPI_COMM_WORLD_RANK", "3"}, {"OMPI_COMM_WORLD_SIZE", "4"}};
  EXPECT_EQ(launch_under(job, {{"OMPI_COMM_WORLD_LOCAL_SIZE", "4"}}).master, "127.0.0.1");
  EXPECT_EQ(launch_under(job, kBatchScript).master, "gpu03");
  EXPECT_THAT([&] { launch_under(job); }, throws<InvalidArgument>("-x MASTER_ADDR"));
}

TEST(Launch, NamesAWrongVariable) {
  for (const auto& [name, value] : {std::pair{"RANK", "2"},
                                    {"RANK", "-1"},
                                    {"WORLD_SIZE", "two"},
                                    {"WORLD_SIZE", "0"},
                                    {"MASTER_PORT", "65536"}}) {
    const Variables wrong{{name, value}};
    EXPECT_THAT([&] { launch_under(kTorchrun, wrong); },
                throws<InvalidArgument>(std::string(name) + " is '" + value + "'"));
  }
}

TEST(Launch, ReadsSlurmsNodeLists) {
  EXPECT_EQ(first_host_of("a-1,b"), "a-1");
  EXPECT_EQ(first_host_of("gpu[007,010-012],login"), "gpu007");
  EXPECT_EQ(first_host_of("r[1-2]-n[03-04].ib"), "r1-n03.ib");
}

TEST(Placement, GivesEachProcessAGpuOfItsHost) {
  const auto gpu = [](int number) { return at::Device(at::kCUDA, number); };
  const RankInfos rank_infos{{"a", "", 1, 2}, {"b", "", 1, 4}, {"a", "", 1, 2}, {"b", "", 1, 4}};
  const Placement any = place_across_ranks(rank_infos, 6, {gpu(0)}, /*any_gpus=*/true, 0);
  EXPECT_THAT(any.ranks, testing::ElementsAre(0, 0, 1, 2, 2, 3));
  EXPECT_EQ(any.devices, std::vector({gpu(0), gpu(0), gpu(0), gpu(1), gpu(1), gpu(1)}));
  EXPECT_EQ(place_across_ranks(rank_infos, 4, {gpu(3), gpu(3), gpu(1)}, false, 0).devices,
            std::vector({gpu(3), gpu(3), gpu(1), gpu(1)}));
  EXPECT_THAT([&] { place_across_ranks(rank_infos, 4, {gpu(0), at::kCPU}, false, 0); },
              throws<InvalidArgument>("one kind"));
}

TEST(Placement, SharesCoresOnlyAmongTheProcessesThatHaveThemInCommon) {
  const auto threads = [](const RankInfos& rank_infos, int workers, int given = 0) {
    return place_across_ranks(rank_infos, workers, {at::kCPU}, true, given).threads_per_cpu_stage;
  };
  const RankInfo unbound{"a", "0-7", 8};
  EXPECT_EQ(threads({unbound, unbound}, 2), 4);
  EXPECT_EQ(threads({unbound, unbound}, 4), 2);
  EXPECT_EQ(threads({unbound, unbound}, 1), 8);
  EXPECT_EQ(threads({{"a", "0-3", 4}, {"a", "4-7", 4}}, 2), 4);
  EXPECT_EQ(threads({unbound, {"b", "0-7", 8}}, 2), 8);
  EXPECT_EQ(threads({unbound, unbound}, 2, 6), 3);
}

}  // namespace
}  // namespace millrace::test
