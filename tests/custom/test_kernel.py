import dataclasses
import json
import pickle
import runpy
import shutil
import subprocess
import sys
import threading

import pytest
import rich.console
import torch
import triton
import triton.language as tl

import tunekit
from tests.evaluate import fakes
from tests.support import (
    DTYPES,
    ROOT,
    cli,
    cli_json,
    environment,
    launch,
    local_device,
    sample,
)
from tunekit.core.binary import specialize
from tunekit.core.kernel import Task
from tunekit.core.launch import Launch
from tunekit.core.settings import Settings
from tunekit.custom.loading import resolve
from tunekit.evaluate.case import SampleCase
from tunekit.evaluate.check import Checker
from tunekit.evaluate.child import Child, ChildError
from tunekit.evaluate.machine import Machine
from tunekit.evaluate.remote import RemoteGpu
from tunekit.model import catalog
from tunekit.model.resources import least_shared_bytes
from tunekit.search import identity
from tunekit.search.tuner import Tuner, versions
from tunekit.store import winners

EXAMPLE = ROOT / "examples" / "rmsnorm.py"
RMSNORM = runpy.run_path(str(EXAMPLE))["RMSNORM"]
MODEL = {"device": "h100-sxm", "mode": "model", "trials": 1}
QUICK = ("--device", "h100-sxm", "--mode", "model", "--trials", 2)


def task_of(kernel, shape=None, dtype="fp16", device=None):
    found, device = resolve(kernel), device or catalog.find("h100-sxm")
    return Task(found, found.problem(device, shape, dtype), device)


def changed(**fields):
    return dataclasses.replace(RMSNORM, **fields)


@pytest.fixture(autouse=True)
def own_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def test_the_example_is_modeled_and_explained_outside_the_checkout(tmp_path):
    (tmp_path / "my norm.py").write_text(EXAMPLE.read_text() + "print('noise')\n")
    study = cli_json("tune", "my norm.py:RMSNORM", "--shape", "512x8192", *QUICK, cwd=tmp_path)
    assert (study["kernel"], study["source"]) == ("rmsnorm", "modeled")
    assert study["best"]["config"].keys() == {"BLOCK_M", "num_warps", "num_stages"}
    assert study["best"]["resources"]["compiled"]
    assert study["trials"][-1]["reason"].startswith("registers")

    (tmp_path / "mine").mkdir()
    shutil.copy(EXAMPLE, tmp_path / "mine")
    knobs = ("--config", "BLOCK_M=64,num_warps=1,maxnreg=64", "--device", "h100-sxm")
    # As for the installed command, the current folder is not on the path.
    told = cli_json("explain", "mine.rmsnorm:RMSNORM", *knobs, cwd=tmp_path, PYTHONSAFEPATH="1")
    assert not told["feasible"]
    assert told["reason"].startswith("registers")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", ["1x1", "13x577"])
def test_the_example_is_right(shape, dtype):
    task = task_of(f"{EXAMPLE}:RMSNORM", shape, dtype, local_device())
    case, tensors = SampleCase.of(task), sample(task)
    checker = Checker(case.expected(tensors), case.baselines()["torch"](tensors), case.unit)
    for config in task.space().configs[::5]:
        checker.poison(tensors)
        assert checker.complaint(tensors)
        launch(task, config, tensors)
        assert checker.complaint(tensors) is None


def test_the_worker_gets_files_lambdas_and_closures():
    def times(factor):
        return changed(reference=lambda x, weight: {"y": factor * x.float() * weight})

    child = Child(f"{fakes.__name__}:Referee")

    def ask(kernel):
        task = task_of(kernel, "2x4")
        return child.call("answers", SampleCase.of(task), limit_s=120)

    try:
        assert ask(times(3)) == ("torch.float16", 12, 12)
        assert ask(f"{EXAMPLE}:RMSNORM") == ("torch.float16", 2, pytest.approx(2))
        with pytest.raises(ChildError, match=r"the shape \(4,\) for y, not \(2, 4\)"):
            ask(changed(reference=lambda x, weight: weight))
        with pytest.raises(ChildError, match="2 results for y"):
            ask(changed(reference=lambda x, weight: (x, x)))
    finally:
        child.close()


def test_a_reference_that_has_been_used_can_still_be_sent():
    task = task_of(changed(reference=lambda x, weight: x * weight), "2x4")
    tensors = sample(task)
    case = SampleCase.of(task)
    expected = case.expected(tensors)["y"]
    assert torch.equal(pickle.loads(pickle.dumps(case)).expected(tensors)["y"], expected)


