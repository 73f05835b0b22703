"""Each private API of PyTorch that we use still does what we use it for."""

import re
import subprocess
import sys
from pathlib import Path

import torch

import hydralm
from hydralm.common import torch_internals

PRIVATE = re.compile(r"\btorch(\.\w+)*\._(?!_)\w|\bfunctorch\b|from torch[\w.]* import _")


def test_no_other_module_uses_one():
    root = Path(hydralm.__file__).parents[1]
    sources = [path for folder in ("hydralm", "model", "kernels") for path in (root / folder).rglob("*.py")]
    users = {path.name for path in sources if PRIVATE.search(path.read_text(encoding="utf-8"))}
    assert users == {"torch_internals.py"}


def test_the_foreach_ops():
    tensors = [torch.tensor([3.0, 4.0]), torch.ones(4)]
    assert [norm.item() for norm in torch_internals.foreach_norm(tensors)] == [5, 2]
    torch_internals.foreach_copy_(tensors[:1], [torch.ones(2)])
    assert tensors[0].tolist() == [1, 1]
    torch_internals.foreach_zero_(tensors)
    assert not any(tensor.any() for tensor in tensors)


def test_graphs_are_counted_and_their_limit_lifts():
    torch.compiler.reset()
    double = torch.compile(lambda x: 2 * x, backend="eager", dynamic=False, fullgraph=True)
    before = torch_internals.compiled_graphs()
    torch_internals.configure_compiler(graphs_per_function=9)
    for size in range(2, 11):
        double(torch.ones(size))
    with torch._dynamo.config.patch(recompile_limit=9), torch_internals.any_number_of_graphs():
        double(torch.ones(11))
    assert torch_internals.compiled_graphs() - before == 10


def test_the_compiler_is_seen_while_it_compiles_and_not_while_its_code_runs():
    def backend(graph, _):
        seen.append(torch_internals.compiler_is_running())
        return lambda *inputs: seen.append(torch_internals.compiler_is_running()) or graph(*inputs)

    seen = []
    torch.compile(lambda x: 3 * x, backend=backend)(torch.ones(2))
    assert seen == [True, False]


def test_the_compilers_cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    assert torch_internals.compiler_cache_folder() == tmp_path


def test_inductor_knows_our_ops_before_it_meets_them_and_keeps_their_operands_strides():
    from torch._inductor import lowering

    import hydralm.ops  # noqa: F401

    torch_internals.declare_custom_ops()
    for op in (torch.ops.hydralm.head_cross_entropy, torch.ops.hydralm.mamba3_backward):
        assert op.default in lowering.lowerings
        assert lowering.maybe_layout_constraints(op.default) is lowering.constrain_to_fake_tensors


def test_tracing_gives_both_graphs_and_compiling_saves_less():
    def function(x, weight):
        return (x @ weight).sin().sin().where(x > 0, 0)

    operands = [torch.empty(4, 4, device="meta", requires_grad=True) for _ in range(2)]
    saved = []
    for compiled in (False, True):
        forward, backward, results = torch_internals.trace_training(function, *operands, compiled=compiled)
        assert results == 1
        assert len(backward.find_nodes(op="call_function", target=torch.ops.aten.mm.default)) == 2
        saved.append(len(forward.output_node().args[0]) - results)
    assert saved[0] > saved[1] > 0


def test_trees_are_walked():
    assert torch_internals.tree_leaves(torch_internals.tree_map_only(int, str, (1, {"a": [2.0]}))) == [
        "1",
        2.0,
    ]


def test_a_later_run_gets_its_own_device_mesh():
    program = """
import torch
from torch.distributed.tensor import DTensor, Shard, init_device_mesh
from hydralm.common.torch_internals import fake_world, forget_device_meshes
for _ in range(2):
    with fake_world(2):
        mesh = init_device_mesh("cpu", (2,))
        assert DTensor.from_local(torch.ones(2), mesh, [Shard(0)]).detach().device_mesh is mesh
    torch.distributed.destroy_process_group()
    forget_device_meshes()
"""
    subprocess.run([sys.executable, "-c", program], check=True)
