"""The parts of ./dev whose mistakes would let a failure pass unseen."""

import os
import subprocess

import pytest

from tools.dev import cli, gpu_check, testing, tidy
from tools.dev.shell import ROOT, DevError


@pytest.mark.parametrize(
    ("flags", "adds_stages"),
    [
        ([], True),
        (["--lr", "0.1"], True),
        (["--balance", "equal"], True),
        (["--stages", "2"], False),
        (["--stages=2"], False),
        (["--balance=7,7"], False),
        (["--plan", "plan.json"], False),
    ],
)
def test_demo_asks_for_four_stages_unless_told(flags, adds_stages):
    assert cli.demo_flags(flags) == (["--stages", "4"] if adds_stages else []) + flags


PASS = '<testcase classname="A" name="pass"/>'
FAIL = '<testcase classname="A" name="fail"><failure/></testcase>'
SKIP = '<testcase classname="A" name="skip"><skipped message="a.cpp:1&#x0A;no GPU"/></testcase>'
UNSTARTED = '<skipped message="Unable to find executable"/>'


@pytest.mark.parametrize(
    ("status", "detail", "cases", "summary"),
    [
        ("run", "", PASS + SKIP, "skipped: A.skip (no GPU)\n1 passed, 0 failed, 1 skipped"),
        ("fail", "<failure/>", PASS + FAIL, "FAILED: A.fail\n1 passed, 1 failed, 0 skipped"),
        ("fail", "<failure/>", PASS, "FAILED: program\n1 passed, 1 failed, 0 skipped"),
        ("fail", "<failure/>", "<cut off", "FAILED: program\n0 passed, 1 failed, 0 skipped"),
        ("notrun", UNSTARTED, "", "FAILED: program\n0 passed, 1 failed, 0 skipped"),
    ],
    ids=["skip", "failed case", "crash at exit", "crash midway", "not built"],
)
def test_summary_counts_cases(tmp_path, status, detail, cases, summary):
    program = f'<testcase name="program" classname="program" status="{status}">{detail}</testcase>'
    (tmp_path / "ctest.xml").write_text(f"<testsuite>{program}</testsuite>")
    (tmp_path / "program.xml").write_text(f"<testsuite>{cases}</testsuite>")
    assert testing.summary(testing.collect(tmp_path)) == summary


SOURCES = {
    ".clang-tidy": "",
    "runtime/a.cpp": '#include "runtime/a.h"\n',
    "runtime/a.h": "#include <millrace/b.h>\n#include <vector>\n",
    "include/millrace/b.h": "",
    "runtime/unrelated.h": "",
}


@pytest.mark.parametrize("edited", SOURCES)
def test_tidy_cache_follows_what_the_file_reads(tmp_path, edited):
    fingerprints = []
    for clone in (tmp_path / "before", tmp_path / "after"):
        for name, text in SOURCES.items():
            (clone / name).parent.mkdir(parents=True, exist_ok=True)
            (clone / name).write_text(
                text + ("\n" if (clone.name, name) == ("after", edited) else "")
            )
        fingerprints.append(tidy.fingerprint(clone / "runtime/a.cpp", "flags", clone))
    assert (fingerprints[0] == fingerprints[1]) == (edited == "runtime/unrelated.h")


def test_pack_refuses_cut_off_data(tmp_path):
    (tmp_path / "data_batch_1.bin").write_bytes(bytes(gpu_check.RECORD_BYTES))
    with pytest.raises(DevError, match=r"data_batch_1\.bin is missing or cut off"):
        gpu_check.slice_cifar(tmp_path, tmp_path / "slice")


def test_fetch_refuses_an_archive_with_another_checksum(tmp_path):
    script = ROOT / "cmake/Fetch.cmake"
    (name,) = (word.partition("=")[0] for word in script.read_text().split() if "cli11-" in word)
    (tmp_path / name).write_text("something else")
    fetched = tmp_path / "fetched"
    definitions = [f"-DMILLRACE_FETCH_URL={tmp_path.as_uri()}", f"-DMILLRACE_FETCH_DIR={fetched}"]
    command = [os.environ["CMAKE_COMMAND"], "-DPACKAGE=CLI11", *definitions, "-P", script]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode != 0
    assert "does not have its pinned SHA-256" in " ".join(result.stderr.split())
    assert not list(fetched.glob("cli11-*"))


def test_joined_sources_keep_their_lines_and_their_own_repeated_includes(tmp_path):
    first, second = tmp_path / "a.cpp", tmp_path / "b.cpp"
    first.write_text("#include <map>\nint a;\n")
    second.write_text("#include <map>\n#include <set>\n#include <set>\nint b;")
    text, origins = tidy.joined([first, second])
    lines = text.splitlines()
    assert (lines.count("#include <map>"), lines.count("#include <set>")) == (1, 2)
    assert origins[lines.index("int b;")] == f"{second}:4"
