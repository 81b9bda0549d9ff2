"""The manual's code blocks and the examples run."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxopt2 as jo
from tests import jobs

ROOT = Path(__file__).parent.parent


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    jax.config.update("jax_enable_x64", False)


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda path: path.name
)
def test_page(page):
    text = page.read_text(encoding="utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), {})
    assert all((page.parent / target).exists() for target in re.findall(r"\]\(([\w./]+)\)", text))


# What each example must print: a pattern, its numbers, and how near. They come from theory where there is any.
PRINTED = {
    "compare_optimizers": [
        (r"SGD .* (\S+) to (\S+)", [0, 0], 0),
        (r"Adam .* (\S+) to (\S+)", [-0.046, -0.046], 0.02),
    ],
    "expected_error": [
        (r"0.0006 +(\S+).*\n0.002 +(\S+).*\n0.006 +(\S+)", [0.002176, 0.002164, 0.006491], 3e-4)
    ],
    "multi_start": [(r"(\d),096 CONVERGED", [4], 0), (r"value: (\S+)", [0], 1e-4)],
    "notes_descent": [
        (r"descent +(\d+) points.*\nBFGS +(\d+) .*\nNewton +(\d+)", [5264, 34, 21], 0),
        (r"bisection +(\S+)\nsecant +(\S+)\nnewton +(\S+)", [1, 1.618, 2], 0.1),
        (r"backward_euler +\[(\S+)", [0.048928], 1e-7),
        (r"entropy step: \[(\S+)", [1 / (1 + np.exp(-1) + np.exp(-2))], 1e-7),
        (r"Nesterov +\[(\S+) +(\S+)\]", [-0.4405789128, 0.1859781896], 1e-7),
    ],
    "notes_sgd": [
        (r"1e-05 +(\d+)", [305177], 0),
        (r"x\* = \[(\S+) +(\S+)\]", [-0.00935985, 1.26282343], 1e-7),
        (r"0.002 +100000 +(\S+).*\n0.0006 +100000 +(\S+)", [0.002164, 0.002176], 1e-6),
    ],
    "ridge_per_feature": [(r"(?s)Converged.*test loss: (\S+) with one penalty, (\S+)", [7.295, 5.5], 0.2)],
    "tracking": [(r"0.02 +(\S+).*\n0.07 +(\S+).*\n0.3 +(\S+)", [0.2601, 0.0567, 0.1776], 0.015)],
    "train_equinox": [(r"(?s)" + r".*?accuracy (\S+)%" * 3, [93] * 3, 6)],
    "train_flax": [(r"(?s)" + r".*?accuracy (\S+)%" * 3, [93] * 3, 6)],
    "train_nnx": [(r"(?s)" + r".*?accuracy (\S+)%" * 3, [93] * 3, 6)],
    "train_numpyro": [(r"Newton-CG, posterior mode: \[(\S+) +(\S+)", [-1.08, 1.32], 0.011)],
}


@pytest.mark.slow
@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_example(example, capsys):
    if example.stem == "train_nnx":
        pytest.importorskip("flax.nnx", reason="flax lags the newest jax", exc_type=ImportError)
    runpy.run_path(str(example))
    output = capsys.readouterr().out
    assert "nan" not in output
    for pattern, expected, tolerance in PRINTED[example.stem]:
        assert list(map(float, re.search(pattern, output).groups())) == pytest.approx(expected, abs=tolerance)


def test_the_launch_script(tmp_path):
    script = re.search(
        r'title="launch.py"\n(.*?)```', (ROOT / "docs/scale.md").read_text(encoding="utf-8"), re.DOTALL
    )[1]
    address = f"127.0.0.1:{jobs.free_port()}"
    processes = [jobs.python("-c", script, address, 2, process, stdout=subprocess.PIPE) for process in "01"]
    jobs.finish(*processes)
    first, second = (process.communicate()[0].partition(b"Ensemble")[2] for process in processes)
    assert first == second and b"10,000 runs" in first


@pytest.mark.parametrize(
    ("module", "extra", "call"),
    [
        ("matplotlib.pyplot", "plot", lambda: jo.plot.canvas.axes(None)),
        ("diffrax", "flow", lambda: jo.gradient_flow(lambda x: 1.2345 * x**2, 1.0, [1.0])),
        ("orbax.checkpoint", "checkpoint", lambda: jo.parallel.format1.read(ROOT, {})),
    ],
)
def test_a_missing_extra_gives_the_install_command(module, extra, call, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=re.escape(f'pip install ".[{extra}]"')):
        call()
