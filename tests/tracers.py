"""Ways to run an op inside each framework's tracer, with every array of the call as an input of the trace."""

import jax
import mlx.core as mx
import ndonnx
import paddle

import unifops
import unifops_onnx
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


TRACERS = {"jax": under_jit, "mlx": under_compile, "onnx": as_onnx_model, "paddle": as_static_program}


def traced(op, framework):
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

        results = iter(TRACERS[framework.name](function, arrays, shapes))
        return map_leaves(lambda leaf: None if leaf is None else next(results), form[0])

    return call


def run_traced(monkeypatch, checks):
    """Conformance results with each op traced. Values cannot be refused there, so cases do not ask for that."""
    monkeypatch.setattr(Trial, "expect_refusal", lambda *args, **kwargs: None)
    for op in (*unifops.OPS, "pack_ue8m0", "unpack_ue8m0"):
        monkeypatch.setattr(unifops, op, traced(getattr(unifops, op), checks[0].subject.framework))
    return [check.run() for check in checks]
