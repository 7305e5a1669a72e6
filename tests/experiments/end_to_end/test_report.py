"""report.html and the TensorBoard files, as the programs write them."""

import json
import os
import re
import shlex
from collections import OrderedDict
from html.parser import HTMLParser

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

TAGS = {
    "loss/train": "train_loss",
    "loss/test": "test_loss",
    "accuracy/train": "train_accuracy",
    "accuracy/test": "test_accuracy",
    "progress/lr": "lr",
    "progress/samples_seen": "samples_seen",
    "progress/seconds": "seconds",
}


class Page(HTMLParser):
    """A report whose tags all match and which refers to nothing outside itself."""

    def __init__(self, folder):
        super().__init__()
        self.open_tags = []
        self.tags = []
        self.texts = []
        source = (folder / "report.html").read_text(encoding="utf-8")
        assert not re.search(r"url\(|@import", source)
        self.feed(source)
        self.close()
        assert not self.open_tags

    def handle_starttag(self, tag, attrs):
        assert tag not in ("script", "link", "img", "iframe", "object")
        assert not [name for name, _ in attrs if re.search("href|src|^on", name)]
        self.tags.append((tag, dict(attrs)))
        if tag != "meta":
            self.open_tags.append(tag)

    def handle_endtag(self, tag):
        assert self.open_tags.pop() == tag

    def handle_data(self, data):
        self.texts.append(data)

    def count(self, tag, style):
        return sum(name == tag and style in a.get("class", "").split() for name, a in self.tags)


def test_tensorboard_and_the_report_show_the_metrics(train):
    run = train("--model lenet --balance 4,4 --epochs 3 --lr-schedule linear")
    rows = run.metrics()
    assert len(rows) == 3

    events = EventAccumulator(str(run.out)).Reload()
    for tag, column in TAGS.items():
        scalars = events.Scalars(tag)
        assert [each.step for each in scalars] == [row["step"] for row in rows]
        assert [each.value for each in scalars] == pytest.approx([row[column] for row in rows])

    page = Page(run.out)
    assert {"lenet on shapes", "synthetic data", "conv1 to pool2"} <= set(page.texts)
    assert f"{run.summary()['test_accuracy']:.2%}" in page.texts
    for row in rows:
        point = f"online, test: {row['test_accuracy']:.2%} after {row['samples_seen']:.0f} samples"
        assert point in page.texts
    assert page.count("div", "busy") == 2
    assert page.count("rect", "forward") > 0
    assert page.count("rect", "backward") > 0


def test_a_comparison_shows_each_run(compare):
    run = compare("--model lenet --balance 4,4 --schedule online,1f1b")
    page = Page(run.out)
    assert page.count("path", "test") == 3 * 4
    assert page.count("figure", "timeline") == 3
    for each in run.summary()["runs"]:
        mark = "*" if each["speed_up_contended"] else ""
        assert f"{each['speed_up']:.2f}×{mark}" in page.texts
        events = EventAccumulator(str(run.out / each["schedule"])).Reload()
        assert events.Scalars("loss/test")[-1].value == pytest.approx(each["test_loss"])


def test_balance_tells_a_measurement_from_a_prediction(balance):
    measured = Page(balance("--model lenet --batch-size 8 --seconds 0.05 --balance 4,4").out)
    assert measured.count("div", "measured") == measured.count("div", "predicted") > 2
    assert measured.count("rect", "forward") > 0
    assert "PREDICTION" not in "".join(measured.texts)

    predicted = Page(balance("--profile out/profile.json --stages 4", out="predicted").out)
    assert predicted.count("div", "measured") == 0
    assert predicted.count("div", "predicted") > 4
    assert "PREDICTION" in "".join(predicted.texts)


def test_names_stay_text(train, tmp_path):
    layer = "<b onclick='x'>&lt;"
    model = os.fsdecode(b"=<img src=x>'\"&amp;\xff.pt")
    net = nn.Sequential(OrderedDict([(layer, nn.Flatten()), ("fc", nn.Linear(3072, 10))]))
    (tmp_path / model).write_bytes(torch.jit.script(net).save_to_buffer())
    # Not through `train(...)`, which takes the output for UTF-8.
    assert train.start(f"--model {shlex.quote(model)} --balance 1,1").wait() == 0

    shown = "=<img src=x>'\"&amp;\ufffd.pt"
    assert json.loads((tmp_path / "out" / "summary.json").read_bytes())["model"] == shown
    assert {f"{shown} on shapes", layer} <= set(Page(tmp_path / "out").texts)
