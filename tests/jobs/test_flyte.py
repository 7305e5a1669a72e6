"""Runs the workflow locally, and reads what it would register with a cluster."""

import json
import re
import tarfile
from pathlib import Path

import pytest

from tools.dev.shell import ROOT

EXAMPLE = ROOT / "examples/flyte"
PYFLYTE = ("-m", "flytekit.clis.sdk_in_container.pyflyte")
WORKFLOW_AS_JSON = """
import sys
from flyteidl.admin.workflow_pb2 import WorkflowSpec
from google.protobuf.json_format import MessageToJson
print(MessageToJson(WorkflowSpec.FromString(open(sys.argv[1], "rb").read()).template))
"""


@pytest.fixture(scope="module")
def python(sdk):
    return sdk("flytekit")


def test_a_local_run_validates_the_weights_that_it_trained(python, data, tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text("model: mnist-small\nnormalize: true\nlr: 0.01\nepochs: 4\n")
    inputs = ["--data", data, "--config", config]
    result = python(
        *PYFLYTE, "run", EXAMPLE / "workflow.py", "train_and_validate", *inputs, cwd=tmp_path
    )

    run, validation = re.search(r"Outputs\(run=(.*), validation=(.*)\)", result.stdout).groups()
    trained = json.loads(Path(run, "summary.json").read_text())
    validated = json.loads(Path(validation).read_text())
    assert (trained["model"], trained["steps"]) == ("mnist-small", 16)
    assert trained["options"]["devices"] == ["cpu"]
    assert Path(validation).parent != Path(run)
    assert validated["test_samples"] == 40
    assert validated["test_accuracy"] == trained["test_accuracy"] > 0.9
    assert validated["test_loss"] == pytest.approx(trained["test_loss"], rel=1e-3, abs=1e-6)


@pytest.fixture(scope="module")
def nodes(python, tmp_path_factory):
    """The branch between the two trainings, and the validation."""
    folder = tmp_path_factory.mktemp("package")
    archive = folder / "package.tgz"
    flags = ["--image", "millrace:test", "--output", archive]
    python(*PYFLYTE, "--pkgs", "workflow", "package", *flags, cwd=EXAMPLE)
    with tarfile.open(archive) as package:
        # The last digit is the kind of entity.
        (name,) = (name for name in package.getnames() if name.endswith("_2.pb"))
        (folder / name).write_bytes(package.extractfile(name).read())
    return json.loads(python("-c", WORKFLOW_AS_JSON, folder / name).stdout)["nodes"]


def bindings(node):
    return {entry["var"]: entry["binding"] for entry in node["inputs"]}


def devices(node):
    return bindings(node)["devices"]["scalar"]["primitive"]["stringValue"]


def test_only_the_gpu_branch_asks_for_gpus_and_uses_them(nodes):
    choice = nodes[0]["branchNode"]["ifElse"]
    comparison = choice["case"]["condition"]["comparison"]
    assert comparison.get("operator", "EQ") == "EQ"
    assert comparison["leftValue"]["var"].endswith("use_gpus")
    assert comparison["rightValue"]["primitive"] == {"boolean": True}

    on_gpus, on_cpus = choice["case"]["thenNode"], choice["elseNode"]
    assert (devices(on_gpus), devices(on_cpus)) == ("cuda", "cpu")
    for bound in ("requests", "limits"):
        resources = on_gpus["taskNode"]["overrides"]["resources"][bound]
        assert {"name": "GPU", "value": "2"} in resources
    assert "GPU" not in json.dumps([on_cpus, nodes[1]])


def test_validation_is_a_task_that_takes_the_trainings_folder(nodes):
    training, validation = nodes
    assert validation["taskNode"]["referenceId"]["name"] == "workflow.validate"
    assert bindings(validation)["run"]["promise"]["nodeId"] == training["id"]
