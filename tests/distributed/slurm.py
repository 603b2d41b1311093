"""A real Slurm of one or more nodes, on loopback, with all of its files in one folder."""

import contextlib
import getpass
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests import support

_CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={port}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
AuthInfo=socket={folder}/munge.sock
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
ReturnToService=2
KillWait=5
SchedulerParameters=batch_sched_delay=0,sched_interval=1
{nodes}
PartitionName=debug Nodes=ALL Default=YES MaxTime=INFINITE State=UP
PartitionName=other Nodes=ALL MaxTime=INFINITE State=UP
{settings}
"""
# As on many clusters, a node's name is not a host name.
_NODE = "NodeName={name} NodeAddr=127.0.0.1 NodeHostname={host} Port={port} CPUs=4"


def _program(name):
    path = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")
    support.need(path, "Debian's slurm-wlm and munge")
    return path


@contextlib.contextmanager
def cluster(*settings, nodes=1):
    """Starts the cluster, and yields the environment variables that point commands at it.

    `settings` are further lines for slurm.conf.
    """
    host = socket.gethostname().partition(".")[0]
    # The daemons listen on the address of the host's name.
    if not socket.gethostbyname(host).startswith("127."):
        pytest.skip(f"{host} is not a name for loopback")
    with tempfile.TemporaryDirectory() as name:  # Short, since it holds a socket.
        folder, names = Path(name), [f"node{number}" for number in range(nodes)]
        for part in ("state", *(f"spool-{name}" for name in names)):
            (folder / part).mkdir()
        node_lines = (_NODE.format(name=n, host=host, port=support.free_port()) for n in names)
        text = _CONFIGURATION.format(
            host=host,
            port=support.free_port(),
            user=getpass.getuser(),
            folder=folder,
            nodes="\n".join(node_lines),
            settings="\n".join(settings),
        )
        env = {"SLURM_CONF": str(support.write(folder / "slurm.conf", text))}
        subprocess.run([_program("mungekey"), "-c", "-k", folder / "munge.key"], check=True)
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        munge = [_program("munged"), "-F", "--force", f"--socket={folder}/munge.sock", *files]
        daemons = [[_program("slurmctld"), "-D", "-c"]]
        daemons += [[_program("slurmd"), "-D", f"-N{name}"] for name in names]

        def is_idle():
            sinfo = subprocess.run(["sinfo", "-ho%T"], env=os.environ | env, capture_output=True)
            return set(sinfo.stdout.split()) == {b"idle"}

        with support.Processes([munge]) as authenticator:
            authenticator.wait_until((folder / "munge.sock").exists)
            with support.Processes(daemons, [env] * len(daemons)) as slurm:
                slurm.wait_until(is_idle)
                try:
                    yield env
                finally:  # A job's processes are no children of the daemons, and would stay.
                    _cancel_all(os.environ | env)


def _cancel_all(variables):
    env = {k: v for k, v in variables.items() if not k.startswith(("SQUEUE_", "SCANCEL_"))}
    subprocess.run(["scancel", f"--user={getpass.getuser()}"], env=env, check=True)
    support.wait_until(lambda: not subprocess.check_output(["squeue", "--noheader"], env=env))


def ask(*command):
    """Runs one of Slurm's commands, and returns what it prints."""
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


@contextlib.contextmanager
def frozen_controller():
    """Suspends slurmctld, so that requests time out and are served only afterwards."""
    pid = int(Path(os.environ["SLURM_CONF"]).with_name("slurmctld.pid").read_text())
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)
