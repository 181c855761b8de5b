"""The back end of `torch.compile(model, backend="hotloop")`, which PyTorch finds through an entry point.

Dynamo's graph is first prepared (`preparation`), and AOTAutograd traces it to ATen's operators. For training,
`partition` and `recomputation` settle what is saved, and that graph is cut into a forward and a backward one. Each
becomes a `CompiledGraph` (`calling`), which for each set of input layouts is lowered (`lowering`, by the tables of
`rules`) and handed to `kernels.graph`.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from hotloop.kernels.core import checks, dtypes
from hotloop.kernels.ops.packing import NARROW_NAMES

from .calling import CompiledGraph
from .lowering import Interface
from .model_guards import defer_model_guards
from .partition import replace_backward_operators
from .preparation import prepare
from .recomputation import repeat_formulas
from .sizes import cache_lengths


def _checked_options(options: Mapping[str, Any]) -> tuple[bool, checks.DType | None]:
    """Whether a snapshot of the weights is wanted, and any narrow dtype for its matrices."""
    freezing, weights = options.get("freezing", False), options.get("weights")
    if options.keys() - {"freezing", "weights"} or not isinstance(freezing, bool):
        raise ValueError(f'options must be "freezing", which is True or False, and "weights"; got {options!r}')
    if weights is None:
        return freezing, None
    checks.choice('options["weights"]', weights, NARROW_NAMES)
    if not freezing:
        raise ValueError(f'options["weights"] needs "freezing": True, since it applies to a snapshot; got {options!r}')
    return freezing, dtypes.named(weights)


def _weights(module: fx.GraphModule) -> frozenset[int]:
    """The numbers of the inputs that are parameters or buffers, and that the graph does not change."""
    facts = torch._guards.TracingContext.get().fw_metadata
    if facts is None or len(facts.input_info) != len(module.graph.find_nodes(op="placeholder")):
        return frozenset()
    return frozenset(facts.static_input_indices) - frozenset(facts.mutated_inp_runtime_indices)


def _donate_nothing() -> None:
    """We never overwrite a saved tensor. If AOTAutograd thinks that we may, it refuses a later `retain_graph=True`."""
    if (facts := torch._guards.TracingContext.get().fw_metadata) is not None:
        facts.bw_donated_idxs = []


def compile_graph(
    module: fx.GraphModule, example_inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: Any = None
) -> Callable[..., Any]:
    """Compile one of Dynamo's graphs. `mode` chooses among Inductor's settings, and has no effect here."""
    from torch._dynamo.backends.common import aot_autograd  # which takes seconds to import
    from torch._functorch.partitioners import default_partition

    freezing, narrow_dtype = _checked_options(options or {})
    training = dict[str, Interface]()
    owners = weakref.WeakSet[Any]()  # by which a report finds the graphs of a model

    def for_inference(graph: fx.GraphModule, _: Any) -> CompiledGraph:
        weights = _weights(graph)
        frozen = weights if freezing else ()
        interface = Interface("inference", frozen, narrow_dtype, open_symbols=cache_lengths(graph.graph))
        return CompiledGraph(graph, interface, owners, weights)

    def for_forward(graph: fx.GraphModule, _: Any) -> CompiledGraph:
        _donate_nothing()
        return CompiledGraph(graph, training["forward"], owners, _weights(graph))

    def cut(joint: fx.GraphModule, inputs: Any, *, num_fwd_outputs: int, **settings: Any) -> Any:
        replace_backward_operators(joint.graph)
        repeat_formulas(joint.graph)
        joint.recompile()
        forward, backward = default_partition(joint, inputs, num_fwd_outputs=num_fwd_outputs, **settings)
        primals = [node.meta.get("val") for node in forward.graph.find_nodes(op="placeholder")]
        training["forward"] = Interface("forward", visible=num_fwd_outputs)
        training["backward"] = Interface("backward", primals=primals)
        return forward, backward

    prepare(module)
    compiled = aot_autograd(
        inference_compiler=for_inference,
        partition_fn=cut,
        fw_compiler=for_forward,
        bw_compiler=lambda graph, _: CompiledGraph(graph, training["backward"], owners),
    )(module, example_inputs)
    if freezing and not torch.is_grad_enabled():
        defer_model_guards()
    return compiled
