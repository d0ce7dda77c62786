"""`aimdo doctor`: print the findings. The status is 1 if any is a problem."""

import json
import shutil
import textwrap

from aimdo.doctor import UNFINISHED, examine
from aimdo.doctor.finding import PROBLEM, Finding
from aimdo.util.display import printable

_INDENT = 22


def run(as_json: bool) -> int:
    findings: list[Finding] = []
    for finding in examine():
        if not as_json:
            _show(finding, findings[-1].device if findings else "")
        findings.append(finding)
    is_well = all(finding.level != PROBLEM for finding in findings)
    is_complete = all(finding.topic != UNFINISHED for finding in findings)
    if as_json:
        listed = [finding._asdict() for finding in findings]
        print(json.dumps({"ok": is_well, "complete": is_complete, "findings": listed}, indent=2))
    elif is_well:
        print("\nNo problem was found." if is_complete else "\nThe checks did not finish.")
    else:
        print("\nThere is a problem.")
    return 0 if is_well else 1


def _show(finding: Finding, device_before: str) -> None:
    if finding.device != device_before:
        print(f"\n{finding.device}")
    width = max(shutil.get_terminal_size((110, 0)).columns - _INDENT, 40)
    lead = f"{finding.level:8} {finding.topic}"
    for text in finding.detail, finding.remedy and f"Remedy: {finding.remedy}":
        for line in textwrap.wrap(printable(text), width, break_long_words=False, break_on_hyphens=False):
            print(f"{lead:{_INDENT}}{line}", flush=True)
            lead = ""
