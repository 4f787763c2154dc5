"""The server under many clients, with mixed lengths, shared starts and random disconnects.

    python -m benchmarks.soak_server [--seconds 300] [--clients 32]

Each of ten rounds ends with the server idle. It exits with 1 if a request is lost, if a place or a
page is still held then, or if the host's or the device's memory grows in the second half.
"""

import argparse
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np

from anygemm.backends.vulkan.backend import VulkanBackend
from anygemm.llm import Model
from anygemm.runtime.internals import engine_of
from anygemm.server.serve import Server
from benchmarks.clients import Clients, body, generated, model_file
from benchmarks.scoreboard.run import INPUTS
from benchmarks.soak import MOST_GROWTH_BYTES, ROUNDS, resident_bytes

OPTIONS = ({}, {}, {"temperature": 0, "repeat_penalty": 1.1}, {"logprobs": 2})
EVENT_BYTES = 200  # about one token's


def client(clients, context, deadline, seed):
    """One request after another. Half begin like others, and a quarter are left."""
    rng, counts = np.random.default_rng(seed), Counter()
    while not counts or time.monotonic() < deadline:
        own, answer = (int((context // it) ** rng.random()) for it in (2, 8))
        shared = int(rng.choice([0, context // 16]))
        start = clients.text(np.random.default_rng(rng.integers(4)), shared)
        asked = body(rng, start + clients.text(rng, own), answer, **rng.choice(OPTIONS))
        if rng.integers(4):
            counts.update(answered=1, tokens=generated(clients.post(asked), shared + own, answer))
        else:
            clients.post(asked, patience=EVENT_BYTES * int(rng.integers(answer)))
            counts.update(left=1)
    return counts


def device_bytes(device):
    """This process's, by the driver's count; 0 on all but a discrete GPU's Vulkan."""
    with (engine := engine_of(device)):
        if engine.caps.kind != "discrete" or not isinstance(engine.backend, VulkanBackend):
            return 0
        used, _ = engine.backend._memory.budget()
        return used


def at_rest(service):
    """The bytes in use on the host and on the device, once every client has gone."""
    deadline, scheduler = time.monotonic() + 10, service.model.scheduler
    while time.monotonic() < deadline:
        time.sleep(0.05)  # a request whose client left at once may still be on its way
        scheduler.forget()
        if not (service.taken or scheduler.network.cache.pages_in_use):
            return resident_bytes(), device_bytes(service.model.device)
    pages = scheduler.network.cache.pages_in_use
    raise SystemExit(f"With no client, {service.taken} places and {pages} pages are held.")


def soak(server, listed, seconds, crowd):
    clients, model = Clients(urlsplit(server.url).port, listed), server.service.model
    counts, samples = Counter(), []
    with ThreadPoolExecutor(crowd) as threads:
        for turn in range(ROUNDS):
            each = partial(client, clients, model.context, time.monotonic() + seconds / ROUNDS)
            counts = sum(threads.map(each, [(turn, it) for it in range(crowd)]), counts)
            kept = model.scheduler.network.cache.pages_in_use
            samples.append(sample := at_rest(server.service))
            print(
                f"{counts['answered']:,} answers of {counts['tokens']:,} tokens, and "
                f"{counts['left']:,} left. All {kept} pages came back; {sample[0] >> 20} MiB "
                f"resident, {sample[1] >> 20} MiB on the device",
                flush=True,
            )
    growth = np.subtract(samples[-1], samples[ROUNDS // 2 - 1])
    print("The second half took {:+,} bytes on the host and {:+,} on the device.".format(*growth))
    if max(growth) > MOST_GROWTH_BYTES or server.service.model is not model:
        raise SystemExit("Failed: memory grew, or the device was lost.")
    print("Passed: no request was lost, and memory is flat.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--clients", type=int, default=32, help="half of them run at once")
    parser.add_argument("--inputs", type=Path, default=INPUTS, help="where the model is written")
    parser.add_argument("--tiny", action="store_true", help="small sizes, for a software driver")
    options = parser.parse_args()
    path, listed = model_file(options.inputs, options.tiny)
    server = Server(
        partial(Model, path, options.device, context=32 if options.tiny else 2048),
        path.stem,
        host="127.0.0.1",
        port=0,
        parallel=max(options.clients // 2, 1),
        queue=4 * options.clients,  # a client may be back before the server has seen it leave
        speculate="auto",
        api_key=None,
    )
    (thread := threading.Thread(target=server.run)).start()
    try:
        soak(server, listed, options.seconds, options.clients)
    finally:
        server.should_exit = True
        thread.join()


if __name__ == "__main__":
    main()
