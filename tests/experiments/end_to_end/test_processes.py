"""The programs across real processes, over Gloo."""

import contextlib
import json
import os
import re
import runpy
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

FLAGS = "--model mnist-dropout --resolution 12 --batch-size 16 --threads 1"
ENDLESS = f"{FLAGS} --balance 3,4,4 --epochs 100000 --test-samples 8"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--no-python"]


def unused_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Job:
    """Ranks that are started as a launcher would, each in a folder of its own."""

    def __init__(self, program, flags_by_rank, size, prefixes, master):
        self.folders, self.processes = [], []
        place = {"MASTER_ADDR": master, "MASTER_PORT": str(unused_port())}
        root = program.folder / f"job-{place['MASTER_PORT']}"
        for rank, flags in enumerate(flags_by_rank):
            folder = root / str(rank)
            folder.mkdir(parents=True)
            self.folders.append(folder)
            with (root / f"{rank}.log").open("w") as log:
                process = subprocess.Popen(
                    [*prefixes.get(rank, []), *program.command(f"--out out {flags}")],
                    cwd=folder,
                    env=os.environ | place | {"RANK": str(rank), "WORLD_SIZE": str(size)},
                    stdout=log,
                    stderr=log,
                )
            self.processes.append(process)
        self.out = self.folders[0] / "out"

    def log(self, rank):
        return self.folders[rank].with_suffix(".log").read_text()

    def await_training(self):
        while ", step " not in self.log(0):
            assert self.processes[0].poll() is None, self.log(0)
            time.sleep(0.02)

    def statuses(self, ranks=None, within=120):
        """Those of ranks that end by the deadline, which the product promises or is ample."""
        deadline = time.monotonic() + within
        ranks = range(len(self.processes)) if ranks is None else ranks
        return [self.processes[rank].wait(max(deadline - time.monotonic(), 0)) for rank in ranks]

    def finish(self, status=0):
        assert set(self.statuses()) == {status}, self.log(0)
        return self

    def summary(self):
        return json.loads((self.out / "summary.json").read_text())


@pytest.fixture
def start():
    jobs = []

    def start(program, flags, ranks=None, size=None, prefixes=None, master="127.0.0.1"):
        by_rank = flags if ranks is None else [flags] * ranks
        jobs.append(Job(program, by_rank, size or len(by_rank), prefixes or {}, master))
        return jobs[-1]

    yield start
    for process in (process for job in jobs for process in job.processes):
        process.kill()
        process.wait()


def weights_in(folder):
    return (folder / "model.safetensors").read_bytes()


def listening_addresses(pid):
    """As /proc has them: 127.0.0.1 is 0100007F."""
    sockets = {str(link.readlink()) for link in Path(f"/proc/{pid}/fd").iterdir() if link.exists()}
    tables = (path.read_text() for path in Path(f"/proc/{pid}/net").glob("tcp*"))
    rows = [line.split() for table in tables for line in table.splitlines()[1:]]
    listening = (row for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets)
    return {row[1].partition(":")[0] for row in listening}


@pytest.mark.parametrize("master", ["127.0.0.1", "localhost"])
def test_ranks_on_one_host_listen_only_on_loopback(train, start, master):
    job = start(train, ENDLESS, ranks=2, master=master)
    job.await_training()
    assert set.union(*(listening_addresses(each.pid) for each in job.processes)) == {"0100007F"}


def test_every_schedule_gives_the_bits_of_one_process_and_only_rank_0_has_files(compare, start):
    flags = f"{FLAGS} --balance 3,2,3,3 --batch-size 8 --augment --epochs 2 --trace"
    schedules = ["online", "partime", "pipedream", "gpipe", "1f1b", "zero-bubble"]
    flags += f" --schedule {','.join(schedules)}"
    job = start(compare, flags, ranks=3).finish()
    alone = compare(flags)
    for schedule in ["sequential", *schedules]:
        assert weights_in(job.out / schedule) == weights_in(alone.out / schedule), schedule
        names = [
            {file.name for file in (out / schedule).iterdir() if "tfevents" not in file.name}
            for out in (job.out, alone.out)
        ]
        assert names[0] == names[1]
    assert [run["processes"] for run in job.summary()["runs"]] == [1] + [3] * 6
    assert all(stage["busy_seconds"] > 0 for stage in job.summary()["runs"][1]["per_stage"])
    assert "stage 3 (cpu)" in (job.out / "online/timeline.json").read_text()
    for rank in (1, 2):
        assert not list(job.folders[rank].iterdir())
        assert job.log(rank) == ""


