import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from hydralm.kernels import nvrtc
from hydralm.kernels.attention import document_attention, flash, select_backend
from hydralm.kernels.backend import BackendError
from hydralm.kernels.documents import document_starts
from tests.support.aot import GPUS, compile_launches
from tests.support.hopper import GPU_BACKENDS
from tests.support.interpreter import quick_interpreter  # noqa: F401
from tests.support.numerics import DEVICE, assert_close, poisoned_memory

pytestmark = pytest.mark.usefixtures("quick_interpreter")


def starts_of(rows, window=None):
    """Each row is a list of its documents' lengths."""
    doc_ids = torch.stack([torch.arange(len(row)).repeat_interleave(torch.tensor(row)) for row in rows])
    starts = document_starts(doc_ids.int(), doc_ids)
    return (starts.maximum(torch.arange(starts.shape[1]) + 1 - window) if window else starts).to(DEVICE)


def make_inputs(starts, heads, kv_heads, dim, dtype=torch.float32, scale=1.0):
    """Slices of one projection, as in a layer."""
    projection = torch.randn(*starts.shape, heads + 2 * kv_heads, dim, device=starts.device)
    projection[:, :, :heads] *= scale
    parts = projection.to(dtype).transpose(1, 2).split((heads, kv_heads, kv_heads), dim=1)
    return [part.requires_grad_() for part in parts]


def by_formula(q, k, v, starts):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    positions = torch.arange(q.shape[2], device=q.device)
    hidden = (positions < starts[:, None, :, None]) | (positions > positions[:, None])
    return (q @ k.mT / q.shape[3] ** 0.5).masked_fill(hidden, -torch.inf).softmax(-1) @ v


def results(attend, inputs, upstream, *rest):
    out = attend(*inputs, *rest)
    return out.detach(), *torch.autograd.grad(out, inputs, upstream.to(out.dtype))


def check(inputs, starts, backend, tolerance):
    upstream = torch.randn_like(inputs[0])
    expected = results(by_formula, [x.detach().double().requires_grad_() for x in inputs], upstream, starts)
    with poisoned_memory():
        got = results(document_attention, inputs, upstream, starts, backend)
    for name, result, reference in zip(("out", "dq", "dk", "dv"), got, expected, strict=True):
        assert_close(result, reference, tolerance, name)


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize(
    ("rows", "window", "heads", "kv_heads", "dim"),
    [
        ([[1, 30, 19], [50]], None, 4, 2, 16),
        ([[32, 1, 70]], None, 1, 1, 48),
        ([[90, 7]], 20, 2, 1, 16),
        ([[2, 17]], None, 1, 1, 256),
    ],
)
def test_attention_matches_the_formula(rows, window, heads, kv_heads, dim, backend):
    starts = starts_of(rows, window)
    check(make_inputs(starts, heads, kv_heads, dim), starts, backend, 1e-5)


def test_large_scores_do_not_overflow():
    starts = starts_of([[20, 20]])
    check(make_inputs(starts, 1, 1, 16, scale=60), starts, "triton", 1e-4)


def test_any_strides_are_taken_and_a_tokens_heads_come_out_adjacent():
    starts = starts_of([[9, 12]]).expand(2, -1)
    q = torch.randn(2, 2, 16, 21, device=DEVICE).mT
    k = torch.randn(2, 2, 21, 17, device=DEVICE)[..., 1:]
    v = torch.randn(1, 1, 21, 16, device=DEVICE).expand(2, 2, -1, -1)
    check([x.requires_grad_() for x in (q, k, v)], starts, "triton", 1e-5)
    assert document_attention(q, k, v, starts, "triton").transpose(1, 2).is_contiguous()


@pytest.mark.filterwarnings("ignore:All-NaN slice")
def test_tiles_that_no_query_sees_are_never_read():
    """A masked NaN would still spoil a product."""
    starts = starts_of([[128, 32, 32]])
    inputs = make_inputs(starts, 1, 1, 16)
    for x in inputs:
        x.detach()[:, :, :128] = torch.nan
    for result in results(document_attention, inputs, torch.randn_like(inputs[0]), starts, "triton"):
        assert result[:, :, 128:].isfinite().all()


def test_no_tokens_give_empty_results():
    starts = torch.zeros(2, 0, dtype=torch.int32, device=DEVICE)
    check(make_inputs(starts, 2, 1, 16), starts, "triton", 0.0)


