"""The M2RNN op. Without a GPU, the cuda backend runs in an emulator."""

import contextlib
import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from hydralm.kernels import nvrtc
from hydralm.kernels.backend import BackendError
from hydralm.kernels.m2rnn import CLIP_RULES, conv, cuda, gate, m2rnn, projection
from tests.kernels.m2rnn_emulator import both_backends, emulated_without_gpu, on_either_backend
from tests.support.numerics import DEVICE, assert_close, poisoned_memory, relative_error
from tests.support.vectors import doc_ids_of

# Of outputs, and of gradients.
TOLERANCES = {torch.float32: (2e-5, 5e-5), torch.bfloat16: (1e-2, 2e-2)}
both_dtypes = pytest.mark.parametrize("dtype", TOLERANCES, ids=["fp32", "bf16"])


def formula(q, k, v, f, weight, initial_state, doc_ids=None, clip=None, clip_rule="carry"):
    """The recurrence as the paper has it, differentiated by autograd."""
    h, ys = initial_state, []
    heads = h.shape[1]
    q, k, v, f = (x.repeat_interleave(heads // x.shape[2], 2) for x in (q, k, v, f))
    weight = weight.repeat_interleave(heads // len(weight), 0)

    def clipped(h, rule):
        h = h.clone()
        if clip and rule == clip_rule:
            h.register_hook(lambda grad: grad.clamp(-clip, clip))
        return h

    for t in range(q.shape[1]):
        if t and doc_ids is not None:
            h = h * (doc_ids[:, t] == doc_ids[:, t - 1])[:, None, None, None]
        z = torch.tanh(h @ weight + k[:, t, :, :, None] * v[:, t, :, None, :])
        h = clipped(f[:, t, :, None, None] * h + (1 - f[:, t, :, None, None]) * z, "total")
        ys.append((h * q[:, t, :, :, None]).sum(-2))
        h = clipped(h, "carry")
    return torch.stack(ys, 1), h


def make_inputs(length, dtype=torch.float32, batch=1, heads=(1, 1, 2, 2, 2), key_dim=16, value_dim=16):
    shapes = {
        "q": (batch, length, heads[0], key_dim),
        "k": (batch, length, heads[1], key_dim),
        "v": (batch, length, heads[2], value_dim),
    }
    return {name: torch.randn(shape, device=DEVICE).to(dtype) for name, shape in shapes.items()} | {
        "f": torch.rand(batch, length, heads[3], device=DEVICE),
        "weight": torch.randn(heads[4], value_dim, value_dim, device=DEVICE) * value_dim**-0.5,
        "initial_state": torch.randn(batch, max(heads), key_dim, value_dim, device=DEVICE).tanh(),
    }


def outputs_and_gradients(op, inputs, **options):
    leaves = {name: x.detach().requires_grad_() for name, x in inputs.items()}
    outputs, generator = op(**leaves, **options), torch.Generator().manual_seed(1)
    upstream = [torch.randn(x.shape, generator=generator).bfloat16().to(x) for x in outputs]
    grads = torch.autograd.grad(outputs, list(leaves.values()), upstream)
    return dict(zip(["y", "state", *(f"d{name}" for name in leaves)], (*outputs, *grads), strict=True))


def check(backend, inputs, poison=True, **options):
    """Poisoning also turns on PyTorch's deterministic mode, and with it ours."""
    with poisoned_memory() if poison else contextlib.nullcontext():
        got = outputs_and_gradients(m2rnn, inputs, backend=backend, **options)
    expected = outputs_and_gradients(formula, {name: x.double() for name, x in inputs.items()}, **options)
    for name in expected:
        assert_close(got[name], expected[name], TOLERANCES[inputs["v"].dtype][name.startswith("d")], name)
    return got


def ids(*rows):
    """Document ids from each row's lengths. They alternate: only a change of id marks a start."""
    return torch.cat([doc_ids_of(torch.tensor([0, *row], device=DEVICE).cumsum(0)) % 2 for row in rows])


@pytest.mark.vectors(file="m2rnn", backends=["torch", "cuda"], emulated=True)
@on_either_backend
def test_m2rnn_vectors(case, backend):
    inputs, options = case.leaves(), case.options
    cu_seqlens = inputs.get("cu_seqlens")

    def run(span, initial_state, doc_ids=None):
        return m2rnn(
            *(inputs[name][:, span] for name in "qkvf"),
            inputs["W"],
            initial_state=initial_state,
            doc_ids=doc_ids,
            clip=options["clip"],
            clip_rule=options["clip_mode"] or "carry",
            backend=backend,
        )

    y, h = run(slice(None), inputs.get("h0"), doc_ids_of(cu_seqlens))
    if cu_seqlens is not None:
        # The op returns the state at the row's end, so the row is cut after each document.
        doc_ids, ends = doc_ids_of(cu_seqlens), cu_seqlens[1:].tolist()
        h = torch.cat([run(slice(end), inputs.get("h0"), doc_ids[:, :end])[1] for end in ends])
    case.check_outputs({"y": y, "h": h})
    case.check_gradients(y, inputs)


@both_backends
@both_dtypes
@pytest.mark.parametrize(("length", "heads"), [(50, 6), (1, 2), (8, 2), (17, 2)])
def test_matches_the_formula(backend, dtype, length, heads):
    check(backend, make_inputs(length, dtype, heads=(1, 1, heads, heads, heads)), poison=length != 17)


@both_backends
@both_dtypes
@pytest.mark.parametrize(("key_dim", "value_dim"), [(64, 16), (5, 3), (40, 24)])
def test_any_widths(backend, dtype, key_dim, value_dim):
    check(backend, make_inputs(11, dtype, key_dim=key_dim, value_dim=value_dim), doc_ids=ids([9, 2]))


@pytest.mark.gpu
@both_dtypes
def test_the_widest_state(dtype):
    check("cuda", make_inputs(21, dtype, key_dim=cuda.MAX_KEY_DIM, value_dim=cuda.MAX_VALUE_DIM))


@both_backends
@both_dtypes
def test_documents_of_one_token_and_boundaries_on_and_inside_chunks(backend, dtype):
    doc_ids = ids([1, 7, 8, 3, 1, 1, 19], [32, 7, 1])
    check(backend, make_inputs(40, dtype, batch=2), doc_ids=doc_ids, clip=1.0)


@both_backends
@settings(max_examples=8)
@given(
    heads=st.tuples(*[st.sampled_from([1, 2, 4])] * 5),
    lengths=st.lists(st.integers(1, 12), min_size=1, max_size=3),
    poison=st.booleans(),
)
def test_any_sharing_of_heads_and_any_packing(backend, heads, lengths, poison):
    inputs = make_inputs(sum(lengths), batch=2, heads=heads)
    check(backend, inputs, poison, doc_ids=ids(lengths, lengths[::-1]), clip=0.5)


@both_backends
def test_each_clip_rule_acts_and_leaves_the_forward_pass_alone(backend):
    inputs = make_inputs(19)
    results = [check(backend, inputs), *(check(backend, inputs, clip=0.3, clip_rule=r) for r in CLIP_RULES)]
    for one, other in itertools.combinations(results, 2):
        assert torch.equal(one["y"], other["y"])
        assert relative_error(one["dv"], other["dv"]) > 0.1


@both_backends
def test_the_clip_does_not_hide_a_nan(backend):
    inputs = {name: x.requires_grad_() for name, x in make_inputs(3).items()}
    _, state = m2rnn(**inputs, clip=1.0, backend=backend)
    state.backward(torch.full_like(state, torch.nan))
    assert inputs["v"].grad.isnan().all()


@both_backends
@both_dtypes
@pytest.mark.parametrize("forget", [0.0, 1e-30, 1 - 1e-5, 1.0])
def test_extreme_decay(backend, dtype, forget):
    inputs = make_inputs(20, dtype)
    inputs["f"][:, :, 0] = forget
    check(backend, inputs)


@both_backends
@both_dtypes
def test_saturated_tanh(backend, dtype):
    inputs = make_inputs(20, dtype)
    check(backend, inputs | {"k": 8 * inputs["k"], "v": 4 * inputs["v"]})


@both_backends
@pytest.mark.parametrize("length", [400, pytest.param(4096, marks=pytest.mark.gpu)])
def test_rounding_does_not_pile_up_at_the_identity_weight(backend, length):
    """Training starts here: with small inputs too, the state is a running sum."""
    inputs = make_inputs(length, torch.bfloat16, heads=(1,) * 5)
    small = {name: inputs[name] / 64 for name in ("k", "v", "initial_state")}
    check(backend, inputs | small | {"weight": torch.eye(16, device=DEVICE)[None], "f": inputs["f"] / 2})


@both_backends
@both_dtypes
def test_views_give_what_copies_give(backend, dtype):
    inputs, doc_ids = make_inputs(11, dtype, batch=2), ids([4, 7], [10, 1])
    views = (
        {
            "q": inputs["q"].transpose(0, 1).contiguous().transpose(0, 1),
            "k": torch.nn.functional.pad(inputs["k"], (1, 0))[..., 1:],  # pairs are not aligned
            "v": torch.nn.functional.pad(inputs["v"], (2, 4))[..., 2:-4],
        }
        | {name: inputs[name].mT.contiguous().mT for name in ("f", "weight", "initial_state")}
    )
    check(backend, views, doc_ids=doc_ids.T.contiguous().T)


@both_backends
@both_dtypes
@torch.no_grad()
def test_stepping_matches_the_full_forward(backend, dtype):
    inputs = make_inputs(10, dtype)
    before = {name: x.clone() for name, x in inputs.items()}
    y, final = m2rnn(**inputs, backend=backend)
    state = inputs["initial_state"]
    for t in range(10):
        token = (inputs[name][:, t : t + 1] for name in "qkvf")
        y_t, state = m2rnn(*token, inputs["weight"], initial_state=state, backend=backend)
        assert_close(y_t, y[:, t : t + 1], 1e-3 if dtype == torch.bfloat16 else 1e-6)
    assert_close(state, final, 1e-3 if dtype == torch.bfloat16 else 1e-6)
    assert all(torch.equal(inputs[name], before[name]) for name in inputs)


@both_backends
@both_dtypes
def test_the_fakes_and_autograd_are_registered_rightly(backend, dtype):
    tensors = [x.requires_grad_() for x in make_inputs(11, dtype, batch=2).values()]
    arguments = (tensors, ids([4, 7], [11]), 1.0, False, backend, True)
    torch.library.opcheck(torch.ops.hydralm.m2rnn, arguments, test_utils=["test_schema", "test_faketensor"])
    with torch.no_grad():
        y, state, checkpoints = torch.ops.hydralm.m2rnn(*arguments)
    arguments = ([x.detach() for x in tensors], arguments[1], checkpoints, y, state, 1.0, False, backend)
    torch.library.opcheck(torch.ops.hydralm.m2rnn_backward, arguments, test_utils=["test_faketensor"])


def test_the_traced_graph_does_not_grow_with_the_sequence():
    sizes = []

    def count_nodes(graph, _):
        sizes.append(len(graph.graph.nodes))
        return graph

    torch.compiler.reset()
    compiled = torch.compile(m2rnn, backend=count_nodes, fullgraph=True, dynamic=False)
    for length in (4, 200):
        compiled(**make_inputs(length), backend="torch")
    assert sizes[0] == sizes[1] < 40


def test_flops_are_counted():
    inputs = {name: x.requires_grad_() for name, x in make_inputs(5).items()}
    with FlopCounterMode(display=False) as counter:
        m2rnn(**inputs)[0].sum().backward()
    assert counter.get_total_flops() == 3 * 5 * 2 * (2 * 16**3 + 4 * 16**2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: {"k": x["k"][..., :8]}, "k must have shape"),
        (lambda x: {"f": x["f"][0]}, "f must have 3 axes"),
        (lambda x: {"q": x["q"][:, :0]}, "none empty"),
        (lambda x: {"v": x["v"].bfloat16()}, "one float dtype"),
        (lambda x: {"weight": x["weight"][[0, 0, 0]]}, "must each divide"),
        (lambda x: {"initial_state": x["initial_state"][:, :1]}, "initial_state must have shape"),
        (lambda x: {"weight": x["weight"].to("meta")}, "weight is on meta"),
        (lambda x: {"doc_ids": ids([4]).long()}, "doc_ids must be int32"),
        (lambda x: {"clip": 0.0}, "clip must be greater than 0"),
        (lambda x: {"clip_rule": "norm"}, "clip_rule must be one of"),
        (lambda x: {"backend": "triton"}, "is not a backend"),
    ],
)
def test_bad_input_is_named(change, message):
    inputs = make_inputs(4)
    with pytest.raises(ValueError, match=message):
        m2rnn(**inputs | change(inputs))


def test_the_cuda_backend_refuses_what_it_cannot_take():
    with pytest.raises(BackendError, match="needs a CUDA GPU"):
        m2rnn(**{name: x.cpu() for name, x in make_inputs(4).items()}, backend="cuda")
    with emulated_without_gpu(), pytest.raises(BackendError, match="value width of at most 32"):
        m2rnn(**make_inputs(4, value_dim=48), backend="cuda")
    with emulated_without_gpu(), pytest.raises(BackendError, match="needs bfloat16 or float32"):
        m2rnn(**make_inputs(4, torch.float16), backend="cuda")


@pytest.mark.skipif(bool(nvrtc.obstacle()), reason=nvrtc.obstacle())
@pytest.mark.parametrize("architecture", ["sm_86", "sm_90"])
def test_the_published_shape_compiles_without_spills_and_fits_an_rtx_3060(architecture):
    builds = {
        cuda.SOURCE: {"KEY_DIM": 64, "VALUE_DIM": 16, "CLIP_TOTAL": False, "SHARED_TAPE": False},
        "m2rnn_decay.cu": {"RUN": projection.DECAY_RUN},
        "m2rnn_conv.cu": {"TAPS": 4, "RUN": conv.RUN, "VECTOR": conv.VECTOR},
        "m2rnn_gate.cu": {"CHANNELS": 1024, "THREADS": 128, "RUN": gate.RUN, "VECTOR": gate.VECTOR},
    }
    for source, macros in builds.items():
        kernels = nvrtc.build(source, architecture, FP32=False, **macros).usage
        assert len(kernels) == 2
        for name, usage in kernels.items():
            assert usage.spilled_bytes == 0, name
            assert usage.shared_memory <= 48 * 1024, name


@pytest.mark.gpu
@pytest.mark.parametrize("key_dim", [16, 32, 48, 64])
def test_with_the_tape_in_shared_memory(key_dim, monkeypatch):
    monkeypatch.setattr(cuda, "SHARING_WARPS", range(13))
    inputs = make_inputs(43, torch.bfloat16, batch=2, key_dim=key_dim)
    check("cuda", inputs, doc_ids=ids([9, 34], [24, 19]), clip=1.0)


@pytest.mark.gpu
def test_32768_tokens_stay_accurate():
    inputs = make_inputs(32768, torch.bfloat16)
    inputs["f"][:, :, 0] = 0.9999
    got = outputs_and_gradients(m2rnn, inputs, backend="cuda", clip=1.0)
    exact = {name: x.double().cpu() for name, x in inputs.items()}
    for name, expected in outputs_and_gradients(m2rnn, exact, backend="torch", clip=1.0).items():
        assert_close(got[name], expected, TOLERANCES[torch.bfloat16][name.startswith("d")], name)


@pytest.mark.gpu
def test_deterministic_mode_repeats_bit_for_bit():
    inputs = make_inputs(500, torch.float32, heads=(1, 1, 48, 48, 48))
    with poisoned_memory():
        first, second = (outputs_and_gradients(m2rnn, inputs, backend="cuda") for _ in range(2))
    assert all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.gpu
def test_tensors_past_2_to_the_31_elements_are_right_at_their_tail():
    length, heads, tail = 2**17 + 27, 1024, 21
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB of free GPU memory")
    short = make_inputs(tail, torch.bfloat16, heads=(1, 1, heads, heads, heads))
    long = {}
    for name in "qkvf":
        long[name] = short[name].new_zeros(1, length, *short[name].shape[2:])
        long[name][:, -tail:] = short[name]
    assert long["v"].numel() > 2**31

    def tail_of(inputs, **options):
        leaves = [inputs[name].requires_grad_() for name in "qkvf"]
        y, state = m2rnn(*leaves, short["weight"], **options)
        # v stands in for y's gradient, which saves another tensor of that size.
        return [state, *(x[:, -tail:] for x in (y, *torch.autograd.grad(y, leaves, inputs["v"].detach())))]

    got = tail_of(long, backend="cuda", doc_ids=ids([length - tail, tail]))
    for result, expected in zip(got, tail_of(short, backend="torch"), strict=True):
        assert_close(result, expected, 1e-2)
