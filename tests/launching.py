"""Starts two processes on 127.0.0.1, with a time limit. They see no GPU unless `cuda` is set."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

CAN_SHARD = torch.__version__ >= "2.13"
WHY_NOT_SHARDED = "safetrain refuses sharded models on this torch"
needs_sharding = pytest.mark.skipif(not CAN_SHARD, reason=WHY_NOT_SHARDED)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def launch(*arguments, launcher="torchrun", seconds=240, cuda=False):
    if launcher == "torchrun":
        prefix = [
            "torch.distributed.run",
            "--nproc-per-node=2",
            "--master-addr=127.0.0.1",
            "--master-port",
            free_port(),
        ]
    elif launcher == "accelerate with a config":
        prefix = ["accelerate.commands.launch", "--main_process_ip=127.0.0.1", "--main_process_port", free_port()]
    else:
        prefix = ["accelerate.commands.launch", "--multi_gpu", "--num_processes=2", "--main_process_ip=127.0.0.1"]
        prefix += [
            "--main_process_port",
            free_port(),
            "--num_machines=1",
            "--mixed_precision=no",
            "--dynamo_backend=no",
        ]
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    with subprocess.Popen(
        [sys.executable, "-m", *prefix, *map(str, arguments)],
        cwd=Path(__file__).parents[1],
        env=os.environ | loopback | ({} if cuda else {"CUDA_VISIBLE_DEVICES": ""}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            output = process.communicate(timeout=seconds)[0]
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGTERM)
            raise AssertionError(f"The job hung:\n{process.communicate()[0]}") from None
    return process.returncode, output
