"""From an operation's record to primitives that all of JAX's transformations can take.

An operation has two kernels, for its forward and its backward pass, and a *definition* in JAX's own operations.

| Primitive | Runs | Its derivative | Its transpose |
|---|---|---|---|
| forward | The forward kernel | tangent | |
| tangent | The definition's derivative | From the definition | backward |
| backward | The backward kernel | From the definition | tangent |

So `jax.grad`, which transposes the tangent, meets only the kernels. The operands of the last two primitives are the
operation's arrays, then the results that the backward kernel reads, and then the tangents or the cotangents.
"""

import dataclasses
import functools
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from hotloop.kernels.core import dtypes
from hotloop.kernels.core.checks import Shape
from hotloop.kernels.ops.records import Record

from .. import formulas
from ..buffers import spread, write_results
from . import ffi

Flags = tuple[bool, ...]  # one for each of a call's arrays
_operations: dict[str, "Operation"] = {}


@dataclasses.dataclass(frozen=True, eq=False)
class Operation:
    name: str
    record: Record
    definition: Callable[..., Sequence[Any]]  # from the forward function's arguments to the differentiable results
    # The arrays and results that have a batch axis, and where. `vmap` makes its axis a part of that.
    batch_axes: Mapping[str, int] = dataclasses.field(default_factory=dict)
    # Where `vmap` cannot do so, it maps the definition, which must then run on the kernels; or else it loops.
    maps_definition: bool = False
    # From an array's name and number of axes to the order in which the kernels take those.
    order: Callable[[str, int], Shape] = lambda name, ndim: tuple(range(ndim))

    def __post_init__(self) -> None:
        _operations[self.name] = self


def _chosen(values: Iterable[Any], flags: Iterable[bool]) -> list[Any]:
    return [value for value, flag in zip(values, flags, strict=True) if flag]


class Call(NamedTuple):
    """All of a call but its arrays, in a form that JAX can hash and that JSON can hold."""

    name: str
    names: Sequence[str]  # of the arrays; each of an epilogue's operands is named "operands"
    options: str  # as JSON, with None for each array that is absent
    saved: Sequence[str]  # the results that the backward kernel reads

    @property
    def operation(self) -> Operation:
        return _operations[self.name]

    def named(self, arrays: Sequence[Any]) -> dict[str, Any]:
        named = dict(zip(self.names, arrays, strict=True))
        if "operands" in named:
            named["operands"] = tuple(_chosen(arrays, [name == "operands" for name in self.names]))
        return named

    def parts(self, operands: Sequence[Any]) -> tuple[Sequence[Any], ...]:
        """The operands of a derivative's primitive: the arrays, the saved results, and the tangents or cotangents."""
        first, second = len(self.names), len(self.names) + len(self.saved)
        return operands[:first], operands[first:second], operands[second:]

    def defined(self, *arrays: Any) -> list[Any]:
        """The definition's results. Like the kernels, it works in float32 on 16-bit arrays."""
        dtype = arrays[0].dtype
        wide = [array.astype(dtypes.widened(dtype)) if array.dtype == dtype else array for array in arrays]
        return [y.astype(dtype) for y in self.operation.definition(**json.loads(self.options), **self.named(wide))]

    def has_batch_axes(self, flags: Iterable[bool]) -> bool:
        """Whether each of these arrays has a batch axis."""
        return all(name in self.operation.batch_axes for name in _chosen(self.names, flags))


def _varying(function: Callable[..., Any], arrays: Sequence[Any], flags: Flags) -> Callable[..., Any]:
    """`function` as a function of some of its arrays, with the others fixed."""

    def of_some(*some: Any) -> Any:
        pairs = zip(spread(some, flags), arrays, strict=True)
        return function(*[fixed if given is None else given for given, fixed in pairs])

    return of_some


# The kernels.


def _arranged(call: Call, names: Iterable[str], views: Iterable[Any]) -> list[Any]:
    order = call.operation.order
    return [None if v is None else v.transpose(order(name, v.ndim)) for name, v in zip(names, views, strict=True)]


