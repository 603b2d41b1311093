"""Kueue's Workload objects at each stage of a job's life, and xpk's own table of them.

The conditions are in the order in which Kueue adds them, and the times have whole seconds, as in
Kubernetes. They were written from knowledge of Kueue, and not recorded on a cluster.
"""

import json
import subprocess

_RENDER = """
import json, sys
from xpk.core import workload
for items in json.load(sys.stdin):
    rows = list(map(workload._parse_workload_item, items))
    print(json.dumps("[XPK] Workload List Output:\\n" + workload._render_workloads(rows)))
"""
_PENDING = (
    "couldn't assign flavors to pod set slice-job: insufficient unused quota for google.com/tpu"
)
_PREEMPTED = (
    "Preempted to accommodate a workload (UID: 1) due to prioritization in the ClusterQueue"
)
_UNRESERVED = "The workload has no reservation"


def _admitted(second):
    return {
        "QuotaReserved": (True, second, "Quota reserved in ClusterQueue cluster-queue"),
        "Admitted": (True, second, "The workload is admitted"),
    }


def _finished(message):
    return _admitted(1) | {"Finished": (True, 9, message)}


def _released(message):
    return {"QuotaReserved": (False, 9, message), "Admitted": (False, 9, _UNRESERVED)}


_SUCCEEDED = _finished("jobset completed successfully")
_FAILED = _finished("jobset failed due to reaching max number of restarts (first failed job: a-0)")
_EVICTED = _admitted(1) | dict.fromkeys(("Evicted", "Preempted"), (True, 5, _PREEMPTED))
_REQUEUED = _EVICTED | _released(_PREEMPTED) | {"Requeued": (True, 9, _PREEMPTED)}
_READY = {"PodsReady": (True, 4, "All pods reached readiness")}
_BACKED_OFF = {"Requeued": (True, 15, "The workload backoff was finished")}
_RESET = dict.fromkeys(("Evicted", "Preempted"), (False, 20, f"Previously: {_PREEMPTED}"))

# Each stage has its conditions, whether it holds quota, and the state that it must read as.
STAGES = {
    "new": ({}, False, "queued"),
    "pending": ({"QuotaReserved": (False, 0, _PENDING)}, False, "queued"),
    "admitted-at-once": (_admitted(1), True, "running"),
    "admitted-later": (_admitted(1) | {"Admitted": _admitted(7)["Admitted"]}, True, "running"),
    "pods-ready": (_admitted(1) | _READY, True, "running"),
    "being-evicted": (_EVICTED, True, "running"),
    "requeued": (_REQUEUED, False, "queued"),
    "backed-off": (_REQUEUED | _BACKED_OFF, False, "queued"),
    "admitted-again": (_REQUEUED | _admitted(20) | _RESET, True, "running"),
    "succeeded": (_SUCCEEDED, True, "ended"),
    "failed": (_FAILED, True, "ended"),
    "succeeded-in-0-15": (_SUCCEEDED | _released("Workload has finished"), False, "ended"),
    "failed-in-0-15": (_FAILED | _released("Workload has finished"), False, "ended"),
}


def workload(name, stage):
    """Returns the Workload of the JobSet `name`, as `kubectl get workloads` gives it."""
    conditions, holds_quota, _ = STAGES[stage]
    pod_set = {"name": "slice-job", "count": 2}
    pod = {"containers": [{"resources": {"limits": {"google.com/tpu": "4"}}}]}
    status = {
        "conditions": [
            {
                "type": kind,
                "status": str(is_true),
                "lastTransitionTime": f"2026-01-01T00:00:{second:02}Z",
                "message": message,
            }
            for kind, (is_true, second, message) in conditions.items()
        ]
    }
    if holds_quota:
        status["admission"] = {"podSetAssignments": [pod_set]}
    return {
        "metadata": {
            "ownerReferences": [{"name": name}],
            "creationTimestamp": "2026-01-01T00:00:00Z",
        },
        "spec": {"podSets": [pod_set | {"template": {"spec": pod}}], "priorityClassName": "medium"},
        "status": status,
    }


def tables(xpk, *workload_lists):
    """Returns what `xpk workload list` prints for each list of Workloads."""
    command = [xpk.with_name("python"), "-c", _RENDER]
    output = subprocess.check_output(command, input=json.dumps(workload_lists), text=True)
    return list(map(json.loads, output.splitlines()))
