"""Compiles the pipeline, and runs its step's command line as a cluster would, but with no image."""

import json
import re
import shutil
import subprocess

import pytest

from tools.dev.shell import ROOT

KFP = ("-c", "from kfp.cli.__main__ import main; main()")
YAML_AS_JSON = "import json, sys, yaml; print(json.dumps([*yaml.safe_load_all(open(sys.argv[1]))]))"
FLAGS = "--model mnist-small --schedule sequential --threads 1"


@pytest.fixture(scope="module")
def compiled(sdk, tmp_path_factory):
    """The pipeline's spec, and that of its platform."""
    python = sdk("kfp", "kfp-kubernetes")
    output = tmp_path_factory.mktemp("compiled") / "millrace.yaml"
    source = ROOT / "examples/kubeflow/pipeline.py"
    python(*KFP, "dsl", "compile", "--py", source, "--output", output)
    return json.loads(python("-c", YAML_AS_JSON, output).stdout)


def container(compiled, **arguments):
    """The step's container, with each placeholder traced back to the pipeline's parameter."""
    spec = compiled[0]
    declared = spec["root"]["inputDefinitions"]["parameters"]
    assert arguments.keys() <= declared.keys()
    inputs = spec["root"]["dag"]["tasks"]["train"]["inputs"]["parameters"]

    def resolve(placeholder):
        name = inputs[placeholder[1]]["componentInputParameter"]
        value = arguments[name] if name in arguments else declared[name]["defaultValue"]
        if declared[name]["parameterType"] == "NUMBER_INTEGER":
            value = int(value)
        return json.dumps(str(value))[1:-1]

    text = json.dumps(spec["deploymentSpec"]["executors"]["exec-train"]["container"])
    text = re.sub(r"\{\{\$\.inputs\.parameters\['([^']+)'\]\}\}", resolve, text)
    assert "{{$" not in text
    return json.loads(text)


@pytest.fixture(scope="module")
def step(compiled, env, data):
    def run(log_dir, status=0, **arguments):
        arguments = {"image": "millrace", "gpu_count": "0", "flags": FLAGS, **arguments}
        pod = container(compiled, data=data, log_dir=log_dir, **arguments)
        command = pod["command"] + pod["args"]
        result = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
        assert result.returncode == status, result.stdout + result.stderr
        return result

    return run


def summary(log_dir):
    return json.loads((log_dir / "summary.json").read_text())


def rows(log_dir):
    return (log_dir / "metrics.csv").read_text().splitlines()[1:]


@pytest.fixture(scope="module")
def first_run(step, tmp_path_factory):
    log_dir = tmp_path_factory.mktemp("logs") / "first run"
    step(log_dir, epochs=2)
    return log_dir


def test_the_parameters_reach_the_pod(compiled):
    resources = {"gpu_type": "example.com/gpu", "gpu_count": "3", "memory_limit": "5Gi"}
    pod = container(compiled, image="millrace:7", data="d", log_dir="l", **resources)
    assert pod["image"] == "millrace:7"
    assert pod["resources"] == {
        "accelerator": {"resourceType": "example.com/gpu", "resourceCount": "3"},
        "resourceMemoryLimit": "5Gi",
    }
    spec, platform = compiled
    declared = spec["root"]["inputDefinitions"]["parameters"]
    assert {declared[name]["parameterType"] for name in resources} == {"STRING"}
    executors = platform["platforms"]["kubernetes"]["deploymentSpec"]["executors"]
    (mount,) = executors["exec-train"]["pvcMount"]
    assert mount["pvcNameParameter"] == {"componentInputParameter": "volume"}
    assert mount["mountPath"] == "/mnt"
    (shared_memory,) = executors["exec-train"]["emptyDirMounts"]
    assert (shared_memory["mountPath"], shared_memory["medium"]) == ("/dev/shm", "Memory")


def test_without_a_checkpoint_it_trains_afresh(first_run):
    result = summary(first_run)
    assert (result["status"], result["model"]) == ("completed", "mnist-small")
    assert (result["samples_seen"], result["test_samples"]) == (2 * 128, 40)


def test_it_goes_on_from_the_checkpoint_and_a_retry_from_its_own(step, first_run, tmp_path):
    checkpoint = shutil.copytree(first_run / "checkpoint", tmp_path / "a checkpoint")
    log_dir = tmp_path / "new" / "logs"
    step(log_dir, epochs=3, checkpoint=checkpoint)
    # A row holds the time that training took, which no fresh run would repeat.
    after_three = rows(log_dir)
    assert after_three[:-1] == rows(first_run)
    assert summary(log_dir)["samples_seen"] == 3 * 128

    step(log_dir, epochs=4, checkpoint=checkpoint)
    assert rows(log_dir)[:-1] == after_three


def test_a_folder_that_is_no_checkpoint_is_refused(step, first_run, tmp_path):
    result = step(tmp_path / "logs", status=2, checkpoint=first_run)
    assert "holds no checkpoint.json" in result.stderr
    assert not (tmp_path / "logs").exists()


def test_a_step_with_gpus_does_not_fall_back_on_the_cpu(step, tmp_path):
    result = step(tmp_path / "logs", status=2, gpu_count="1")
    assert "cuda" in result.stderr.lower()
