"""Captured functions beside threads, forks and Ctrl-C."""

import os
import signal
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import rlrs
from rlrs.envs import ExplorationType, exploration_type, set_exploration_type
from tests.capture.twins import close, data, network, snapshot


def train(seed, wrap, steps=150):
    net = network()
    generator = torch.Generator().manual_seed(seed)
    for parameter in net.parameters():
        nn.init.normal_(parameter, std=0.3, generator=generator)
    optimizer = torch.optim.Adam(net.parameters(), 1e-3, eps=1e-4)

    @wrap
    def update(x):
        optimizer.zero_grad()
        (net(x) - torch.randn(6, 2, generator=generator)).square().mean().backward()
        optimizer.step()

    for i in range(steps):
        update(data(i))
    return snapshot(net), update


@pytest.fixture
def switching():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def test_two_threads_train_their_own_networks(switching):
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(train, (1, 2), [rlrs.capture(strict=True)] * 2, (400, 400)))
    for seed, (weights, update) in enumerate(results, 1):
        close(weights, train(seed, lambda each: each, 400)[0])
        assert update.report().replays > 0


def test_two_threads_call_one_function_each_in_its_own_mode(switching):
    net = nn.Sequential(nn.Linear(4, 300), nn.Tanh(), nn.Linear(300, 300)).requires_grad_(False)

    def plain(x):
        return net(x) + (exploration_type() is ExplorationType.RANDOM)

    shared = rlrs.capture(plain, strict=True)

    def call(mode, first):
        with set_exploration_type(mode, thread_local=True):
            results = [shared(data(i, 64)) for i in range(first, first + 400)]
            close(results, [plain(data(i, 64)) for i in range(first, first + 400)])

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(call, (ExplorationType.RANDOM, ExplorationType.DETERMINISTIC), (0, 1000)))
    assert shared.report().replays > 300


PRELUDE = """
import os, sys, numpy as np, torch, rlrs
weight = torch.eye(256)

@rlrs.capture(strict=True)
def work(x):
    return x @ weight

def check(calls):
    # torch's own threads do not survive a fork, so nothing here uses them.
    for i in range(calls):
        x = torch.from_numpy(np.full((256, 256), i + os.getpid() % 100, np.float32))
        assert (work(x).numpy() == x.numpy()).all()
"""


def start(script):
    arguments = [sys.executable, "-c", PRELUDE + textwrap.dedent(script)]
    return subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_a_forked_child_goes_on_replaying_with_threads_of_its_own():
    process = start("""
        torch.set_num_threads(2)
        check(70)
        if not (child := os.fork()):
            before = work.report().replays
            check(20)
            os._exit(work.report().replays - before)
        check(20)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """)
    assert process.communicate(timeout=120)[0] == "20\n"


@pytest.mark.parametrize("during", ["replays", "a recording"])
def test_ctrl_c_is_a_keyboard_interrupt_after_which_calls_go_on(during):
    process = start(f"""
        @rlrs.capture
        def endless(x):
            print("ready", flush=True)
            while True:
                x = x.neg()

        try:
            if {during == "a recording"}:
                endless(torch.ones(1))
            check(20)
            print("ready", flush=True)
            check(10**9)
        except KeyboardInterrupt:
            before = work.report().replays
            check(20)
            print(work.report().replays - before >= 15, sys.gettrace(), sys.getprofile())
    """)
    assert process.stdout.readline() == "ready\n"
    os.kill(process.pid, signal.SIGINT)
    assert process.communicate(timeout=60) == ("True None None\n", "")