def test_replicas_give_the_weights_and_the_score_of_one_pipeline(train, evaluate, start):
    flags = f"{FLAGS} --schedule interleaved --balance 3,2,3,3 --dtype float64 --samples 99"
    flags += " --optimizer sgd --lr 0.05 --test-samples 103"
    job = start(train, f"{flags} --replicas 2", ranks=4).finish()
    one, two = train(flags), train(f"{flags} --replicas 2", out="two")
    assert "stage 1 on cpu of ranks 1, 3" in job.log(0)
    assert "2 × 2 replicas" in (job.out / "report.html").read_text()
    for out in (job.out, two.out):
        summary = json.loads((out / "summary.json").read_text())
        assert (summary["replicas"], summary["samples_seen"]) == (2, 99)
        assert summary["test_accuracy"] == one.summary()["test_accuracy"]
        assert summary["test_loss"] == pytest.approx(one.summary()["test_loss"], abs=1e-9)
        for name, weight in load_file(out / "model.safetensors").items():
            np.testing.assert_allclose(weight, load_file(one.weights())[name], atol=1e-9, rtol=0)

    flags = f"--init {one.weights()} --dtype float64 --test-samples 103 --replicas 2"
    tested = start(evaluate, flags, ranks=2).finish().summary()
    assert tested["test_loss"] == pytest.approx(one.summary()["test_loss"], abs=1e-9)


def test_stages_in_a_v_give_the_bits_of_one_process(compare, start):
    flags = f"{FLAGS} --balance 2,2,1,2,2,2 --schedule zbv,v-half"
    job, alone = start(compare, flags, ranks=3).finish(), compare(flags)
    for schedule in ("zbv", "v-half"):
        assert weights_in(job.out / schedule) == weights_in(alone.out / schedule), schedule


def bytes_written_by(process):
    return int(re.search(r"wchar: (\d+)", Path(f"/proc/{process.pid}/io").read_text())[1])


def test_with_replicas_rank_0_sends_no_more_than_the_others(train, start):
    """A batch is eight times the size of the gradients, so sending its parts would show."""
    flags = "--model lenet --stages 1 --replicas 4 --batch-size 256 --samples 25600 --threads 1"
    job = start(train, f"{flags} --epochs 100000 --test-samples 4", ranks=4)
    job.await_training()
    before = [bytes_written_by(process) for process in job.processes]
    while bytes_written_by(job.processes[1]) < before[1] + 20_000_000:
        assert job.processes[1].poll() is None, job.log(0)
        time.sleep(0.02)
    first, *others = np.subtract([bytes_written_by(each) for each in job.processes], before)
    assert first < 1.2 * min(others)


@pytest.mark.parametrize("other", ["same", "changed", "missing"])
def test_a_replica_loads_its_own_rows_only_from_the_same_data(train, start, records, other):
    flags = f"{FLAGS} --schedule 1f1b --stages 1 --replicas 2 --augment --normalize --samples 99"
    data, copy = train.folder / "data", train.folder / "copy"
    if other != "missing":
        shutil.copytree(data, copy)
    if other == "changed":
        records["train"][::-1].tofile(copy / "data_batch_1.bin")
    job = start(train, [f"{flags} --data {data}", f"{flags} --data {copy}"]).finish()
    assert ("Rank 0 sends every batch" in job.log(0)) == (other != "same")
    assert weights_in(job.out) == weights_in(train(f"{flags} --data {data}").out)


def test_replicas_get_a_microbatch_each_and_need_a_pipelined_schedule(train):
    flags = f"{FLAGS} --balance 5,6 --replicas 2"
    assert train(f"{flags} --schedule 1f1b --max-microbatch-size 16").summary()["microbatches"] == 2
    refused = train(f"{flags} --schedule sequential", out="other", status=2)
    assert "--replicas applies only with --schedule online or an exact" in refused.stderr