SCRIPT = """
import triton, triton.language as tl, tunekit
from triton.language import constexpr, sigmoid
SHIFT = tl.constexpr(2.0)
@triton.jit
def shifted(values):
    return sigmoid(values) + SHIFT
def make(scale):
    @triton.jit
    def softmax(x, y, n, BLOCK: constexpr, KIND: constexpr = tl.float32):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(y + at, shifted(tl.load(x + at, at < n).to(KIND)) * scale, at < n)
    return tunekit.Kernel(
        softmax, shape={"n": 4096}, inputs={"x": ["n"]}, outputs={"y": lambda m: [m["n"]]},
        reference=lambda x: (x.sigmoid() + 2) * 3, space={"BLOCK": [128, 100]},
        grid=lambda m: triton.cdiv(m["n"], m["BLOCK"]),
        footprint=lambda m: {"load_bytes": 2 * m["BLOCK"], "store_bytes": 2 * m["BLOCK"]})
print(tunekit.tune(make(tl.constexpr(3.0)), device="h100-sxm", mode="model").to_json())
"""
# As IPython runs a cell: its source is in linecache and nowhere else.
CELL = f"""
import linecache
linecache.cache["<cell>"] = 0, None, {SCRIPT!r}.splitlines(True), "<cell>"
exec(compile({SCRIPT!r}, "<cell>", "exec"))
"""


@pytest.mark.parametrize("code", [SCRIPT, CELL], ids=["script with no main guard", "notebook"])
def test_a_kernel_that_no_child_could_import(tmp_path, code):
    (tmp_path / "script.py").write_text(code)
    command = [sys.executable, "script.py"]
    done = subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    study = json.loads(done.stdout)
    assert study["kernel"] == "user_softmax"
    statuses = {trial["config"]["BLOCK"]: trial["status"] for trial in study["trials"]}
    assert statuses == {128: "ok", 100: "compile_error"}


def test_without_a_footprint_it_is_measured_and_not_modeled(tmp_path):
    kernel = changed(footprint=None, space={"BLOCK_M": [1, 32, 64]})
    with pytest.raises(tunekit.InputError, match="rmsnorm has no footprint"):
        tunekit.tune(kernel, **MODEL)
    with Machine("h100-sxm", "model") as machine:
        machine.gpu = RemoteGpu(f"{fakes.__name__}:Worker")
        try:
            tuner = Tuner(machine.task(resolve(kernel), "1024x64", None, None), Settings(), machine)
            tuner.run()
        finally:
            machine.gpu.close()
    study = tuner.study()
    assert (study.source, study.best.config["BLOCK_M"]) == ("measured", 64)
    assert (study.best.predicted_us, study.best.resources.compiled) == (None, True)
    assert tunekit.load(study.save(tmp_path / "s.json")) == study
    assert winners.everything() == []


def test_a_file_that_names_code_does_not_import_it(tmp_path):
    (tmp_path / "trap.py").write_text("open('imported', 'w')")
    document = json.loads((ROOT / "tests/data/winners-v1.json").read_text())
    document["winners"][0]["kernel"] = "trap.py:KERNEL"
    (tmp_path / "w.json").write_text(json.dumps(document))
    done = cli("store", "import", "w.json", cwd=tmp_path)
    assert (done.returncode, (tmp_path / "imported").exists()) == (2, False)


def test_a_stored_search_follows_the_code_and_not_its_place(tmp_path):
    def code(text, name="k.py"):
        (tmp_path / name).write_text(text)
        task = task_of(f"{tmp_path / name}:KERNEL")
        return identity.describe(task, task.space(), "modeled", versions())["code"]

    text = SCRIPT.partition("print(")[0] + "KERNEL = make(tl.constexpr(3.0))"
    assert code(text) == code("# A comment.\n" + text, "moved.py")
    edits = [("", ""), ("+ SHIFT", "- SHIFT"), ("(2.0)", "(2.5)"), ("(3.0)", "(4.0)")]
    edits += [("tl.float32", "tl.float64"), ("* 3,", "* 4,")]
    assert len({code(text.replace(old, new)) for old, new in edits}) == len(edits)