def _kernel_arguments(call: Call, arrays: Sequence[Any], training: bool) -> dict[str, Any]:
    options = json.loads(call.options) | ({"training": training} if call.operation.record.takes("training") else {})
    options |= {name: formulas.named(options[name]) for name in ("activation", "formula") if name in options}
    return options | call.named(_arranged(call, call.names, arrays))


def _forward_steps(arrays: Sequence[Any], results: Sequence[Any], call: Any, training: bool) -> None:
    record = (call := Call(*call)).operation.record
    write_results(record, _arranged(call, record.all_results, results), _kernel_arguments(call, arrays, training))


def _backward_steps(operands: Sequence[Any], gradients: Sequence[Any], call: Any, flags: Flags) -> None:
    record = (call := Call(*call)).operation.record
    arrays, saved, cotangents = call.parts(operands)
    results = dict(zip(call.saved, _arranged(call, call.saved, saved), strict=True))
    outs = record.operands_in(call.named(_arranged(call, call.names, spread(gradients, flags))))
    arguments, upstream = _kernel_arguments(call, arrays, True), _arranged(call, record.results, cotangents)
    record.gradients(arguments, results, upstream, needs=[out is not None for out in outs], out=outs)


def _result_shapes(call: Call, arrays: Sequence[Any], training: bool) -> list[jax.ShapeDtypeStruct]:
    """The shapes of all of the forward kernel's results, by-products included."""
    record, order, dtype = call.operation.record, call.operation.order, arrays[0].dtype
    stand_ins = [np.broadcast_to(np.zeros((), array.dtype), array.shape) for array in arrays]
    shapes = record.result_shapes(_kernel_arguments(call, stand_ins, training))
    return [
        jax.ShapeDtypeStruct(
            [shape[axis] for axis in np.argsort(order(name, len(shape)))],
            dtypes.in_numpy(record.result_dtype(name, dtype)),
        )
        for name, shape in zip(record.all_results, shapes, strict=True)
    ]


def _run_forward(*arrays: Any, call: Call, training: bool) -> list[Any]:
    options = {"call": call, "training": training}
    results = ffi.call(_forward_steps, arrays, _result_shapes(call, arrays, training), options)
    return results if training else results[: len(call.operation.record.results)]


def _run_backward(*operands: Any, call: Call, flags: Flags) -> list[Any]:
    return ffi.call(_backward_steps, operands, _chosen(call.parts(operands)[0], flags), {"call": call, "flags": flags})


# The derivatives of the definition. `flags` tells which arrays have a tangent, or need a gradient.


def _defined_tangents(*operands: Any, call: Call, flags: Flags) -> list[Any]:
    arrays, _, tangents = call.parts(operands)
    return jax.linearize(_varying(call.defined, arrays, flags), *_chosen(arrays, flags))[1](*tangents)


def _defined_gradients(*operands: Any, call: Call, flags: Flags) -> list[Any]:
    arrays, _, cotangents = call.parts(operands)
    return list(jax.vjp(_varying(call.defined, arrays, flags), *_chosen(arrays, flags))[1](list(cotangents)))


# The types of the primitives' results.


def _typed(results: Iterable[Any], like: Any) -> list[Any]:
    """The types of arrays with these shapes and dtypes, which vary over the same axes of a `shard_map` as `like`."""
    sharding = like.sharding.update(spec=jax.P())
    return [
        like.update(shape=result.shape, dtype=result.dtype, sharding=sharding, weak_type=False) for result in results
    ]


def _forward_types(*arrays: Any, call: Call, training: bool) -> list[Any]:
    results = _result_shapes(call, arrays, training)
    ffi.described(_forward_steps, arrays, results, {"call": call, "training": training})
    return _typed(results if training else results[: len(call.operation.record.results)], arrays[0])


def _tangent_types(*operands: Any, call: Call, flags: Flags) -> list[Any]:
    return _forward_types(*call.parts(operands)[0], call=call, training=False)


def _backward_types(*operands: Any, call: Call, flags: Flags) -> list[Any]:
    return [array.update(weak_type=False) for array in _chosen(call.parts(operands)[0], flags)]


