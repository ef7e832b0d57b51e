"""Host memory that a GPU can write to while the host goes on.

torch pins about 2 GB a second, and no kernel can be launched meanwhile. Most of that time goes to page
faults. So threads fault the memory in, on huge pages, and only then ask CUDA to register it.
"""

import contextlib
import ctypes
import mmap
import os
import weakref
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch

from fp8guard.hooks.capture import capturing

_ALIGNMENT = 64
# Launches wait while a block is registered, and the work that is queued by then covers a short wait.
BLOCK_BYTES = 2**29
_WORTH_A_THREAD, _THREADS = 2**24, 4
_PORTABLE, _RELAXED = 1, 2  # CUDA's flag for memory that all devices use, and its mode of stream capture
_unused: list[tuple[mmap.mmap, int, torch.device]] = []  # blocks that have yet to be unpinned


def pack(sizes: Mapping[str, int]) -> list[tuple[int, dict[str, int]]]:
    """Divide tensors of these sizes among blocks. Returns each block's size, and the offsets in it."""
    blocks: list[tuple[int, dict[str, int]]] = []
    for name, size in sizes.items():
        used, offsets = blocks.pop() if blocks and blocks[-1][0] + size <= BLOCK_BYTES else (0, {})
        offsets[name] = used
        blocks.append((used + -(-max(size, 1) // _ALIGNMENT) * _ALIGNMENT, offsets))
    return blocks


def _ignore_graph_captures() -> None:
    """A call from this thread would otherwise spoil a CUDA graph that another thread is capturing."""
    with contextlib.suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(_RELAXED)))


def _map(size: int) -> mmap.mmap:
    area = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    # A fork, as for a data loader's worker, would copy all pinned pages at once.
    for advice in (mmap.MADV_HUGEPAGE, mmap.MADV_DONTFORK):
        with contextlib.suppress(OSError):
            area.madvise(advice)
    return area


def _unpin(area: mmap.mmap, address: int, device: torch.device, pid: int) -> None:
    """A garbage collection may call this during a graph's capture, which a wait would spoil."""
    _unused.append((area, address, device))
    while os.getpid() == pid and _unused and not capturing():
        area, address, device = _unused.pop()
        torch.cuda.synchronize(device)  # a copy may still be under way
        torch.cuda.cudart().cudaHostUnregister(address)
        del area  # only now may it be unmapped


def _pin(area: mmap.mmap, block: np.ndarray, device: torch.device) -> None:
    """Memory that CUDA refuses to register stays as it is, and the host then waits for each copy."""
    ctypes.memset(block.ctypes.data, 0, len(block))
    torch.cuda.set_device(device)  # a new thread would use the first GPU
    _ignore_graph_captures()
    error = torch.cuda.cudart().cudaHostRegister(block.ctypes.data, len(block), _PORTABLE)
    if not int(error):
        weakref.finalize(block, _unpin, area, block.ctypes.data, device, os.getpid()).atexit = False


def allocate(sources: Mapping[str, torch.Tensor]) -> tuple[dict[str, torch.Tensor], list[Future[None]]]:
    """A host tensor like each of these on a GPU, and the work that must finish before they are written."""
    made, work = {}, []
    # Never in the caller's thread, where an error of CUDA's would be reported by the next kernel.
    threads = ThreadPoolExecutor(_THREADS, "fp8guard-pin")
    for size, offsets in pack({name: source.nbytes for name, source in sources.items()}):
        area = _map(size)
        block = np.frombuffer(area, np.uint8)
        with contextlib.suppress(RuntimeError):  # an exiting Python starts no thread, so nothing is pinned
            work.append(threads.submit(_pin, area, block, sources[next(iter(offsets))].device))
        whole = torch.from_numpy(block)
        for name, offset in offsets.items():
            source = sources[name]
            made[name] = whole[offset : offset + source.nbytes].view(source.dtype).view(source.shape)
    threads.shutdown(wait=sum(source.nbytes for source in sources.values()) < _WORTH_A_THREAD)
    return made, work
