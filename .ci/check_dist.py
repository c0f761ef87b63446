"""Check that wheels and sdists hold every source file and nothing else, and have the tag's version."""

import argparse
import re
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
SDIST = ("python", "rust/core", "rust/python", "Cargo.toml", "pyproject.toml", "README.md", "LICENSE")


def tracked(*paths):
    listing = subprocess.check_output(["git", "ls-files", "-z", *paths], cwd=ROOT, text=True)
    return set(listing.split("\0")[:-1])


def contents(archive, version):
    """The files that it holds, and those that it should."""
    if archive.suffix == ".whl":
        with zipfile.ZipFile(archive) as wheel:
            found = set(wheel.namelist())
        metadata = ("METADATA", "RECORD", "WHEEL", "entry_points.txt", "licenses/LICENSE")
        expected = {name.removeprefix("python/") for name in tracked("python")} | {"rlrs/_core.abi3.so"}
        return found, expected | {f"rlrs-{version}.dist-info/{name}" for name in metadata}
    with tarfile.open(archive) as sdist:
        found = {member.name.partition("/")[2] for member in sdist if not member.isdir()}
    return found, tracked(*SDIST) | {"PKG-INFO"}


def faults(archive, tag):
    name = re.fullmatch(r"rlrs-([^-]+)(-cp310-abi3-.+\.whl|\.tar\.gz)", archive.name)
    if not name:
        return ["is neither an sdist of rlrs nor an abi3 wheel of it for Python 3.10 and later"]
    version = name[1]
    try:
        found, expected = contents(archive, version)
    except (EOFError, OSError, tarfile.TarError, zipfile.BadZipFile) as error:
        return [f"cannot be read: {str(error).splitlines()[0]}"]
    return [
        *([f"needs the tag v{version}, but the tag is {tag}"] if tag and tag != f"v{version}" else []),
        *(f"lacks {file}" for file in sorted(expected - found)),
        *(f"should not hold {file}" for file in sorted(found - expected)),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archives", nargs="+", type=Path)
    parser.add_argument("--tag", help="the release's tag, such as v1.2.3")
    given = parser.parse_args()
    lines = [f"{archive.name} {fault}" for archive in given.archives for fault in faults(archive, given.tag)]
    sys.exit("\n".join(lines) or None)


if __name__ == "__main__":
    main()