def test_bad_operands_are_named():
    starts = starts_of([[4]])
    q, k, v = make_inputs(starts, 3, 1, 16)
    for operands, message in [
        ((q, k, v, starts[:, 1:]), r"got \(1, 3, 4, 16\), .* and \(1, 3\)"),
        ((q, q[:, :2], q[:, :2], starts), "the 2 heads of k and v must divide the 3 heads"),
        ((q, k.double(), v, starts), "must have one dtype"),
        ((q, k, v, starts.float()), "starts must be int32 or int64"),
        ((q, k, v, starts.to("meta")), "must be on one device"),
    ]:
        with pytest.raises(ValueError, match=message):
            document_attention(*operands)
    with pytest.raises(BackendError, match="needs a head width from 16 to 256"):
        select_backend("triton", DEVICE, torch.float32, 512)


def test_a_plan_counts_the_flops_that_pytorch_would():
    starts = torch.zeros(2, 64, dtype=torch.int32, device="meta")
    inputs = make_inputs(starts, 4, 2, 32, torch.bfloat16)
    with FlopCounterMode(display=False) as counter:
        document_attention(*inputs, starts).sum().backward()
    assert counter.get_total_flops() == (2 + 5) * 2 * (2 * 4 * 64 * 64 * 32)


def test_one_graph_serves_every_batch_and_length():
    graphs = []

    def count(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(document_attention, backend=count, fullgraph=True, dynamic=True)
    for rows in ([[5, 6], [11]], [[20], [1, 19], [7, 13]]):
        starts = starts_of(rows)
        inputs = [torch.randn(len(rows), 1, sum(rows[0]), 16, device=DEVICE).requires_grad_() for _ in "qkv"]
        operands = inputs, torch.randn_like(inputs[0]), starts, "triton"
        assert all(map(torch.equal, results(compiled, *operands), results(document_attention, *operands)))
    assert len(graphs) == 1


PACKINGS = [
    ([[1024], [1024]], None),
    ([[1, 127, 128, 129, 300, 64, 2, 250], [1001], [1] * 1001], None),
    ([[700, 599]], 256),
    ([[130, 3]], 5),
    ([[3]], None),
]


@pytest.mark.gpu
@pytest.mark.parametrize("backend", GPU_BACKENDS)
@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(8, 2, 128), (3, 3, 128), (6, 6, 64), (6, 2, 64)])
def test_bf16(heads, kv_heads, dim, backend):
    for rows, window in PACKINGS:
        starts = starts_of(rows, window)
        check(make_inputs(starts, heads, kv_heads, dim, torch.bfloat16), starts, backend, 1e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("small_card", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("dim", [16, 80, 256])
def test_other_head_widths(dim, dtype, small_card, monkeypatch):
    if small_card:
        monkeypatch.setattr(flash, "gpu_of", lambda device: GPUS["sm_86"])
    starts = starts_of(*PACKINGS[1])
    check(make_inputs(starts, 4, 2, dim, dtype), starts, "triton", 1e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", GPU_BACKENDS)
@pytest.mark.parametrize("dim", [64, 128])
def test_a_cuda_graph_replays_new_documents_bit_for_bit(dim, backend):
    starts = starts_of([[2048]] * 8)
    inputs = make_inputs(starts, 8, 2, dim, torch.bfloat16)
    operands = inputs, torch.randn_like(inputs[0]), starts, backend
    results(document_attention, *operands)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = results(document_attention, *operands)
    for rows in ([[300, 1000, 748]] * 8, [[2048]] * 8):
        starts.copy_(starts_of(rows))
        graph.replay()
        assert all(map(torch.equal, replayed, results(document_attention, *operands)))


@pytest.mark.parametrize("source", ["forward", "queries", "keys"])
@pytest.mark.parametrize("dim", [64, 128])
def test_the_hopper_kernels_keep_their_tiles_in_registers(source, dim):
    (usage,) = nvrtc.build(f"attention_{source}.cu", "sm_90a", DIM=dim, HEADS=6, GROUP=3).usage.values()
    assert usage.spilled_bytes == 0


def test_an_h100_takes_the_cuda_backend_where_it_can():
    def backend(dtype, dim):
        return select_backend("auto", torch.device("meta"), dtype, dim).backend

    assert backend(torch.bfloat16, 64) == backend(torch.bfloat16, 128) == "cuda"
    assert backend(torch.bfloat16, 96) == backend(torch.float32, 64) == "triton"
    assert backend(torch.float64, 64) == "torch"


def launch():
    for dim, dtype in ((128, torch.bfloat16), (256, torch.bfloat16), (256, torch.float32)):
        for shape in ((1, 1), (2, 64), (3, 301)):
            starts = torch.zeros(shape, dtype=torch.int32)
            document_attention(*make_inputs(starts, 4, 2, dim, dtype), starts, "triton").sum().backward()


def test_the_kernels_compile_once_for_all_lengths_and_fit_a_consumer_card():
    (kernels,) = compile_launches(launch, "sm_86").values()
    assert len(kernels) == 9, kernels
    assert all(kernel.shared_memory <= GPUS["sm_86"].shared_memory for kernel in kernels), kernels
