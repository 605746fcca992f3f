import math

import pytest
import torch
from torch.nn import functional

import tunekit
from tests.ops.compare import FLOATS, assert_as_good, randn
from tests.support import DEVICE
from tunekit import UnsupportedError
from tunekit.ops import _linear_cross_entropy
from tunekit.ops._cross_entropy import Loss, cross_entropy, cross_entropy_variant, torch_loss
from tunekit.ops._linear_cross_entropy import linear_cross_entropy, linear_cross_entropy_variant
from tunekit.runtime import lookup
from tunekit.workload import file

pytestmark = pytest.mark.usefixtures("strict")
ROWS, CLASSES, HIDDEN = 5, 37, 8


@pytest.fixture(autouse=True)
def small_chunks(request, monkeypatch):
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(_linear_cross_entropy, "CHUNK_BYTES", 256)
        monkeypatch.setattr(_linear_cross_entropy, "CHUNK_ROW_MULTIPLE", 2)


def targets(ignored=-100):
    return torch.tensor([0, CLASSES - 1, ignored, 17, 3], device=DEVICE)


def fused(x, w, bias, target, weight=None, **settings):
    return linear_cross_entropy(x, w, target, linear_bias=bias, weight=weight, **settings)


def unfused(x, w, bias, target, weight=None, **settings):
    return functional.cross_entropy(functional.linear(x, w, bias), target, weight, **settings)


def logits(dtype=torch.float32):
    return [randn(ROWS, CLASSES, dtype=dtype) * 3]


def head(dtype=torch.float32):
    return [randn(*shape, dtype=dtype) for shape in ((ROWS, HIDDEN), (CLASSES, HIDDEN), (CLASSES,))]


both = pytest.mark.parametrize(
    ("ours", "torchs", "make"),
    [(cross_entropy, functional.cross_entropy, logits), (fused, unfused, head)],
    ids=["logits", "head"],
)


def results(function, tensors, *rest, **settings):
    leaves = [t.detach().requires_grad_() for t in tensors]
    loss = function(*leaves, *rest, **settings)
    grad = torch.arange(1, loss.numel() + 1, device=DEVICE).view(loss.shape).to(loss.dtype) / 2
    return loss, *torch.autograd.grad(loss, leaves, grad)


def check(ours, torchs, tensors, target, weight=None, **settings):
    wide = [t.double() for t in tensors], target, None if weight is None else weight.double()
    found = [results(f, tensors, target, weight, **settings) for f in (ours, torchs)]
    for triple in zip(*found, results(torchs, *wide, **settings), strict=True):
        if triple[0].dtype == torch.float32:
            torch.testing.assert_close(*triple[:2], rtol=1e-5, atol=4e-6, equal_nan=True)
        else:
            assert_as_good(*triple)


@both
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    ("dtype", "weighted", "smoothing"),
    [*((dtype, True, 0.25) for dtype in FLOATS), (FLOATS[0], False, 0.25), (FLOATS[-1], False, 0)],
)
def test_results(ours, torchs, make, reduction, dtype, weighted, smoothing):
    weight = randn(CLASSES, dtype=dtype).abs() * 5 if weighted else None
    settings = {"reduction": reduction, "label_smoothing": smoothing, "ignore_index": 5}
    check(ours, torchs, make(dtype), targets(5), weight, **settings)


@both
def test_strides_and_a_single_row(ours, torchs, make):
    x, *rest = make()
    for view in (x.t().contiguous().t(), functional.pad(x, (1, 2))[:, 1:-2], x[:1].expand_as(x)):
        check(ours, torchs, [view, *rest], targets().repeat_interleave(2)[::2])
    check(ours, torchs, [x[0], *rest], targets()[1], reduction="none")
    check(ours, torchs, [x[:0], *rest], targets()[:0], reduction="sum")


@both
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_every_label_is_ignored(ours, torchs, make, reduction):
    check(ours, torchs, make(), torch.full_like(targets(), -100), reduction=reduction)


def test_extreme_logits():
    [x] = logits()
    x[0, 1:] = x[1] = -math.inf
    x[3] += 1e4
    x[4, 20] = math.nan
    check(cross_entropy, functional.cross_entropy, [x], targets(), reduction="none")


