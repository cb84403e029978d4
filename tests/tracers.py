"""Ways to run an op inside each framework's tracer, with every array of the call as an input of the trace."""

import jax
import mlx.core as mx
import ndonnx
import paddle
import torch
from torch.export import Dim

import unifops
import unifops_onnx
import unifops_torch
from unifops.symbolic import map_leaves
from unifops_conformance.trial import Trial

# The axes that a trace leaves unknown, by argument.
DYNAMIC = {"x": (0, 1), "q": (0, 1), "k": (0, 1), "v": (0, 1), "beta": (0, 1), "log_decay": (0, 1), "decay": (0, 1)}
DYNAMIC |= {"mask": (0, 1), "key_mask": (0, 1), "lengths": (0,), "cu_seqlens": (0,), "state": (0,), "cache": (0, 2)}
DYNAMIC |= {"attn_mask": (2, 3)}


def under_jit(function, arrays, shapes):
    return jax.jit(function)(*arrays)


def under_compile(function, arrays, shapes):
    return mx.compile(function)(*arrays)


def as_onnx_model(function, arrays, shapes):
    inputs = {f"in{at}": ndonnx.argument(shape=shapes[at], dtype=each.dtype) for at, each in enumerate(arrays)}
    session = unifops_onnx.session(lambda **named: function(*named.values()), inputs)
    return map(
        ndonnx.asarray, session.run(None, dict(zip(inputs, (each.unwrap_numpy() for each in arrays), strict=True)))
    )


def as_static_program(function, arrays, shapes):
    specs = [paddle.static.InputSpec(list(shape), each.dtype) for shape, each in zip(shapes, arrays, strict=True)]
    opaque = paddle.jit.marker.unified(function)

    def program(inputs):
        return opaque(*inputs)

    return paddle.jit.to_static(program, input_spec=[specs], full_graph=True)(arrays)


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, arrays):
        return self.function(*arrays)


def exported(function, arrays, shapes):
    """torch fixes an axis whose example has fewer than two elements."""

    def free(size, example):
        return Dim.AUTO(max=2 * example + 3) if size is None and example > 1 else Dim.STATIC

    dims = [[*map(free, shape, each.shape)] for shape, each in zip(shapes, arrays, strict=True)]
    return torch.export.export(Calling(function), (arrays,), dynamic_shapes=(dims,))


def as_exported_program(function, arrays, shapes):
    arrays = [each.clone() for each in arrays]  # export takes a tensor that is given twice to be one input
    return exported(function, arrays, shapes).module()(arrays)


def as_exported_onnx(function, arrays, shapes):
    arrays = [each.clone() for each in arrays]
    dims = [[Dim.AUTO if size is None else Dim.STATIC for size in shape] for shape in shapes]
    return torch.onnx.export(Calling(function).eval(), (arrays,), dynamic_shapes=(dims,), verbose=False)(arrays)


def in_executorch(function, arrays, shapes):
    arrays = [each.clone(memory_format=torch.contiguous_format) for each in arrays]
    program = exported(function, arrays, shapes)
    results = loaded(unifops_torch.to_executorch(program))(*arrays)
    dtypes = [each.meta["val"].dtype for each in program.graph.output_node().args[0]]
    return [each.view(dtype) for each, dtype in zip(results, dtypes, strict=True)]


def loaded(lowered):
    """A function of a lowered program's inputs, which gives its outputs in a flat list."""
    from executorch.runtime import Runtime

    program = Runtime.get().load_program(lowered.buffer)
    method = program.load_method("forward")

    def run(*inputs, keep_alive=program):
        leaves = torch.utils._pytree.tree_leaves(inputs)
        return method.execute([x.view(torch.uint8) if "float8" in str(getattr(x, "dtype", "")) else x for x in leaves])

    return run


TRACERS = {"jax": under_jit, "mlx": under_compile, "onnx": as_onnx_model, "paddle": as_static_program}


def traced(op, framework, tracer=None):
    def call(**arguments):
        arrays, shapes, form = [], [], []

        def is_array(leaf):
            return framework.owns(type(leaf))

        for name, value in arguments.items():
            for leaf in filter(is_array, value if isinstance(value, tuple) else [value]):
                arrays.append(leaf)
                shapes.append(tuple(None if at in DYNAMIC.get(name, ()) else n for at, n in enumerate(leaf.shape)))

        def function(*inputs):
            remaining, outputs = iter(inputs), []
            result = op(**map_leaves(lambda leaf: next(remaining) if is_array(leaf) else leaf, arguments))
            form[:] = [map_leaves(lambda leaf: None if leaf is None else outputs.append(leaf) or ..., result)]
            return outputs

        results = iter((tracer or TRACERS[framework.name])(function, arrays, shapes))
        return map_leaves(lambda leaf: None if leaf is None else next(results), form[0])

    return call


def run_traced(monkeypatch, checks, tracer=None):
    """Conformance results with each op traced. Values cannot be refused there, so cases do not ask for that."""
    monkeypatch.setattr(Trial, "expect_refusal", lambda *args, **kwargs: None)
    for op in (*unifops.OPS, "pack_ue8m0", "unpack_ue8m0"):
        monkeypatch.setattr(unifops, op, traced(getattr(unifops, op), checks[0].subject.framework, tracer))
    return [check.run() for check in checks]