def _primitive(name: str, run: Callable[..., list[Any]], types: Callable[..., list[Any]]) -> Primitive:
    @functools.lru_cache(maxsize=1024)
    def jitted(**parameters: Any) -> Any:
        return jax.jit(functools.partial(run, **parameters))

    primitive = Primitive(f"hotloop_{name}")
    primitive.multiple_results = True
    primitive.def_impl(lambda *operands, **parameters: jitted(**parameters)(*operands))
    primitive.def_abstract_eval(types)
    mlir.register_lowering(primitive, mlir.lower_fun(run))
    return primitive


_FORWARD = _primitive("forward", _run_forward, _forward_types)
_TANGENT = _primitive("tangent", _defined_tangents, _tangent_types)
_BACKWARD = _primitive("backward", _run_backward, _backward_types)


# Differentiation.


def _forward_jvp(arrays: Sequence[Any], tangents: Sequence[Any], call: Call, training: bool) -> tuple[Any, Any]:
    record, flags = call.operation.record, tuple(type(tangent) is not ad.Zero for tangent in tangents)
    results = _FORWARD.bind(*arrays, call=call, training=bool(record.by_products))
    saved = [results[record.all_results.index(name)] for name in call.saved]
    changes = _TANGENT.bind(*arrays, *saved, *_chosen(tangents, flags), call=call, flags=flags)
    # By-products need no tangents, since the derivatives of the other two primitives come from the arrays alone.
    by_products = results[len(changes) :] if training else []
    zeros = [ad.Zero(jax.typeof(value).to_tangent_aval()) for value in by_products]
    return [*results[: len(changes)], *by_products], [*changes, *zeros]


def _defined_jvp(run: Callable[..., Any], operands: Any, tangents: Any, **parameters: Any) -> tuple[Any, Any]:
    flags = tuple(type(tangent) is not ad.Zero for tangent in tangents)
    function = _varying(functools.partial(run, **parameters), operands, flags)
    return jax.jvp(function, _chosen(operands, flags), _chosen(tangents, flags))


def _transpose(other: Primitive, cotangents: Sequence[Any], *operands: Any, call: Call, flags: Flags) -> list[Any]:
    arrays, saved, linear = call.parts(operands)
    results = other.bind(*arrays, *saved, *map(ad.instantiate_zeros, cotangents), call=call, flags=flags)
    wanted = [value if ad.is_undefined_primal(v) else None for value, v in zip(results, linear, strict=True)]
    return [None] * (len(arrays) + len(saved)) + wanted


ad.primitive_jvps[_FORWARD] = _forward_jvp
ad.primitive_jvps[_TANGENT] = functools.partial(_defined_jvp, _defined_tangents)
ad.primitive_jvps[_BACKWARD] = functools.partial(_defined_jvp, _defined_gradients)
ad.primitive_transposes[_TANGENT] = functools.partial(_transpose, _BACKWARD)
ad.primitive_transposes[_BACKWARD] = functools.partial(_transpose, _TANGENT)


# `vmap`. Each rule is given the operands with the mapped axis first, and a flag for each that has that axis.


def _stacked(array: Any, is_mapped: bool, count: int) -> Any:
    return array if is_mapped else jnp.broadcast_to(array, (count, *array.shape))


def _mapped(function: Callable[..., Any], operands: Sequence[Any], mapped: Flags, **parameters: Any) -> list[Any]:
    return jax.vmap(functools.partial(function, **parameters), [0 if flag else None for flag in mapped])(*operands)


def _looped(primitive: Primitive, operands: Sequence[Any], mapped: Flags, **parameters: Any) -> list[Any]:
    function = _varying(functools.partial(primitive.bind, **parameters), operands, mapped)
    return jax.lax.map(lambda some: function(*some), _chosen(operands, mapped))


