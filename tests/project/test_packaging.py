import subprocess
import sys
import zipfile
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder

ROOT = Path(__file__).resolve().parents[2]


def test_the_wheel_holds_every_module_and_runs_away_from_the_checkout(tmp_path):
    with zipfile.ZipFile(next(WheelBuilder(str(ROOT)).build(directory=str(tmp_path)))) as wheel:
        wheel.extractall(tmp_path)
        packed = set(wheel.namelist())
    assert {path.relative_to(ROOT / "src").as_posix() for path in (ROOT / "src").rglob("*.py")} <= packed
    assert "polyak/py.typed" in packed
    command = [sys.executable, "-c", "import polyak.cli; print(polyak.cli.__file__); polyak.cli.run(['--help'])"]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert printed.startswith(str(tmp_path.resolve()))
    assert "predict" in printed
