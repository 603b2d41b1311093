"""A real Slurm of one node, on loopback, with all of its files in one folder."""

import contextlib
import getpass
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests import support

_CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
AuthInfo=socket={folder}/munge.sock
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
ReturnToService=2
KillWait=5
NodeName=localhost NodeAddr=127.0.0.1 NodeHostname={host} CPUs=4
PartitionName=debug Nodes=localhost Default=YES MaxTime=INFINITE State=UP
"""


def _program(name):
    path = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")
    support.need(path, "Debian's slurm-wlm and munge")
    return path


@contextlib.contextmanager
def cluster():
    """Starts the cluster, and yields the environment variables that point commands at it."""
    host = socket.gethostname().partition(".")[0]
    # The daemons listen on the address of the host's name.
    if not socket.gethostbyname(host).startswith("127."):
        pytest.skip(f"{host} is not a name for loopback")
    with tempfile.TemporaryDirectory() as name:  # Short, since it holds a socket.
        folder, ports = Path(name), (support.free_port(), support.free_port())
        for part in ("state", "spool"):
            (folder / part).mkdir()
        text = _CONFIGURATION.format(host=host, ports=ports, user=getpass.getuser(), folder=folder)
        env = {"SLURM_CONF": str(support.write(folder / "slurm.conf", text))}
        subprocess.run([_program("mungekey"), "-c", "-k", folder / "munge.key"], check=True)
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        munge = [_program("munged"), "-F", "--force", f"--socket={folder}/munge.sock", *files]
        daemons = [[_program("slurmctld"), "-D", "-c"], [_program("slurmd"), "-D", "-Nlocalhost"]]

        def is_idle():
            sinfo = subprocess.run(["sinfo", "-ho%T"], env=os.environ | env, capture_output=True)
            return sinfo.stdout.strip() == b"idle"

        with support.Processes([munge]) as authenticator:
            authenticator.wait_until((folder / "munge.sock").exists)
            with support.Processes(daemons, [env] * 2) as slurm:
                slurm.wait_until(is_idle)
                yield env
