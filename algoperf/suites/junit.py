"""Formats a suite's verdicts as JUnit XML, which CI services can display."""

import collections
from collections.abc import Sequence
from xml.etree import ElementTree

from algoperf.records.discovery import printable
from algoperf.suites.expectations import Verdict


def junit_xml(name: str, verdicts: Sequence[Verdict]) -> str:
    counts = collections.Counter(verdict.outcome for verdict in verdicts)
    totals = {"tests": len(verdicts), "failures": counts["failed"], "skipped": counts["skipped"]}
    totals["errors"], seconds = 0, sum(verdict.seconds for verdict in verdicts)
    root = ElementTree.Element("testsuites")
    attributes = {key: str(count) for key, count in totals.items()} | {"time": f"{seconds:.3f}"}
    suite = ElementTree.SubElement(root, "testsuite", attributes, name=printable(name))
    for verdict in verdicts:
        names = {"classname": printable(verdict.subject), "name": verdict.check}
        case = ElementTree.SubElement(suite, "testcase", names, time=f"{verdict.seconds:.3f}")
        tag = {"passed": "system-out", "failed": "failure", "skipped": "skipped"}[verdict.outcome]
        element = ElementTree.SubElement(case, tag)
        element.text = printable(verdict.message)
        if verdict.outcome != "passed":
            element.set("message", element.text)
    ElementTree.indent(root)
    return ElementTree.tostring(root, "unicode") + "\n"