def test_the_timing_programs_plan_and_run_on_all_ranks(speedup, balance, start):
    flags = "--model lenet --batch-size 8 --schedule 1f1b"
    runs = start(speedup, flags, ranks=2).finish().summary()["runs"]
    assert [(run["stages"], run["processes"]) for run in runs] == [(1, 1), (2, 2)]
    job = start(balance, f"{flags} --seconds 0.05 --stages 1 --replicas 2", ranks=2).finish()
    assert job.summary()["measured_step_ms"] > 0
    links = json.loads((job.out / "profile.json").read_text())["links"]
    assert ("rank 0", "rank 1") in [(link["from"], link["to"]) for link in links]


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--lr 0.1", "--lr 0.2"], r"rank 1 .* differs: --lr is 0.2 there, but 0.1 on rank 0"),
        (["--stages 1"] * 2, "2 processes were started for 1 stage"),
        (["--data nowhere", ""], "nowhere"),
    ],
)
def test_a_refusal_ends_all_ranks_with_its_reason(train, start, flags, named):
    job = start(train, flags).finish(status=2)
    assert all(re.search(named, job.log(rank)) for rank in (0, 1)), job.log(1)
    assert not job.out.exists()


def test_a_rank_that_never_comes_is_named(train, start):
    job = start(train, "--timeout 4", ranks=2, size=3).finish(status=1)
    assert all("rank 2 of 3 did not join" in job.log(rank) for rank in (0, 1))


def test_a_signal_to_any_rank_saves_and_stops_all_at_one_step(train, start):
    job = start(train, f"{ENDLESS} --schedule 1f1b --checkpoint-seconds 1000", ranks=3)
    job.await_training()
    job.processes[2].send_signal(signal.SIGUSR1)
    job.finish(status=128 + signal.SIGUSR1)
    assert job.summary()["status"] == "stopped"
    whole = train(f"{ENDLESS} --schedule 1f1b --steps {job.summary()['steps']}")
    assert weights_in(job.out) == weights_in(whole.out)
    saved = json.loads((job.out / "checkpoint/checkpoint.json").read_text())
    assert saved["steps"] == job.summary()["steps"]


@pytest.mark.parametrize("victim", [0, 2])
def test_a_killed_rank_ends_the_others_and_is_named(train, start, victim):
    job = start(train, ENDLESS, ranks=3)
    job.await_training()
    job.processes[victim].kill()
    others = {0, 1, 2} - {victim}
    assert job.statuses(others, within=10) == [1, 1]
    for rank in others:
        assert re.search(rf"rank {victim} \(on \S+\) has ended", job.log(rank)), job.log(rank)
    assert job.summary()["status"] == ("running" if victim == 0 else "failed")


@pytest.mark.parametrize("victim", [0, 2])
def test_a_rank_killed_in_mid_save_leaves_the_last_checkpoint(train, start, victim):
    flags = "--model resnet18 --balance 20,20,-1 --schedule 1f1b --batch-size 8 --threads 1"
    flags += " --test-samples 8 --steps 4"
    out = train.folder / "shared"
    checkpoint = out / "checkpoint"
    job = start(train, f"{flags} --checkpoint-every 1 --out {out}", ranks=3)

    def is_saving_again():
        names = [file.name for file in checkpoint.glob("*")]
        return "checkpoint.json" in names and any("optimizer-2" in name for name in names)

    while not is_saving_again():
        assert job.processes[0].poll() is None, job.log(0)
        time.sleep(0.001)
    job.processes[victim].kill()
    assert job.statuses({0, 1, 2} - {victim}, within=10) == [1, 1]

    resumed = start(train, f"{flags} --resume --out {out}", ranks=2).finish()
    assert "resumed   at step" in resumed.log(0)
    assert weights_in(out) == weights_in(train(flags).out)
    assert len(list(checkpoint.iterdir())) == 3


def test_a_frozen_rank_ends_the_others_within_the_timeout_and_itself_once_it_thaws(train, start):
    job = start(train, f"{ENDLESS} --timeout 8", ranks=3)
    job.await_training()
    job.processes[1].send_signal(signal.SIGSTOP)
    assert job.statuses([0, 2], within=8) == [1, 1]
    assert all(re.search(r"rank 1 \S+ \S+ is frozen", job.log(rank)) for rank in (0, 2))
    job.processes[1].send_signal(signal.SIGCONT)
    assert job.statuses([1], within=10) == [1]


@pytest.fixture
def two_hosts():
    """Network namespaces with a cable between them. Gives their names."""
    names = [f"millrace-{os.getpid()}-{side}" for side in "ab"]

    def ip(words):
        return subprocess.run(["ip", *words.split()], capture_output=True, check=False).returncode

    try:
        if not shutil.which("ip") or any(ip(f"netns add {name}") for name in names):
            pytest.skip("making network namespaces needs root and iproute2")
        assert not ip(f"-n {names[0]} link add cable type veth peer name cable netns {names[1]}")
        for number, name in enumerate(names, start=1):
            for words in (f"addr add 10.0.0.{number}/24 dev cable", "link set cable up"):
                assert not ip(f"-n {name} {words}")
            assert not ip(f"-n {name} link set lo up")
        yield names
    finally:
        for name in names if shutil.which("ip") else []:
            ip(f"netns delete {name}")


