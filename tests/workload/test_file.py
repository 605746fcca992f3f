import gc
import gzip
import subprocess
import sys
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import DATA, environment
from tunekit import Config, InputError
from tunekit.workload import file
from tunekit.workload.file import Entry

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

HEADER = "kernel,shape,dtype,calls,bias\n"
CLEAN = HEADER + "gemm,16x32x64,bf16,64,true\nsoftmax,8x128,,,\n"
ENTRIES = [
    Entry("gemm", (16, 32, 64), "bfloat16", Config(bias=True), 64),
    Entry("softmax", (8, 128), None, Config(), 1),
]
SOFTMAX = '{"kernel": "softmax", "shape": [8, 128]}'


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "workload.txt"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return file.read(path)

    return read


@pytest.mark.parametrize("name", ["workload-v1.json", "workload-v1.csv"])
def test_the_kept_samples(name):
    assert file.read(DATA / name) == [
        Entry("gemm", (16, 4096, 4096), "bfloat16", Config(), 64),
        Entry(
            "gemm",
            (768, 3072, 512),
            "float32",
            Config(layout="tn", batch=12, precision="tf32"),
            1200,
        ),
        Entry("gemm", (512, 3072, 768), "float16", Config(bias=True, activation="gelu"), 12),
        Entry("softmax", (6144, 512), None, Config(), 1),
        Entry("layernorm_backward", (512, 768), "float32", Config(), 25),
    ]


VARIANTS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";")
    .replace("16x32x64", "16,32,64")
    .replace(";64;", ";64,00;"),
    "tabs": CLEAN.replace(",", "\t"),
    "excel": ("sep=;\n" + CLEAN.replace(",", ";")).replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac": CLEAN.replace("\n", "\r"),
    "utf-16": CLEAN.encode("utf-16"),
    "gzip": gzip.compress(CLEAN.encode()),
    "code page": ("Modèle\n" + CLEAN).encode("cp1252"),
    "capitals": CLEAN.upper(),
    "spaces": CLEAN.replace(",", " , ").replace("16x32x64", '"16, 32, 64"'),
    "blanks": "\n,,,,\n" + CLEAN.replace("\n", ",,\n\n , ,,\n"),
    "titles": '[draft] "BERT\nKernel, shape and more\n\n' + CLEAN,
    "dated title": "[2026-01-02] BERT\n" + CLEAN,
    "joined": f"{HEADER}\ufeff{CLEAN}".encode("utf-8-sig"),
    "number of calls": CLEAN.replace("calls", "# Calls"),
    "filled down": CLEAN.replace(",,,", ",,,FALSE"),
    "comments": CLEAN + "# later\n#gemm,1x1x1,bf16,1,\n" + HEADER,
    "reordered": "Note,calls,bias,shape,kernel,dtype\n#1,64.0,yes,16×32×64,gemm,torch.bfloat16\n"
    '"two\nlines",,-,8 128,softmax\n# the end',
    "index": ",kernel,shape,dtype,calls,bias\n0,gemm,16x32x64,bf16,6.4E+01,1\n1,softmax,8x128,,,",
    "line break in a heading": CLEAN.replace("calls", '"# of\ncalls"'),
    "title with an open quote": '"BERT\n' + CLEAN,
    "options cell": "kernel,shape,dtype,calls,options\n"
    "gemm,16x32x64,bf16,64,bias=true\nsoftmax,8x128",
    "json": '[{"Kernel": "GEMM", "shape": "16x32x64", "dtype": "BF16", "calls": 64.0,\r\n'
    f' "Options": {{"Bias": "TRUE"}}, "_why": [1]}}, {SOFTMAX},]',
    "pasted json": '\xa0[{"kernel": "gemm", "shape": "16x32x64", "dtype": "bf16", "calls": 64,\n'
    f'\xa0\xa0"bias": true}}, {SOFTMAX}]',
    "flat json": (
        '[{"kernel": "gemm", "shape": [16.0, "32", 64], "dtype": "bf16", "calls": "64", '
        f'"bias": true, "layout": null}}, {SOFTMAX}]'
    ).encode("utf-16"),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_other_ways_to_write_the_same(read, name):
    assert read(VARIANTS[name]) == ENTRIES


