"""The last check before a release, on archives made by hand from a small repository."""

import io
import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / ".ci" / "check_dist.py"
WHEEL, SDIST = "rlrs-1.2.3-cp310-abi3-manylinux_2_28_x86_64.whl", "rlrs-1.2.3.tar.gz"
SOURCES = {"python/rlrs/__init__.py", "rust/core/src/lib.rs", "Cargo.toml", "LICENSE"}
METADATA = {"METADATA", "RECORD", "WHEEL", "entry_points.txt", "licenses/LICENSE"}
WHOLE = {
    WHEEL: {"rlrs/__init__.py", "rlrs/_core.abi3.so", *(f"rlrs-1.2.3.dist-info/{name}" for name in METADATA)},
    SDIST: {*SOURCES, "PKG-INFO"},
}


@pytest.fixture
def check(tmp_path):
    """``check(archive, files, tag)`` packs the files, or writes bytes, and gives the faults found."""
    for name in [*SOURCES, "tests/test_a.py", ".ci/check_dist.py"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(SCRIPT, tmp_path / name)
    env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    options = {"cwd": tmp_path, "env": env | {"GIT_CONFIG_GLOBAL": os.devnull}, "capture_output": True}
    for arguments in (["init"], ["add", "."]):
        subprocess.run(["git", *arguments], check=True, **options)
    (tmp_path / "python/rlrs/untracked.py").touch()

    def run(archive, files, tag="v1.2.3"):
        if isinstance(files, bytes):
            (tmp_path / archive).write_bytes(files)
        elif archive.endswith(".whl"):
            with zipfile.ZipFile(tmp_path / archive, "w") as wheel:
                for name in files:
                    wheel.writestr(name, "")
        else:
            with tarfile.open(tmp_path / archive, "w:gz") as sdist:
                for name in files:
                    sdist.addfile(tarfile.TarInfo(f"rlrs-1.2.3/{name}"), io.BytesIO())
        command = [sys.executable, ".ci/check_dist.py", f"--tag={tag}", archive]
        result = subprocess.run(command, text=True, **options)
        assert result.returncode == bool(result.stderr)
        return [line.removeprefix(f"{archive} ") for line in result.stderr.splitlines()]

    return run


@pytest.mark.parametrize("archive", WHOLE)
def test_a_whole_archive_passes_with_its_tag_or_none(check, archive):
    assert check(archive, WHOLE[archive]) == check(archive, WHOLE[archive], tag="") == []
    assert check(archive, WHOLE[archive], "v1.2.4") == ["needs the tag v1.2.3, but the tag is v1.2.4"]


@pytest.mark.parametrize(
    ("archive", "missing", "extra"),
    [
        (WHEEL, "rlrs/_core.abi3.so", "rlrs/untracked.py"),
        (WHEEL, "rlrs/__init__.py", "tests/test_a.py"),
        (SDIST, "rust/core/src/lib.rs", "python/rlrs/untracked.py"),
    ],
)
def test_missing_and_stray_files_are_named(check, archive, missing, extra):
    assert check(archive, WHOLE[archive] ^ {missing, extra}) == [
        f"lacks {missing}",
        f"should not hold {extra}",
    ]


def test_a_wheel_for_one_python_is_refused(check):
    (fault,) = check(WHEEL.replace("abi3", "cp310"), WHOLE[WHEEL])
    assert "abi3" in fault


@pytest.mark.parametrize("archive", WHOLE)
def test_a_damaged_archive_gets_one_line(check, archive):
    (fault,) = check(archive, b"no archive")
    assert fault.startswith("cannot be read")
