"""The helper that the tests of parallel training rest on."""

import os
import socket
import time

import pytest

from tests.support.ranks import run_ranks


def take_the_port(rank):
    socket.create_server((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))


def test_no_other_socket_can_take_the_port_before_the_ranks_meet():
    with pytest.raises(AssertionError, match="Address already in use"):
        run_ranks(take_the_port, 1)


def fail_while_the_other_waits(rank):
    if rank == 0:
        raise RuntimeError("the cause")
    time.sleep(1000)


def test_a_failure_is_reported_with_its_cause_while_other_ranks_still_wait():
    with pytest.raises(AssertionError, match="RuntimeError: the cause"):
        run_ranks(fail_while_the_other_waits, 2, grace_seconds=0)
