"""NIXL's side of the transfer rows: one prepared WRITE of scattered pages, with a notification, over and over.

usage: nixl_pages.py SIZE PAGES ROUNDS. It prints one JSON object. UCX_TLS chooses the transport.
"""

import json
import multiprocessing
import os
import sys
import time

import numpy as np
from nixl_cu12 import nixl_agent, nixl_agent_config

SIZE, PAGES, ROUNDS = map(int, sys.argv[1:])
WARM_UP = -(-ROUNDS // 10)


def open_end(name, seed):
    """An agent on a core of its own, its memory, and half of that as scattered pages."""
    cpus = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cpus[seed % len(cpus)]})
    # Each end polls, so a progress thread would only compete with it.
    agent = nixl_agent(name, nixl_agent_config(enable_prog_thread=False))
    memory = np.full(2 * PAGES * SIZE, seed, np.uint8)
    agent.register_memory([(memory.ctypes.data, memory.size, 0, "")], "DRAM")
    places = np.random.default_rng(seed).permutation(2 * PAGES)[:PAGES]
    return agent, memory, [(memory.ctypes.data + int(place) * SIZE, SIZE, 0) for place in places]


def lend(pipe):
    agent, memory, pages = open_end("lender", 2)
    pipe.send((agent.get_agent_metadata(), pages))
    notified = 0
    while notified < WARM_UP + ROUNDS:
        notified += sum(map(len, agent.get_new_notifs().values()))
    pipe.send(int(np.count_nonzero(memory == 1)))
    while not pipe.poll():
        agent.get_new_notifs()


def main():
    pipe, theirs = multiprocessing.Pipe()
    lender = multiprocessing.Process(target=lend, args=(theirs,), daemon=True)
    lender.start()
    agent, _memory, pages = open_end("initiator", 1)
    metadata, places = pipe.recv()
    lists = [agent.get_xfer_descs(side, "DRAM") for side in (pages, places)]
    transfer = agent.initialize_xfer("WRITE", *lists, agent.add_remote_agent(metadata), b"done")
    for serial in range(WARM_UP + ROUNDS):
        if serial == WARM_UP:
            start = time.perf_counter()
        state = agent.transfer(transfer)
        while state == "PROC":
            state = agent.check_xfer_state(transfer)
        assert state == "DONE", state
    rate = ROUNDS * PAGES / (time.perf_counter() - start)
    while not pipe.poll():
        agent.get_new_notifs()
    assert pipe.recv() == PAGES * SIZE, "some pages did not arrive"
    print(json.dumps({"msg_rate_mpps": rate / 1e6, "bw_mib_s": rate * SIZE / (1 << 20)}), flush=True)
    lender.kill()
    # Its teardown would wait for the lender.
    os._exit(0)


main()
