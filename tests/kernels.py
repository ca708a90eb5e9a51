"""Runs attention and matrix products through ggml, with Corral's kernels or with ggml's own."""

import ctypes
from contextlib import contextmanager
from ctypes import c_int, c_size_t, c_void_p
from dataclasses import dataclass, replace

import gguf
import numpy as np

from corral.config.model import Settings
from corral.llama import devices, ggml, library
from corral.llama.context import Context
from corral.llama.library import bind
from corral.llama.model import Model
from corral.llama.params import ContextSize

F16, Q8_0, Q4_0 = (gguf.GGMLQuantizationType[name] for name in ("F16", "Q8_0", "Q4_0"))
# The size of a key and of a value. In the last, which is latent attention's, the values are part of the keys.
HEAD_SIZES = [(64, 64), (80, 80), (96, 96), (128, 128), (192, 128), (256, 256), (576, 512)]


@dataclass
class Attention:
    """The arguments of one node, laid out as libllama lays them out."""

    queries: np.ndarray
    """By slice, token, head and dimension."""
    keys: np.ndarray
    """By cell, KV head and dimension, as are the values."""
    values: np.ndarray | int
    """A number means that many of the keys' first dimensions, as in latent attention."""
    mask: np.ndarray | None = None
    """By slice, token and column."""
    cells: np.ndarray | None = None
    """By slice and column."""
    sinks: np.ndarray | None = None
    key_type: gguf.GGMLQuantizationType = F16
    value_type: gguf.GGMLQuantizationType = F16
    soft_cap: float = 0
    max_bias: float = 0

    @property
    def scale(self):
        return self.queries.shape[-1] ** -0.5

    def in_float64(self):
        """Return the exact result for the keys and values as they are stored, by slice, token, head and dimension."""

        def stored(array, kind):
            return gguf.dequantize(gguf.quantize(array, kind), kind).astype(np.float64)

        keys = stored(self.keys, self.key_type)
        values = (
            keys[..., : self.values] if isinstance(self.values, int) else stored(self.values, self.value_type)
        )
        slices, tokens, heads, _ = self.queries.shape
        results = []
        for index in range(slices):
            cells = np.arange(len(keys)) if self.cells is None else self.cells[index]
            queries = (
                self.queries[index].reshape(tokens, keys.shape[1], -1, keys.shape[2]).transpose(1, 2, 0, 3)
            )
            scores = queries @ keys[cells].transpose(1, 2, 0)[:, None] * self.scale
            if self.soft_cap:
                scores = self.soft_cap * np.tanh(scores / self.soft_cap)
            if self.mask is not None:
                scores += np.where(cells < 0, -np.inf, self.mask[index].astype(np.float16))
            sinks = -np.inf if self.sinks is None else self.sinks.reshape(*scores.shape[:2], 1, 1)
            top = np.maximum(scores.max(-1, keepdims=True), np.maximum(sinks, -1e30))
            weights = np.exp(scores - top)
            weights /= np.maximum(weights.sum(-1, keepdims=True) + np.exp(sinks - top), 1e-300)
            result = weights @ values[cells].transpose(1, 0, 2)[:, None]
            results.append(result.reshape(heads, tokens, -1).transpose(1, 0, 2))
        return np.stack(results)

    def compute(self, hook=None, threads=1):
        with graph([self], hook, threads) as run:
            return run()[0].copy()


def random_attention(seed):
    """Make sequences that share some of a prefix, scatter their cells, and choose a mask and a kind of model."""
    rng = np.random.default_rng(seed)

    def choice(*options):
        return options[rng.integers(len(options))]

    def normal(*shape):
        return rng.standard_normal(shape, np.float32)

    key_size, value_size = choice(*HEAD_SIZES)
    kv_heads, group = (1, choice(4, 16)) if key_size == 576 else (choice(1, 2, 3), choice(1, 2, 3, 4, 7))
    slices, tokens = choice((1, 1), (1, 2), (1, 5), (1, 17), (1, 70), (3, 1), (8, 1), (2, 6))
    shared = choice(0, 3, 256, rng.integers(700))
    own = rng.integers(tokens, tokens + choice(1, 40, 300), size=slices)
    owners = np.concatenate([np.full(shared, -1), rng.permutation(np.repeat(np.arange(slices), own))])
    cells = np.full((slices, shared + own.max() + choice(0, 9)), -1)
    mask = np.full((slices, tokens, cells.shape[1]), -np.inf, np.float32)
    kind, window = choice("causal", "causal", "window", "ring", "sparse", "biased"), choice(5, 128, 300)
    for index in range(slices):
        seen = np.flatnonzero((owners == -1) | (owners == index))
        positions = np.roll(np.arange(len(seen)), rng.integers(len(seen)) if kind == "ring" else 0)
        distance = np.arange(len(seen) - tokens, len(seen))[:, None] - positions
        visible = (distance >= 0) & (distance < (window if kind in ("window", "ring") else np.inf))
        if kind == "sparse":
            visible &= rng.random(visible.shape) < choice(0.01, 0.5, 0.97)
        cells[index, : len(seen)] = rng.permutation(seen) if kind == "biased" else seen
        mask[index, :, : len(seen)] = np.where(
            visible, normal(*visible.shape) if kind == "biased" else 0, -np.inf
        )
    types = [F16, Q8_0, Q4_0] if key_size % 32 == 0 else [F16]
    case = Attention(
        queries=normal(slices, tokens, kv_heads * group, key_size) * choice(1, 1, 8),
        keys=normal(len(owners), kv_heads, key_size),
        values=value_size if key_size == 576 else normal(len(owners), kv_heads, value_size),
        mask=mask,
        cells=cells,
        sinks=choice(None, None, normal(kv_heads * group) * 4),
        key_type=choice(*types),
        value_type=choice(*types),
        soft_cap=choice(0, 0, 5, 50),
    )
    if slices == 1 and choice(True, False, False):  # An encoder has no list of cells, and may have no mask.
        case = replace(case, cells=None, mask=choice(None, mask[..., : len(owners)]))
    return case


