"""The C kernel, built with other versions of libjpeg-turbo, from other places, and for arm64."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests import support
from tests.data.images import odd_images

SOURCES = sorted((support.ROOT / "algoperf/data/images/kernel").glob("*.c"))
FLAGS = ["-shared", "-fPIC", "-std=gnu11", "-ffp-contract=off", "-Wall", "-Wextra", "-Werror"]
USUAL = ["1x1.jpg", "2x1.jpg", "2x2.jpg", "1x1-grayscale.jpg", "2x2-restart1.jpg"]


def call(*command, cwd=support.ROOT, **variables):
    done = subprocess.run(
        command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


def build(folder, *flags, compiler="gcc"):
    call(compiler, *FLAGS, *flags, *SOURCES, "-ljpeg", "-lm", "-o", folder / "kernel.so")
    return folder / "kernel.so"


def compare(library, jpegs, python=(sys.executable,), **variables):
    return json.loads(call(*python, "-m", "tests.data.images.compare", library, jpegs, **variables))


def write_jpegs(folder, samplings):
    support.built_kernel()
    support.need(shutil.which("cjpeg"), "cjpeg, from libjpeg-turbo-progs")
    for sampling in samplings:
        for options in ([], ["-grayscale"], ["-progressive"], ["-restart", "1"]):
            content = odd_images.by_cjpeg("-sample", sampling, *options, width=163, height=107)
            (folder / f"{sampling}{''.join(options)}.jpg").write_bytes(content)
    return folder


@pytest.fixture(scope="module")
def jpegs(tmp_path_factory):
    return write_jpegs(tmp_path_factory.mktemp("jpegs"), odd_images.samplings())


def from_conda(folder, version):
    if not shutil.which("micromamba"):
        pytest.skip("needs micromamba, to fetch other versions of libjpeg-turbo")
    options = ["--yes", "--no-deps", "--override-channels", "--channel=conda-forge"]
    call("micromamba", "create", *options, "--prefix", folder / "conda", f"libjpeg-turbo={version}")
    return folder / "conda"


def flags_for(prefix):
    return f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "declined"),
    [
        (1005002, ["1x1-progressive.jpg", "1x2-progressive.jpg", "1x2-restart1.jpg", "1x2.jpg"]),
        (4000000, []),
    ],
)
def test_an_unknown_version_does_its_own_huffman_decoding(tmp_path, number, declined):
    (folder := tmp_path / "jpegs").mkdir()
    write_jpegs(folder, ["1x1", "1x2"])
    version = "LIBJPEG_TURBO_VERSION_NUMBER"
    support.write(
        tmp_path / "jpeglib.h",
        f"#include_next <jpeglib.h>\n#undef {version}\n#define {version} {number}\n",
    )
    findings = compare(build(tmp_path, f"-I{tmp_path}"), folder)
    assert not findings["has_own_decoder"]
    assert findings["passes_self_check"]
    assert (findings["wrong"], findings["with_seek_points"]) == ([], 0)
    assert [name for name in findings["declined"] if "gray" not in name] == declined


@pytest.mark.full
@pytest.mark.parametrize(
    "version",
    ["1.5.2", "1.5.3", "2.0.0", "2.0.3", "2.0.5", "2.1.0", "2.1.4", "3.0.0", "3.1.0", "3.2.0"],
)
def test_every_version_gives_pillows_pixels_or_declines(tmp_path, jpegs, version):
    findings = compare(build(tmp_path, "-O3", *flags_for(from_conda(tmp_path, version))), jpegs)
    assert (findings["version"], findings["wrong"]) == (version, [])
    assert findings["passes_self_check"]
    is_exact = version >= "2.0.5"
    assert findings["has_own_decoder"] == bool(findings["with_seek_points"]) == is_exact
    assert set(findings["declined"]).isdisjoint(USUAL)
    assert bool(findings["declined"]) != is_exact


@pytest.mark.full
def test_the_self_check_notices_an_older_library_than_the_headers(tmp_path, jpegs):
    new, old = from_conda(tmp_path / "new", "2.1.0"), from_conda(tmp_path / "old", "1.5.2")
    findings = compare(build(tmp_path, f"-I{new}/include", *flags_for(old)[1:]), jpegs)
    assert findings["wrong"]
    assert not findings["passes_self_check"]


@pytest.mark.full
@pytest.mark.parametrize("variable", ["CONDA_PREFIX", "HOMEBREW_PREFIX"])
def test_the_build_finds_a_package_managers_library(tmp_path, jpegs, variable):
    prefix = from_conda(tmp_path, "3.2.0")
    if variable == "HOMEBREW_PREFIX":  # Homebrew keeps a link to each package in opt/.
        (tmp_path / "opt").mkdir()
        (tmp_path / "opt/jpeg-turbo").symlink_to(prefix)
        prefix = tmp_path
    folders = [f"--build-lib={tmp_path}/lib", f"--build-temp={tmp_path}/temp"]
    variables = {"CONDA_PREFIX": "", variable: str(prefix)}
    call(sys.executable, "setup.py", "build_ext", *folders, **variables)
    (library,) = tmp_path.glob("lib/**/_native*.so")
    findings = compare(library, jpegs)
    assert (findings["version"], findings["wrong"]) == ("3.2.0", [])


def arm64_system(folder):
    """Unpacks Debian's Python and libjpeg-turbo for arm64, and changes nothing on this machine."""
    for name in ("lists/partial", "archives/partial"):
        (folder / name).mkdir(parents=True)
    settings = {
        "APT::Architecture": "arm64",
        "APT::Architectures": "arm64",
        "Dir::State": folder,
        "Dir::State::status": os.devnull,
        "Dir::Cache": folder,
    }
    apt = ["apt-get", "-qq", *(f"-o={name}={value}" for name, value in settings.items())]
    call(*apt, "update")
    packages = ["python3", "libjpeg-dev", "libstdc++6"]
    call(*apt, "install", "--download-only", "--no-install-recommends", *packages)
    for package in folder.glob("archives/*.deb"):
        call("dpkg-deb", "--extract", package, folder / "root")
    (version,) = (path.name[6:] for path in folder.glob("root/usr/lib/python3.*"))
    call(
        *(sys.executable, "-m", "pip", "install", "--no-compile", "--only-binary=:all:"),
        *(f"--platform=manylinux_2_{glibc}_aarch64" for glibc in (17, 28)),
        *(f"--python-version={version}", f"--target={folder}/packages"),
        *("-c", support.ROOT / "constraints.txt", "numpy", "pillow", "google-crc32c", "absl-py"),
    )
    return folder / "root"


@pytest.mark.full
def test_arm64_gives_the_same_pixels_and_seek_points_as_this_machine(tmp_path, jpegs):
    programs = ("qemu-aarch64", "aarch64-linux-gnu-gcc", "apt-get")
    if not all(map(shutil.which, programs)):
        pytest.skip("needs Debian's qemu-user, gcc-aarch64-linux-gnu and libc6-dev-arm64-cross")
    root = arm64_system(tmp_path)
    headers = [f"-idirafter{root}/usr/include{name}" for name in ("", "/aarch64-linux-gnu")]
    libjpeg = next(root.glob("usr/lib/*/libjpeg.so"))
    (only_libjpeg := tmp_path / "lib").mkdir()
    Path(only_libjpeg, libjpeg.name).symlink_to(libjpeg)
    library = build(tmp_path, "-O3", *headers, f"-L{only_libjpeg}", compiler=programs[1])
    python = ("qemu-aarch64", "-L", root, root / "usr/bin/python3")
    findings = compare(library, jpegs, python, PYTHONPATH=f"{tmp_path}/packages")
    assert (findings["wrong"], findings["declined"]) == ([], [])
    assert findings == compare(build(tmp_path, "-O3"), jpegs)
