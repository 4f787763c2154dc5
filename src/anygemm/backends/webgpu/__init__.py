"""The WebGPU back end, on the native library of `wgpu`. Importing it does not import `wgpu`."""

from functools import partial

from anygemm.backends.base import Adapter

__all__ = ["adapters"]


def adapters(*, baseline: bool = False) -> list[Adapter]:
    """The usable devices, without opening any.

    With `baseline` they have only what WebGPU guarantees: default limits and no optional feature.
    """
    from anygemm.backends.webgpu.backend import WebGpuBackend
    from anygemm.backends.webgpu.offers import offers

    return [
        Adapter(f"webgpu:{number}", offer.caps, partial(WebGpuBackend, offer))
        for number, offer in enumerate(offers(baseline))
    ]