def test_two_hosts_train_and_end_within_the_timeout_when_their_link_is_cut(train, start, two_hosts):
    prefixes = {rank: ["ip", "netns", "exec", two_hosts[rank // 2]] for rank in range(3)}
    job = start(train, f"{ENDLESS} --timeout 8", ranks=3, prefixes=prefixes, master="10.0.0.1")
    job.await_training()
    subprocess.run(["ip", "-n", two_hosts[1], "link", "set", "cable", "down"], check=True)
    assert job.statuses(within=8) == [1, 1, 1]
    assert all(re.search(r"rank 2 \S+ \S+ is frozen or cut off", job.log(rank)) for rank in (0, 1))
    assert re.search(r"rank [01] \S+ \S+ is frozen or cut off", job.log(2))


def test_mpirun_needs_no_other_flags(train):
    version = shutil.which("mpirun") and subprocess.getoutput("mpirun --version")
    if not version or "Open MPI" not in version:
        pytest.skip("Open MPI is not installed")
    launcher = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "2"]
    command = train.command(f"{FLAGS} --balance 5,6 --out out")
    subprocess.run([*launcher, *command], cwd=train.folder, check=True, timeout=120)
    assert json.loads((train.folder / "out/summary.json").read_text())["processes"] == 2


def children_of(process):
    files = Path(f"/proc/{process.pid}/task").glob("*/children")
    return [int(pid) for file in files for pid in file.read_text().split()]


@contextlib.contextmanager
def torchrun(train, options, flags, log):
    with (train.folder / log).open("w") as file:
        agent = subprocess.Popen(
            [*TORCHRUN, *options.split(), *train.command(flags)],
            cwd=train.folder,
            stdout=file,
            stderr=file,
        )
    try:
        yield agent
    finally:
        agent.terminate()
        agent.wait()


def await_steps(train, least, agent):
    manifest = train.folder / "out/checkpoint/checkpoint.json"
    while not manifest.exists() or json.loads(manifest.read_text())["steps"] < least:
        assert agent.poll() is None, (train.folder / "a.log").read_text()
        time.sleep(0.01)


def test_torchrun_restarts_a_job_which_finishes_also_with_fewer_processes(train):
    whole = f"{FLAGS} --balance 3,4,4 --epochs 60 --test-samples 8"
    flags = f"{whole} --resume --out out"
    rendezvous = "--nnodes 1:2 --max-restarts 3 --rdzv-backend c10d --rdzv-id job"
    rendezvous += f" --rdzv-endpoint 127.0.0.1:{unused_port()} --local-addr 127.0.0.1"
    rendezvous += " --rdzv-conf last_call_timeout=2,keep_alive_interval=1"
    with torchrun(train, f"{rendezvous},is_host=1 --nproc-per-node 2", flags, "a.log") as stays:
        with torchrun(train, f"{rendezvous},is_host=0 --nproc-per-node 1", flags, "b.log") as goes:
            while not children_of(goes):
                assert goes.poll() is None
                time.sleep(0.01)
            await_steps(train, 60, stays)
            worker = children_of(goes)[0]
            goes.kill()
            os.kill(worker, signal.SIGKILL)
        assert stays.wait(120) == 0, (train.folder / "a.log").read_text()

    logs = (train.folder / "a.log").read_text() + (train.folder / "b.log").read_text()
    assert "in 3 of 3 processes" in logs
    assert "resumed   at step" in logs
    assert json.loads((train.folder / "out/summary.json").read_text())["processes"] == 2
    assert weights_in(train.folder / "out") == weights_in(train(whole, out="whole").out)


def test_the_gpu_hosts_check_of_two_processes_passes_on_the_cpu_and_can_fail(compare, tmp_path):
    script = runpy.run_path(Path(__file__).parents[3] / "tools/gpu-check/two_processes.py")
    assert script["check"](compare.command("")[0], "cpu", 0, tmp_path)
    exact, delayed = (
        tmp_path / f"stages/two/{name}/model.safetensors" for name in ("1f1b", "online")
    )
    assert not script["agree"](exact, delayed)