@contextmanager
def graph(layers, hook=None, threads=1):
    """Yield a function that computes these nodes and returns their results. They all use the first one's mask."""
    with ggml.Tensors() as tensors:
        first = layers[0]
        mask = (
            None if first.mask is None else _filled(tensors, first.mask[:, None].astype(np.float16), ggml.F16)
        )
        cells = None if first.cells is None else _filled(tensors, first.cells.astype(np.int32), ggml.I32)
        nodes = [_node(tensors, layer, mask, cells) for layer in layers]
        with _runner(tensors, nodes, hook, threads) as run:
            yield lambda: [result.reshape(*first.queries.shape[:3], -1) for result in run()]


def multiply(weights, inputs, hook=None, threads=1, kind=Q8_0):
    """Return `inputs @ weights.T`, with the weights stored in this type."""
    with ggml.Tensors() as tensors:
        node = tensors.product(_filled(tensors, weights, kind), _filled(tensors, inputs, ggml.F32))
        with _runner(tensors, [node], hook, threads) as run:
            return run()[0].reshape(*inputs.shape[:-1], -1).copy()


def logits_of(path, chunks, tokens=None, **settings):
    """Decode tokens in chunks of these sizes. Return every token's logits, and how often our kernels ran."""
    model = Model(path, Settings(**settings))
    context = Context(model, ContextSize(cells=512, sequences=1, batch_tokens=256, outputs=256, threads=1))
    tokens, rows = (
        tokens or np.random.default_rng(0).integers(model.vocab.size, size=sum(chunks)).tolist(),
        [],
    )
    for size in chunks:
        context.add(0, len(rows), tokens[len(rows) : len(rows) + size], outputs=size)
        rows += list(context.decode().copy())
    calls = context.hook.calls if context.hook else 0
    model.close()
    return np.array(rows), calls


@contextmanager
def _runner(tensors, nodes, hook, threads):
    library.start()
    backend = bind("ggml_backend_dev_init", c_void_p, c_void_p, c_void_p)(devices.cpu_handle(), None)
    set_threads = devices.backend_function(devices.cpu_handle(), "ggml_backend_set_n_threads")
    ctypes.CFUNCTYPE(None, c_void_p, c_int)(set_threads)(backend, threads)
    tensors.allocate()
    handle = bind("ggml_new_graph", c_void_p, c_void_p)(tensors.handle)
    for node in nodes:
        bind("ggml_build_forward_expand", None, c_void_p, c_void_p)(handle, node)
    results = [_bytes_of(node).view(np.float32) for node in nodes]
    compute = bind("ggml_backend_graph_compute", c_int, c_void_p, c_void_p)

    def run():
        for node in nodes if hook else ():
            hook.callback(node, True, hook.state)
        assert compute(backend, handle) == 0
        return results

    yield run
    bind("ggml_backend_free", None, c_void_p)(backend)


def _node(tensors, layer, mask, cells):
    def heads_outside(tensor):
        return bind("ggml_permute", c_void_p, c_void_p, c_void_p, *[c_int] * 4)(
            tensors.handle, tensor, 0, 2, 1, 3
        )

    keys = _filled(tensors, layer.keys, layer.key_type)
    if isinstance(layer.values, int):
        count, heads, size = layer.keys.shape
        stride = ggml.row_bytes(layer.key_type, size)
        view = bind("ggml_view_3d", c_void_p, c_void_p, c_void_p, *[c_size_t] * 6)
        values = view(tensors.handle, keys, layer.values, heads, count, stride, stride * heads, 0)
    else:
        values = _filled(tensors, layer.values, layer.value_type)
    queries = _filled(tensors, layer.queries, ggml.F32)
    sinks = None if layer.sinks is None else _filled(tensors, layer.sinks, ggml.F32)
    sources = [*map(heads_outside, (queries, keys, values)), mask, sinks, cells]
    return tensors.attention(sources, layer.scale, layer.max_bias, layer.soft_cap)


def _filled(tensors, array, kind):
    tensor = tensors.new(kind, array.shape[::-1])
    tensors.allocate()
    stored = array if kind == ggml.I32 else gguf.quantize(array, gguf.GGMLQuantizationType(kind))
    _bytes_of(tensor)[:] = np.ascontiguousarray(stored).view(np.uint8).ravel()
    return tensor


def _bytes_of(tensor):
    size = bind("ggml_nbytes", c_size_t, c_void_p)(tensor)
    return np.frombuffer((ctypes.c_uint8 * size).from_address(ggml.data_address(tensor)), np.uint8)