@pytest.mark.parametrize(
    ("setup", "eps"),
    [
        ("class C: eps = 1", "C.eps"),
        ("class B: eps = 1\nclass C(B): pass", "C.eps"),
        ("class C:\n @staticmethod\n def eps(): return 1", "C.eps()"),
        ("class C:\n def __call__(self): return 1\nc = C()", "c()"),
        ("class C: pass\nc = C()\nc.eps = 1", "c.eps"),
        ("import argparse\nc = argparse.Namespace(eps=1, file=__file__)", "c.eps"),
        ("import numpy\nc = numpy.float32(1)", "c"),
        ("import torch\nc = torch.float16", "c.itemsize"),
        ("c = {(0, 1)}", "max(c)[-1]"),
    ],
)
def test_a_stored_search_follows_values_in_classes_and_objects(tmp_path, setup, eps):
    def code(setup, name="k.py"):
        text = EXAMPLE.read_text().replace('"eps": EPS', f'"eps": lambda meta: {eps}')
        (tmp_path / name).write_text(text + setup)
        task = task_of(f"{tmp_path / name}:RMSNORM")
        return identity.describe(task, task.space(), "modeled", versions())["code"]

    assert code(setup) == code("# A comment.\n" + setup, "moved.py")
    assert code(setup) != code(setup.replace("16", "32").replace("1", "2"))


def test_a_stored_search_ignores_the_state_of_installed_packages():
    console = rich.console.Console()
    task = task_of(changed(grid=lambda meta: console.log("grid") or meta["rows"]))
    before = identity.describe(task, task.space(), "modeled", versions())
    console.width = 33
    assert identity.describe(task, task.space(), "modeled", versions()) == before


def test_constexpr_functions_reach_the_compilers(tmp_path, pool):
    helper = """
from triton import next_power_of_2
@triton.constexpr_function
def width(block):
    return next_power_of_2(block)
"""
    text = SCRIPT.partition("print(")[0].replace("arange(0, BLOCK)", "arange(0, width(BLOCK))")
    (tmp_path / "k.py").write_text(text + helper + "KERNEL = make(tl.constexpr(3.0))")
    task = task_of(f"{tmp_path}/k.py:KERNEL")
    build = pool.submit(task, task.default().replace(BLOCK=100)).result()
    assert (build.status, build.reason) == ("ok", None)


@triton.jit
def product(a, b, c, n, BLOCK: tl.constexpr):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    cols = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    total, k = tl.zeros((BLOCK, BLOCK), tl.float32), tl.arange(0, 64)
    for at in range(0, n, 64):
        left = tl.load(a + rows * n + at + k[None, :])
        total = tl.dot(left, tl.load(b + (at + k[:, None]) * n + cols), total)
    tl.store(c + rows * n + cols, total)


