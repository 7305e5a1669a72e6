"""./dev test: runs CTest, then counts the cases inside its test programs."""

import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from xml.etree import ElementTree

from . import build, pypi, toolchain
from .shell import status_of


@dataclass(frozen=True)
class Case:
    name: str
    outcome: Literal["passed", "failed", "skipped"]
    reason: str = ""


def read_report(report: Path) -> list[Case]:
    """The cases in a JUnit file of GoogleTest, pytest or CTest. A program that died leaves none."""
    try:
        return [_case(element) for element in ElementTree.parse(report).iter("testcase")]
    except (FileNotFoundError, ElementTree.ParseError):
        return []


def _case(element: ElementTree.Element) -> Case:
    suite, name = element.get("classname", ""), element.get("name", "")
    if suite and suite != name:
        name = f"{suite}.{name}"
    if element.find("failure") is not None or element.find("error") is not None:
        return Case(name, "failed")
    if (skip := element.find("skipped")) is not None:
        # GoogleTest puts the source line before the reason.
        reason = skip.get("message", "").strip().rpartition("\n")[2]
        # CTest files a program that it could not start under "skipped" as well.
        unstarted = element.get("status") == "notrun" and not reason.startswith("SKIP_")
        return Case(name, "failed" if unstarted else "skipped", reason)
    if element.get("status") in ("notrun", "disabled"):
        return Case(name, "skipped", "disabled")
    return Case(name, "passed")


def collect(results: Path) -> list[Case]:
    cases = []
    for program in read_report(results / "ctest.xml"):
        inner = read_report(results / f"{program.name}.xml")
        cases += inner
        # A crash, a timeout or a sanitizer can fail a program in which no case failed.
        unexplained = program.outcome == "failed" and all(c.outcome != "failed" for c in inner)
        if unexplained or not inner:
            cases.append(program)
    return cases


def summary(cases: Sequence[Case]) -> str:
    lines = [f"skipped: {case.name} ({case.reason})" for case in cases if case.outcome == "skipped"]
    lines += [f"FAILED: {case.name}" for case in cases if case.outcome == "failed"]
    count = Counter(case.outcome for case in cases)
    lines.append(f"{count['passed']} passed, {count['failed']} failed, {count['skipped']} skipped")
    return "\n".join(lines)


def test(folder: Path, jobs: int | None, ctest_flags: Sequence[str]) -> int:
    build.build(folder, jobs=jobs)
    pypi.install(*pypi.TEST_PACKAGES)
    pypi.install_job_sdks()
    results = folder / "test-results"
    shutil.rmtree(results, ignore_errors=True)
    results.mkdir()
    flags = ["--output-on-failure", "--no-tests=error", "--output-junit", f"{results}/ctest.xml"]
    flags += ["--parallel", str(jobs or build.default_jobs())]
    status = status_of([toolchain.ctest(), *flags, *ctest_flags], cwd=folder)
    print(f"\n{summary(collect(results))}")
    return 1 if status else 0
