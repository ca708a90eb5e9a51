"""Keeps ggml's compute threads alive between steps, in a build that has no OpenMP to do so.

Without a pool, such a build starts and ends all its threads for every graph. Apple's compiler makes such builds.
"""

from ctypes import CFUNCTYPE, POINTER, Structure, c_bool, c_int, c_uint32, c_void_p
from functools import cache

import llama_cpp

from corral.llama import devices, library

_MAX_THREADS = 512


class _Params(Structure):
    """ggml's `ggml_threadpool_params`."""

    _fields_ = (
        ("cpumask", c_bool * _MAX_THREADS),
        ("n_threads", c_int),
        ("prio", c_int),
        ("poll", c_uint32),
        ("strict_cpu", c_bool),
        ("paused", c_bool),
    )


def attach(context: llama_cpp.llama_context_p, threads: int) -> None:
    """Have a context compute on the process's pool of this many threads, if this build needs one.

    Contexts share the pool, so they must all be used from one thread.
    """
    if threads > 1 and "OPENMP = 1" not in library.features():
        pool = _pool(min(threads, _MAX_THREADS))
        library.bind("llama_attach_threadpool", None, c_void_p, c_void_p, c_void_p)(context, pool, pool)


@cache
def _pool(threads: int) -> int:
    params = _Params()
    library.bind("ggml_threadpool_params_init", None, POINTER(_Params), c_int)(params, threads)
    address = devices.backend_function(devices.cpu_handle(), "ggml_threadpool_new")
    return int(CFUNCTYPE(c_void_p, POINTER(_Params))(address)(params))
