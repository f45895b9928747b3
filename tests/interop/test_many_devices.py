"""JAX fixes its devices when it starts, so these tests run scripts in new processes."""

import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

import jtransforms as jt


def run_together(*argument_lists, script="sharded.py"):
    env = os.environ | {"PYTHONPATH": str(Path(jt.__file__).parent.parent)}
    options = {"env": env, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with contextlib.ExitStack() as stack:
        processes = []
        for arguments in argument_lists:
            process = subprocess.Popen(
                [sys.executable, Path(__file__).with_name(script), *arguments], **options
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        for process in processes:
            output, _ = process.communicate(timeout=600)
            assert process.returncode == 0, output


def test_placement_is_pytorchs():
    run_together([], script="placed.py")


def test_a_batch_stays_sharded_over_four_devices():
    run_together([])


def test_a_batch_stays_sharded_over_two_processes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    run_together([address, "0"], [address, "1"])