@pytest.mark.parametrize(
    "text", ["1,234,000", "1.234.000", "1 234 000", "1.234.000,00", "1.234E+06"]
)
def test_large_counts_that_have_one_reading(read, text):
    assert read(f"kernel;shape;calls\nsoftmax;8x8;{text}")[0].calls == 1_234_000


def test_duplicates_are_kept(read):
    assert read(CLEAN + CLEAN) == ENTRIES * 2


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("gem,1x1x1", "unknown kernel 'gem'. Did you mean gemm"),
        ("evil.py:KERNEL,1x1", "unknown kernel"),
        ("#REF!,1x1", "unknown kernel"),
        (",1x1", "the kernel is missing"),
        ("gemm", "the shape is missing: expected MxNxK"),
        ("gemm,16x32", "expected MxNxK"),
        ("softmax,0x5", "at least 1"),
        ("softmax,1x4294967296", "an axis has at most"),
        ('softmax,"4,096"', "thousands separators"),
        ('gemm,"2,304x768"', "thousands separators"),
        ("gemm,16 384x512", "thousands separators"),
        ("gemm,16,32,64,bf16,64", "column without a heading"),
        ("gemm,1x1x1,int3", "unknown dtype 'int3'.*bf16"),
        ("gemm,1x1x1,,0", "calls must be a whole number from 1"),
        ("gemm,1x1x1,,1.5", "calls must be"),
        ("gemm,1x1x1,,-", "calls must be"),
        ("gemm,1x1x1,,1e13", "calls must be"),
        ("gemm,1x1x1,,1.234", "'1.234' is ambiguous"),
        ('gemm,1x1x1,,"1,000"', "'1,000' is ambiguous"),
        ("gemm,1x1x1,,,maybe", "unknown bias 'maybe'.*false, true"),
        ("softmax,1x1,,,true", "softmax has no option bias"),
        ('gemm,1x1x1,,,"true\nsoftmax,1x1', "never closed"),
        ("gemm," + "1" * 200_000, "not valid CSV"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_row_is_named_by_its_line(read, row, cause):
    above = f'A title\n\n{HEADER}"softmax\n",8x8\n,,\n'
    with pytest.raises(InputError, match=f"workload.txt: line 7: .*{cause}"):
        read(f"{above}{row}\n".replace("\n", "\r\n"))


def item(rest):
    return f'[\n{SOFTMAX},\n\n{{"kernel": "gemm",\n"shape": [1, 1, 1], {rest}}}]'


BAD = {
    "the file is empty": " \n",
    "the workload is empty": HEADER,
    "lists no problem": "[ ]",
    "line 2: unknown column 'cals'. Did you mean calls": "\nkernel,shape,cals\n",
    "line 1: unknown column 'kernal'": "kernal,shape\n",
    "the header has no column shape": "kernel,M,N,K\ngemm,1,1,1",
    "line 2: calls is given twice": "kernel,shape,calls,Calls\nsoftmax,1x1,2,3",
    "line 1: a problem comes before the header on line 2": "gemm,1x1x1\n" + CLEAN,
    "not a workload: expected a JSON list, or CSV": "gemm,1x1x1\n",
    "item 2: unknown column 'dtyp'": item('"dtyp": "fp16"'),
    "item 2: unknown option 'layuot'": item('"options": {"layuot": "nn"}'),
    "item 2: options must be like": item('"options": [1]'),
    "item 2: unknown layout": item('"options": {"layout": {"a": 1}}'),
    "item 2: calls is given twice": item('"calls": 1, "calls": 2'),
    "item 2: calls must be": item('"calls": true'),
    "item 2: calls must be a whole number.*nan": item('"calls": NaN'),
    "precision is for float32; give that dtype": item('"precision": "tf32"'),
    "precision is for float32, not float16": item('"precision": "tf32", "dtype": "half"'),
    "line 5, column 29: not valid JSON": item('"calls" 2'),
    "line 2, column 1: not valid JSON: Expecting ','": f"[{SOFTMAX}\n{SOFTMAX}]",
    "not valid JSON: Extra data": f"[{SOFTMAX}] []",
    "not valid JSON: Expecting value": f"[{SOFTMAX},",
    "item 1: expected an object": "[3]",
    "this is a JSON object": SOFTMAX,
    "this is a study": (DATA / "study-v1.json").read_bytes(),
    "nested too deeply": "[" * 100_000,
    "thousands of digits": item('"calls": ' + "9" * 5000),
    "save it as CSV": b"PK\x03\x04\x14\0\x06\0",
    "more than 100 columns": "kernel,shape" + ",note" * 99,
    "binary file": bytes(range(256)),
    "truncated or damaged": gzip.compress(CLEAN.encode())[:30],
    "larger than 4 MiB": gzip.compress(b" " * (file.MAX_BYTES + 1)),
    "more than 10000 rows": HEADER + "softmax,1x1\n" * 300_000,
    "10000 rows, which is the limit": "[" + "{}," * 1_000_000 + "{}]",
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_file_is_refused_quickly(read, cause):
    # Or the time would include collections over all that earlier tests have imported.
    gc.collect()
    gc.freeze()
    start = time.process_time()
    with pytest.raises(InputError, match=f"workload.txt: .*{cause}"):
        read(BAD[cause])
    assert time.process_time() - start < 3


def test_an_unknown_column_is_skipped_with_a_warning(read):
    with pytest.warns(UserWarning, match="skips 'Owner', 'share'. It reads kernel, shape"):
        assert read("kernel,shape,Owner,# mine,share\nsoftmax,8x128,me,too,5%") == ENTRIES[1:]


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("header", "row"),
    [
        ('"time\n(us)",kernel,shape', "5,softmax,8x128"),
        ('kernel;"time\n(us)";shape', "softmax;5;8x128"),
        ('kernel,shape,"time\n(us)"', "softmax,8x128,5"),
    ],
)
def test_a_heading_may_hold_a_line_break(read, header, row, newline):
    text = f"A title\n{header}\n{row}\n".replace("\n", newline)
    with pytest.warns(UserWarning, match=r"skips 'time\\n\(us\)'"):
        assert read(text) == ENTRIES[1:]
    with pytest.raises(InputError, match="line 5: unknown kernel"):
        read(text + row.replace("softmax", "softmin"))


sizes = st.integers(1, 2**30)
calls = st.integers(1, file.MAX_CALLS)
dtypes = st.sampled_from([None, "bfloat16", "float16", "float32"])
options = st.fixed_dictionaries(
    {},
    optional={
        "layout": st.sampled_from(["nt", "tn"]),
        "batch": sizes,
        "bias": st.booleans(),
        "activation": st.sampled_from(["none", "gelu_tanh"]),
    },
).map(Config)
entries = st.builds(Entry, st.just("gemm"), st.tuples(sizes, sizes, sizes), dtypes, options, calls)
entries |= st.builds(
    Entry, st.just("softmax"), st.tuples(sizes, sizes), dtypes, st.just(Config()), calls
)


@given(st.lists(entries, min_size=1), st.sampled_from(["w.json", "w.CSV", "w.csv.gz", "w"]))
def test_what_is_written_reads_back(tmp_path_factory, listed, name):
    path = tmp_path_factory.getbasetemp() / name
    file.write(path, iter(listed))
    assert file.read(path) == listed
    content = gzip.decompress(path.read_bytes()) if name.endswith("gz") else path.read_bytes()
    assert content.startswith(b"kernel," if "csv" in name.lower() else b"[")


def test_reading_loads_no_torch():
    code = (
        "import sys, pathlib, tunekit.workload.file as file;"
        "file.read(pathlib.Path(sys.argv[1])); print('torch' in sys.modules)"
    )
    command = [sys.executable, "-c", code, DATA / "workload-v1.csv"]
    assert subprocess.check_output(command, env=environment(), text=True) == "False\n"
