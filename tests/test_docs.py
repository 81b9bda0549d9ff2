"""The manual's code blocks and the examples run."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import jax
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


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_example(example, capsys):
    if example.stem == "train_nnx":
        pytest.importorskip("flax.nnx", reason="flax lags the newest jax", exc_type=ImportError)
    runpy.run_path(str(example))
    output = capsys.readouterr().out
    assert output and "nan" not in output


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
        ("orbax.checkpoint", "checkpoint", lambda: jo.minimize_many(abs, [1.0], checkpoint="saved")),
    ],
)
def test_a_missing_extra_gives_the_install_command(module, extra, call, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=re.escape(f'pip install ".[{extra}]"')):
        call()