@pytest.mark.parametrize(("scale", "softcap"), [(-0.5, None), (0.25, 4.0)])
def test_scaled_and_capped_logits_give_an_fp32_loss(scale, softcap):
    loss = Loss(label_smoothing=0.1, scale=scale, softcap=softcap, widen=True)
    given = logits(torch.half), targets(), None, loss
    ours = results(lambda *args: cross_entropy_variant(*args, padded=True), *given)
    assert ours[1].stride() == (64, 1)
    torch.testing.assert_close(ours, results(torch_loss, *given))
    check(
        lambda *args: linear_cross_entropy_variant(*args, loss),
        lambda *args: torch_loss(functional.linear(*args[:3]).float(), *args[3:], loss),
        head(),
        targets(),
    )


@pytest.mark.parametrize("loss", [Loss(), Loss(label_smoothing=0.1, scale=0.25, softcap=4.0)])
def test_a_head_that_keeps_part_of_each_row_in_registers(loss, monkeypatch):
    classes, launched = 91, []
    predicted = lookup.predicted

    def keeping(task):
        if task.kernel.name != "linear_cross_entropy":
            return predicted(task)
        launched.append(task)
        return [task.default().replace(BLOCK_N=16, KEEP=3)]

    monkeypatch.setattr(lookup, "predicted", keeping)
    check(
        lambda *args: linear_cross_entropy_variant(*args, loss),
        lambda *args: torch_loss(functional.linear(*args[:3]), *args[3:], loss),
        [randn(ROWS, HIDDEN), randn(classes, HIDDEN), randn(classes)],
        targets(),
        randn(classes).abs(),
    )
    assert launched


@both
def test_backward_twice_changes_nothing(ours, torchs, make):
    leaves = [t.requires_grad_() for t in make()]
    for reduction in ("mean", "none"):
        loss = ours(*leaves, targets(), reduction=reduction)
        grad = torch.full_like(loss, 3)
        grads = [torch.autograd.grad(loss, leaves, grad, retain_graph=True) for _ in range(2)]
        torch.testing.assert_close(*grads, rtol=0, atol=0)
        torch.testing.assert_close(leaves, make(), rtol=0, atol=0)
        assert grad.eq(3).all()


@both
def test_autocast(ours, torchs, make):
    tensors = make(torch.half if make is logits else torch.float32)
    with torch.autocast(DEVICE, torch.half):
        found = [results(f, tensors, targets()) for f in (ours, torchs)]
    torch.testing.assert_close(*found, rtol=5e-3, atol=2e-3)


def test_small_fp16_gradients_survive_until_the_loss_is_scaled():
    x, w, bias = (t / 8 for t in head(torch.half))
    bias[0], target = 18, torch.zeros_like(targets())
    grads = [
        results(lambda *args, f=f: f(*args).float() * 2**16, tensors, target)[2][1:].float()
        for f, tensors in ((fused, [x, w, bias]), (unfused, [t.double() for t in (x, w, bias)]))
    ]
    assert (grads[0] - grads[1]).norm() < 0.01 * grads[1].norm()


def test_only_wanted_gradients_are_made(monkeypatch):
    products, product = [], _linear_cross_entropy._product

    def counted(out, *args, **kwargs):
        products.append(len(out))
        product(out, *args, **kwargs)

    monkeypatch.setattr(_linear_cross_entropy, "_product", counted)
    x, w, bias = head()
    with torch.no_grad():
        loss = fused(x.requires_grad_(), w, bias, targets())
    torch.testing.assert_close(loss, unfused(x, w, bias, targets()))
    assert not products
    fused(x, w, bias, targets()).backward()
    assert sum(products) == ROWS


@both
@pytest.mark.skipif(DEVICE == "cuda", reason="a device-side assert ends the process's use of CUDA")
@pytest.mark.parametrize("bad", [CLASSES, -1, 2**40])
def test_a_target_out_of_range(ours, torchs, make, bad):
    for function in (ours, torchs):
        with pytest.raises(IndexError, match="out of bounds"):
            function(*make(), targets(bad), randn(CLASSES))


@both
@pytest.mark.parametrize(
    "mistake",
    [
        {"target": targets()[1:]},
        {"weight": randn(3)},
        {"reduction": "max"},
        {"label_smoothing": 2.0},
        {"ignore_index": -100.0},
    ],
)
def test_mistakes_raise_torchs_exception(ours, torchs, make, mistake):
    ours(*make(), targets())
    with pytest.raises((RuntimeError, TypeError, ValueError)) as theirs:
        torchs(*make(), **{"target": targets()} | mistake)
    with pytest.raises(theirs.type):
        ours(*make(), **{"target": targets()} | mistake)