def _merged(call: Call, arrays: Sequence[Any], mapped: Flags) -> list[Any]:
    """The differentiable results, from one call whose batch holds all entries' batches."""
    axes, count, merged = call.operation.batch_axes, len(_chosen(arrays, mapped)[0]), list(arrays)
    for index, name in enumerate(call.names):
        if (axis := axes.get(name)) is not None:
            apart = jnp.moveaxis(_stacked(arrays[index], mapped[index], count), 0, axis)
            merged[index], batch = jax.lax.collapse(apart, axis, axis + 2), apart.shape[axis + 1]
    results = _FORWARD.bind(*merged, call=call, training=False)
    return [
        jnp.moveaxis(result.reshape(*result.shape[:axis], count, batch, *result.shape[axis + 1 :]), axis, 0)
        for result, axis in zip(results, map(axes.__getitem__, call.operation.record.results), strict=True)
    ]


def _map_forward(arrays: Sequence[Any], mapped: Flags, call: Call, training: bool) -> list[Any]:
    if call.has_batch_axes(mapped):
        results = _merged(call, arrays, mapped)
    elif call.operation.maps_definition:
        results = _mapped(call.defined, arrays, mapped)
    else:
        return _looped(_FORWARD, arrays, mapped, call=call, training=training)
    # One call's by-products cannot be cut into the entries'. Where nothing reads them, jit drops this loop.
    return (
        results + _looped(_FORWARD, arrays, mapped, call=call, training=True)[len(results) :] if training else results
    )


def _map_backward(operands: Sequence[Any], mapped: Flags, call: Call, flags: Flags) -> list[Any]:
    (arrays, _, cotangents), (in_arrays, _, in_cotangents) = call.parts(operands), call.parts(mapped)
    either, count = tuple(map(bool.__or__, in_arrays, flags)), len(_chosen(operands, mapped)[0])
    if call.has_batch_axes(either):
        stack = functools.partial(_stacked, count=count)
        function = _varying(lambda *values: _merged(call, values, either), arrays, flags)
        backward = jax.vjp(function, *map(stack, _chosen(arrays, flags), _chosen(in_arrays, flags)))[1]
        return list(backward([*map(stack, cotangents, in_cotangents)]))
    if call.operation.maps_definition:
        return _mapped(_defined_gradients, operands, mapped, call=call, flags=flags)
    return _looped(_BACKWARD, operands, mapped, call=call, flags=flags)


def _batch(rule: Callable[..., list[Any]], operands: Any, axes: Any, **parameters: Any) -> tuple[Any, Any]:
    moved = [
        value if axis is None else jnp.moveaxis(value, axis, 0) for value, axis in zip(operands, axes, strict=True)
    ]
    results = rule(moved, tuple(axis is not None for axis in axes), **parameters)
    return results, [0] * len(results)


batching.primitive_batchers[_FORWARD] = functools.partial(_batch, _map_forward)
batching.primitive_batchers[_TANGENT] = functools.partial(_batch, functools.partial(_mapped, _defined_tangents))
batching.primitive_batchers[_BACKWARD] = functools.partial(_batch, _map_backward)


def _alike_on_all_devices(arrays: Sequence[Any]) -> Sequence[Any]:
    """Within a `shard_map`, the arrays with types that vary over the same axes."""
    varying = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    if not (axes := frozenset().union(*varying)):
        return arrays
    return [jax.lax.pcast(array, tuple(axes - some), to="varying") for array, some in zip(arrays, varying, strict=True)]


def apply(
    operation: Operation, arrays: Mapping[str, Any], *, saves: Sequence[str] = (), with_by_products: bool = False,
    **options: Any,
) -> list[Any]:  # fmt: skip
    """An operation's differentiable results. The first of `arrays` has their dtype; others may be None.

    `saves` names results that the backward kernel can do without, but is to be given.
    """
    pairs = [(name, v) for name, value in arrays.items() for v in (value if isinstance(value, tuple) else [value])]
    names, values = zip(*[(name, value) for name, value in pairs if value is not None], strict=True)
    options |= {name: None for name, value in pairs if value is None}
    call = Call(operation.name, names, ffi.as_json(options), (*operation.record.saved_results, *saves))
    return _FORWARD.bind(*_alike_on_all_devices(values), call=call, training=with_by_products)