def test_a_dots_shared_memory_is_pruned_on_a_lower_bound(pool):
    kernel = tunekit.Kernel(
        product,
        shape={"n": 1024},
        inputs={"a": ("n", "n"), "b": ("n", "n")},
        outputs={"c": ("n", "n")},
        reference=lambda a, b: a @ b,
        space={"BLOCK": [64], "num_stages": [3, 20]},
        grid=lambda meta: (meta["n"] // meta["BLOCK"],) * 2,
        footprint=lambda meta: {
            "dot": (meta["BLOCK"], meta["BLOCK"], 64),
            "steps": meta["n"] // 64,
            "load_bytes": 2 * 64 * meta["BLOCK"] * meta["item_bytes"],
            "store_bytes": meta["BLOCK"] ** 2 * meta["item_bytes"],
        },
    )
    task = task_of(kernel)
    compiled = pool.submit(task, task.default()).result().usage
    bound = least_shared_bytes(task.footprint(task.default()), task.device.arch)
    assert 0 < bound <= compiled.shared_bytes
    fits, too_deep = tunekit.tune(kernel, dtype="fp16", **MODEL).trials
    assert (fits.resources.matrix_instruction, too_deep.reason[:6]) == ("wgmma", "shared")


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"function": print}, "needs a @triton.jit function"),
        ({"function": triton.heuristics({})(product)}, "no autotune or heuristics"),
        ({"shape": (4, 4)}, "shape must be a dict"),
        ({"shape": {"rows": 0, "cols": 4}}, "the size of rows"),
        ({"inputs": {}}, "inputs is empty"),
        ({"outputs": {"y": "rows"}}, "must be a tuple"),
        ({"outputs": {"y": ("row",)}}, "Did you mean rows"),
        ({"outputs": {"y": lambda meta: 3}}, "the shape of y"),
        ({"outputs": {"x": ("rows",)}}, "x is in both inputs and outputs"),
        ({"outputs": {"out": ("rows",)}}, "unknown parameter of rmsnorm 'out'"),
        ({"reference": lambda x: x}, r"inputs by name \(x, weight\)"),
        ({"reference": lambda x, weight, lock=threading.Lock(): x}, "cannot be sent"),  # noqa: B008
        ({"space": {"BLOCK_M": 4}}, "BLOCK_M needs a list"),
        ({"space": {"BLOCK_M": [1], "num_warp": [1]}}, "Did you mean num_warps"),
        ({"space": {"BLOCK_M": [1], "num_warps": [3]}}, "num_warps must be a power of two"),
        ({"space": {"BLOCK_M": range(10**4), "num_stages": range(10**4)}}, "the limit is"),
        ({"arguments": {"BLOCK_N": 4096}}, "parameter eps has no value"),
        ({"arguments": {"BLOCK_N": 4096, "eps": "tiny"}}, "eps must be a number"),
        ({"grid": (1,)}, "grid must be a function"),
        ({"grid": lambda meta: meta["n"]}, r"the grid \(test_kernel.py, line \d+\): KeyError: 'n'"),
        ({"grid": lambda meta: (0.5,)}, "the grid: a size must be a whole number"),
        ({"constraint": lambda meta: False}, "allows no config"),
        ({"footprint": lambda meta: None}, "at least load_bytes and store_bytes"),
        ({"footprint": lambda meta: {"load_bytes": 1, "store_bytes": -1}}, "store_bytes must be"),
        ({"footprint": lambda meta: {"load_bytes": 1, "store_bytes": 1, "step": 1}}, "mean steps"),
    ],
)
def test_a_malformed_kernel(fields, words):
    with pytest.raises(tunekit.InputError, match=words):
        tunekit.tune(changed(**fields), **MODEL)


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("gone.py:K", "", "gone.py: cannot be read: No such file"),
        ("no.such.module:K", "", "No module named 'no'"),
        ("k.py:K", "def (", "SyntaxError"),
        ("k.py:K", "\n1 / 0", r"k.py, line 2\): ZeroDivisionError"),
        ("k.py:K", "raise SystemExit(3)", "SystemExit"),
        ("k.py:K", "K = 3", "of type int, not a tunekit.Kernel. It defines no"),
        ("k.py:K", "import tunekit; K = tunekit.Kernel(print)", "line 1.*missing 6 required"),
        (f"{EXAMPLE}:K", "", "has no 'K'. Choose from: RMSNORM"),
        (str(EXAMPLE), "", "name a Kernel.*Choose from: RMSNORM"),
        (print, "", "must be a name or a tunekit.Kernel"),
    ],
)
def test_a_kernel_that_cannot_be_loaded(tmp_path, monkeypatch, name, text, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "k.py").write_text(text)
    with pytest.raises(tunekit.InputError, match=words):
        tunekit.tune(name, **MODEL)


@pytest.mark.parametrize(
    ("cols", "options", "told"),
    [
        (1024, {}, ("i32", 16)),
        (1000, {}, ("i32", 1)),
        (1, {}, ("constexpr", 1)),
        (1024, {"do_not_specialize": ["cols"]}, ("i32", 1)),
        (1, {"do_not_specialize": [4]}, ("i32", 1)),
        (1024, {"do_not_specialize_on_alignment": ["cols"]}, ("i32", 1)),
    ],
)
def test_integers_are_specialized_as_in_a_plain_launch(cols, options, told):
    task = task_of(changed(function=triton.jit(RMSNORM.function.fn, **options)), (64, cols))
    [step] = task.launches(task.default())
    found = {p.name: (p.type, p.divisor) for p in specialize(step).parameters}
    assert (found["cols"], found["rows"]) == (told, ("i32", 16))


def test_what_a_callback_prints_stays_out_of_the_json(tmp_path):
    text = EXAMPLE.read_text().replace("grid=lambda meta:", "grid=lambda meta: print('noise') or")
    (tmp_path / "k.py").write_text(text)
    done = cli("tune", "k.py:RMSNORM", *QUICK, "--json", cwd=tmp_path)
    assert json.loads(done.stdout)["kernel"] == "rmsnorm"
    assert "noise" in done.stderr


def test_scalars_get_the_types_that_triton_gives_them():
    @triton.jit
    def kernel(wide: tl.int64, precise: "tl.float64", small: tl.uint8, flag, plain):
        pass

    arguments = {"wide": 32, "precise": 0.5, "small": 3, "flag": True, "plain": 5}
    source = specialize(Launch(kernel, (1, 1, 1), arguments, tunekit.Config()))
    assert [parameter.type for parameter in source.parameters] == ["i64", "fp64", "u8", "u1", "i32"]
