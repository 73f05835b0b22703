import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGED = ("hydralm", "conf", "model", "kernels", "csrc")


def test_the_wheel_holds_every_source_file_and_trains_in_any_folder(runs, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for name in (*PACKAGED, "docs"):  # the package links to the page that `train --help` prints
        shutil.copytree(
            ROOT / name, source / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__")
        )
    expected = {
        str(Path("hydralm", path.relative_to(source / "hydralm" if name == "hydralm" else source)))
        for name in PACKAGED
        for path in (source / name).rglob("*")
        if path.is_file()
    }
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info" not in name} == expected
        assert wheel.read("hydralm/config/configuration.md") == (ROOT / "docs/configuration.md").read_bytes()
        wheel.extractall(site)

    run = f"import hydralm.cli as cli; assert cli.__file__.startswith({str(site)!r}); cli.main()"
    command = [sys.executable, "-c", run, "train", *runs.arguments("run", "train.steps=1")]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}, check=True)
    assert (tmp_path / "run" / "summary.json").exists()
