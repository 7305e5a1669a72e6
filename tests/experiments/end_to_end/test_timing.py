"""millrace-balance, millrace-speedup, and the planner's flags. No test depends on a speed."""

import csv
import json

QUICK = "--model lenet --batch-size 8 --seconds 0.05"


def test_balance_measures_then_predicts_from_its_files(balance, train, tmp_path):
    run = balance(f"{QUICK} --stages 2 --trace")
    summary = run.summary()
    assert not summary["prediction"]
    assert sum(summary["balance"]) == 8
    assert len(summary["per_stage"]) == 2
    for figures in [summary, *summary["per_stage"], *summary["strategies"]]:
        assert figures["predicted_step_ms"] > 0
        assert figures["measured_step_ms"] > 0
    for phrase in ["bottleneck", "idle", "equal layers", "equal parameters", "forward time", "#"]:
        assert phrase in run.stdout
    names = {
        each["name"] for each in json.loads((run.out / "trace.json").read_text())["traceEvents"]
    }
    assert {"forward", "backward", "update", "activation", "gradient"} <= names
    assert (
        train("--model lenet --plan out/plan.json", out="t").summary()["balance"]
        == summary["balance"]
    )

    steps = []
    for rate in ["100GB/s", "1kB/s"]:
        run = balance(
            f"--profile out/profile.json --stages 4 --link-bandwidth {rate}", out=rate[:3]
        )
        assert run.stdout.startswith("PREDICTION")
        assert run.summary()["prediction"]
        assert run.summary()["measured_step_ms"] is None
        steps.append(run.summary()["predicted_step_ms"])
    # The smallest three cuts of lenet carry 84, 120 and 400 floats a sample.
    assert steps[0] < steps[1]
    assert steps[1] >= 8 * 400 * 4

    profile = json.loads((tmp_path / "out" / "profile.json").read_text())
    profile["devices"][0]["layers"][2]["backward"] = "slow"
    (tmp_path / "bad.json").write_text(json.dumps(profile))
    for flags, phrase in [
        ("--profile bad.json", '"devices[0].layers[2].backward"'),
        ("--profile out/plan.json", '"format"'),
        ("--profile out/profile.json --stages 9", "at most 8 stages"),
        ("--profile out/profile.json --memory-limit 100kB", "would help"),
        ("--profile out/profile.json --model convnet", "'lenet'"),
        ("--profile out/profile.json --trace", "cannot apply"),
        ("--link-bandwidth 1GB/s", "--profile"),
        ("--plan out/plan.json", "another model"),
    ]:
        assert phrase in balance(flags, out="refused", status=2).stderr
    assert not (tmp_path / "refused").exists()


def test_auto_is_recorded_in_the_plan_and_followed_later(train):
    first = train("--model lenet --schedule auto --stages auto --trace")
    chosen = first.summary()["schedule"]
    assert chosen in ("1f1b", "zero-bubble", "interleaved", "zbv", "v-half", "gpipe")
    assert f"{chosen} (chosen)" in first.stdout
    assert first.summary()["microbatches"] == 4
    assert all(stage["busy_seconds"] > 0 for stage in first.summary()["per_stage"])
    assert json.loads((first.out / "trace.json").read_text())["traceEvents"]

    again = train("--model lenet --plan out/plan.json", out="again")
    assert again.summary()["schedule"] == chosen
    assert again.weights().read_bytes() == first.weights().read_bytes()
    refused = train("--model lenet --plan out/plan.json --online-delay 2", out="no", status=2)
    assert chosen in refused.stderr


def test_a_plan_keeps_its_recomputation(balance, tmp_path):
    plan = {"format": "millrace-plan", "format_version": 1, "balance": [4, 4]}
    (tmp_path / "p.json").write_text(json.dumps(plan | {"schedule": "gpipe", "recompute": True}))
    run = balance(f"{QUICK} --plan p.json --schedule gpipe")
    assert run.summary()["recompute"]
    written = json.loads((run.out / "plan.json").read_text())
    assert (written["schedule"], written["recompute"]) == ("gpipe", True)


def test_a_baseline_over_the_memory_limit_is_skipped(compare):
    flags = "--model resnet20 --schedule 1f1b --balance 20,44 --memory-limit 30MiB --steps 1"
    run = compare(flags)
    assert [each["status"] for each in run.summary()["runs"]] == ["skipped", "completed"]
    assert "over its limit" in run.summary()["runs"][0]["reason"]


def test_time_to_a_target_accuracy(compare, train):
    run = compare("--balance 7,7 --target-accuracy 1%")
    assert "time to 1%" in run.stdout
    for each in run.summary()["runs"]:
        assert 0 < each["seconds_to_target"] < each["train_seconds"]
        assert each["samples_to_target"] == 32
    missed = train("--balance 7,7 --target-accuracy 1", out="missed")
    assert missed.summary()["seconds_to_target"] is None
    assert "not reached" in missed.stdout


def test_speedup_reports_each_count(speedup):
    run = speedup("--model lenet --batch-size 4 --stages 1,2 --balance equal")
    runs = run.summary()["runs"]
    assert [each["stages"] for each in runs] == [1, 2]
    with (run.out / "speedup.csv").open() as file:
        rates = [float(row["samples_per_second"]) for row in csv.DictReader(file)]
    assert rates == [each["samples_per_second"] for each in runs]
    assert all(0 < each["latency_median_ms"] <= each["latency_p99_ms"] for each in runs)


def test_speedup_runs_the_timing_networks(speedup):
    small = "--depth 4 --resolution 8 --batch-size 1 --stages 2 --balance equal"
    for model, mode in [("pixelnet", "train"), ("framenet --pool-every 2", "infer")]:
        run = speedup(f"--model {model} --mode {mode} {small} --cuda-graphs", out=mode)
        assert run.summary()["runs"][0]["samples_per_second"] > 0
        assert not run.summary()["runs"][0]["cuda_graphs"]
        assert "without CUDA graphs: it is on the CPU" in run.stderr