@both
def test_what_is_not_covered_goes_to_torch(ours, torchs, make, monkeypatch):
    def second_derivative(function):
        leaves = [t.requires_grad_() for t in make()]
        first = torch.autograd.grad(function(*leaves, targets()), leaves, create_graph=True)
        return torch.autograd.grad(first[0].square().sum(), leaves)

    for use in (
        second_derivative,
        lambda f: f(*make(), logits()[0].softmax(-1)),
        lambda f: f(*make(torch.float64), targets()),
        lambda f: f(make()[0].expand(2, -1, -1), *make()[1:], targets(0).new_zeros(2, CLASSES)),
    ):
        monkeypatch.setenv("TUNEKIT_STRICT", "1")
        with pytest.raises(UnsupportedError):
            use(ours)
        monkeypatch.delenv("TUNEKIT_STRICT")
        torch.testing.assert_close(use(ours), use(torchs))


@both
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_full_graph(ours, torchs, make, reduction):
    torch.compiler.reset()
    backend = "inductor" if DEVICE == "cuda" else "aot_eager"
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend=backend)
    x, *rest = make()
    for rows in (5, 4):
        check(
            compiled,
            torchs,
            [x[:rows].clone(), *rest],
            targets()[:rows].clone(),
            reduction=reduction,
        )


@pytest.mark.parametrize("name", ["cross_entropy", "linear_cross_entropy"])
def test_opcheck(name):
    settings = -100, 0.0, 1.0, None
    if name == "cross_entropy":
        given = logits()[0].requires_grad_(), targets(), None, None, *settings, False
    else:
        leaves = [t.requires_grad_() for t in head()]
        given = *leaves, targets(), None, torch.float32, True, [True] * 3, *settings
    report = torch.library.opcheck(getattr(torch.ops.tunekit, name).default, given)
    assert set(report.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("function", "make", "expected"),
    [
        (functional.cross_entropy, logits, {"cross_entropy": 5, "cross_entropy_backward": 5}),
        (fused, head, {"linear_cross_entropy": 5}),
    ],
)
def test_it_is_recorded(tmp_path, function, make, expected):
    with tunekit.record(tmp_path / "w.json"):
        results(function, make(), targets())
    rows = dict.fromkeys(expected, 0)
    for entry in file.read(tmp_path / "w.json"):
        rows[entry.kernel] += entry.shape[0] * entry.calls
    assert rows == expected


@pytest.mark.gpu
def test_more_than_2_to_the_31_logits():
    x = torch.randn(43000, 50257, dtype=torch.bfloat16, device=DEVICE)
    target = torch.randint(50257, (len(x),), device=DEVICE)
    ours = results(lambda x: cross_entropy(x, target, reduction="none")[-9:], [x])
    truth = results(functional.cross_entropy, [x[-9:].float()], target[-9:], reduction="none")
    torch.testing.assert_close([ours[0], ours[1][-9:]], [t.bfloat16() for t in truth])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.half])
def test_a_large_head_never_holds_its_logits(dtype):
    tensors = [randn(*shape, dtype=dtype) / 4 for shape in ((16384, 64), (50257, 64), (50257,))]
    target = torch.randint(50257, (16384,), device=DEVICE)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    ours = results(lambda *args: fused(*args) * 1024, tensors, target)
    assert torch.cuda.max_memory_allocated() - before < 16384 * 50257
    truth = results(lambda *args: unfused(*args) * 1024, [t.float() for t in tensors], target)
    for got, true in zip(ours, truth, strict=True):
        assert (got - true).norm() <= torch.finfo(dtype).eps * true.norm()


@both
@pytest.mark.gpu
def test_graph_capture(ours, torchs, make):
    tensors, target, graph = make(), targets(), torch.cuda.CUDAGraph()
    results(ours, tensors, target)
    with torch.cuda.graph(graph):
        captured = results(ours, tensors, target)
    target.copy_(target.flip(0))
    graph.replay()
    torch.testing.assert_close(captured, results(torchs, tensors, target))
