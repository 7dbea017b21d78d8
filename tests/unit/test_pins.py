"""The build's scripts, with the real apt and dpkg in a root of their own, against archives in folders."""

import hashlib
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import control

CHECKOUT = Path(__file__).parents[2]
PINNED = {"librados2": "20.2.4+ds-1", "python3": "3.14.2-1", "libc6": "2.42-1"}
NEWER = {"librados2": "20.2.5+ds-1", "python3": "3.15.0-1", "libc6": "2.43-1"}
TARBALL = "pool/main/c/ceph/ceph_20.2.4+ds.orig.tar.xz"


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


class Image:
    def __init__(self, home):
        self.home, self.root = home, home / "root"
        for folder in ("etc/apt/sources.list.d", "etc/apt/preferences.d", "var/lib/dpkg", "var/cache/apt", "var/log"):
            (self.root / folder).mkdir(parents=True)
        (self.root / "var/lib/dpkg/status").touch()
        (self.root / "etc/apt/sources.list.d/mirror.list").write_text(f"deb file:{home}/mirror/ forky main\n")
        (home / "apt.conf").write_text(
            f'Dir "{self.root}"; Dir::State::status "{self.root}/var/lib/dpkg/status"; APT::Sandbox::User root;'
            f'DPkg::Options {{ "--root={self.root}"; "--force-unsafe-io"; }};'
            "Acquire::AllowInsecureRepositories true; APT::Get::AllowUnauthenticated true;\n"
        )
        (home / "ceph/src/nvmeof/gateway").mkdir(parents=True)
        (home / "ceph/src/nvmeof/gateway/README").write_text("the source")
        self.tarball = Path(shutil.make_archive(home / "ceph", "xztar", home, "ceph"))
        pins = (CHECKOUT / "deploy/image/pinned-versions").read_text()
        pins += f"CEPH_VERSION=20.2.4+ds PYTHON_VERSION=3.14 CEPH_SHA256={sha256(self.tarball)}\n"
        (home / "pinned-versions").write_text(f"{pins}DATED_ARCHIVE=file:{home}/dated/\n")

    def publish(self, name, versions, tarball=False):
        archive, index = self.home / name, ""
        shutil.rmtree(archive, ignore_errors=True)
        (archive / TARBALL).parent.mkdir(parents=True)
        if tarball:
            shutil.copy(self.tarball, archive / TARBALL)
        for package, version in versions.items():
            source = "ceph" if package.startswith(("librados", "librbd")) else package
            fields = f"Package: {package}\nSource: {source}\nVersion: {version}\nArchitecture: all\n"
            fields += "Maintainer: test\nDescription: test\n"
            (archive / package / "DEBIAN").mkdir(parents=True)
            (archive / package / "DEBIAN/control").write_text(fields)
            self.run("dpkg-deb", "-Znone", "--build", archive / package, deb := archive / f"{package}.deb")
            index += f"{fields}Filename: {deb.name}\nSize: {deb.stat().st_size}\nSHA256: {sha256(deb)}\n\n"
        architecture = self.run("dpkg", "--print-architecture").stdout.strip()
        packages = archive / f"dists/forky/main/binary-{architecture}/Packages"
        packages.parent.mkdir(parents=True)
        packages.write_text(index)
        expiry = "Valid-Until: Sat, 08 Jan 2000 00:00:00 UTC\n" if name == "dated" else ""
        (archive / "dists/forky/Release").write_text(
            f"Codename: forky\nDate: Sat, 01 Jan 2000 00:00:00 UTC\n{expiry}Architectures: {architecture}\n"
            f"Components: main\nSHA256:\n {sha256(packages)} {len(index)} main/binary-{architecture}/Packages\n"
        )

    def run(self, *command, check=True, **variables):
        variables |= {"APT_CONFIG": self.home / "apt.conf", "DPKG_ROOT": self.root, "SOURCE": self.home / "source"}
        variables["PATH"] = f"{self.home}:{CHECKOUT}/deploy/image:{os.environ['PATH']}"
        result = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
        assert (result.returncode == 0) == check, result.stdout + result.stderr
        return result

    def installed(self):
        return dict(line.split() for line in self.run("dpkg-query", "--show").stdout.splitlines())


@pytest.fixture
def image(tmp_path):
    return Image(tmp_path)


def test_the_mirror_is_used_while_it_has_the_pinned_versions_in_any_revision(image):
    image.publish("mirror", revised := PINNED | {"librados2": "20.2.4+ds-3+b1", "libc6": "2.43-1"}, tarball=True)
    image.run("apt-install", *PINNED)
    assert image.installed() == revised
    image.run("fetch-source")
    assert (image.home / "source/README").read_text() == "the source"


@pytest.mark.parametrize("moved", ["librados2", "python3"])
def test_everything_comes_from_the_dated_archive_once_the_mirror_has_moved_on(image, moved):
    image.publish("mirror", PINNED | {"libc6": NEWER["libc6"]})
    image.run("apt-install", "libc6")
    image.publish("mirror", PINNED | {name: NEWER[name] for name in ("libc6", moved)})
    image.publish("dated", PINNED, tarball=True)
    image.run("apt-install", "librados2", "python3")
    assert image.installed() == PINNED
    image.run("fetch-source")


def test_the_build_fails_if_no_archive_has_the_pinned_versions(image):
    for archive in ("mirror", "dated"):
        image.publish(archive, NEWER)
    message = image.run("apt-install", "librados2", check=False).stderr
    assert "The dated archive has Ceph 20.2.5+ds-1" in message and "asks for 20.2.4+ds" in message
    assert image.installed() == {}


def test_a_mirror_that_is_down_is_not_replaced(image):
    image.publish("dated", PINNED)
    image.run("apt-install", "librados2", check=False)
    assert image.installed() == {}


def test_the_build_fails_on_a_package_of_another_ceph(image):
    image.publish("mirror", PINNED | {"librbd1": "20.2.40+ds-1"})
    assert "librbd1 20.2.40+ds-1" in image.run("apt-install", "librados2", "librbd1", check=False).stderr
    image.run("apt-install", "librbd1", OTHER_CEPH="yes")


def test_a_tarball_that_the_mirror_lacks_comes_from_the_dated_archive_and_is_checked(image):
    image.publish("mirror", PINNED)
    image.publish("dated", PINNED)
    assert "put a copy in deploy/image/source/" in image.run("fetch-source", check=False).stderr
    (image.home / "dated" / TARBALL).write_text("something else")
    assert "SHA-256" in image.run("fetch-source", check=False).stderr
    image.publish("dated", PINNED, tarball=True)
    image.run("fetch-source")
    assert (image.home / "source/README").read_text() == "the source"


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("pyproject.toml", '"wcwidth"', '"wcwidth>=9"'),
        ("pyproject.toml", '    "psutil",\n', ""),
        ("pyproject.toml", "[dependency-groups]", '[dependency-groups]\nnew = ["six"]'),
        ("deploy/image/pinned-versions", "PYTHON_VERSION=3", "PYTHON_VERSION=4"),
    ],
)
def test_a_lock_that_is_out_of_date_is_found(image, file, old, new):
    shutil.copytree(CHECKOUT / "deploy/image", image.home / "deploy/image", ignore=shutil.ignore_patterns("source"))
    shutil.copy(CHECKOUT / "pyproject.toml", image.home)
    command = image.home / "deploy/image/lock", "--check"
    image.run(*command)
    (image.home / file).write_text((CHECKOUT / file).read_text().replace(old, new))
    assert "make lock" in image.run(*command, check=False).stderr


def test_the_label_and_the_stand_in_header_have_the_right_versions():
    def find(pattern, file):
        return re.findall(pattern, (CHECKOUT / file).read_text())

    assert find(r"ARG VERSION=(.*)", "Dockerfile") == [control.__version__]
    pinned = find(r"CEPH_VERSION=([\d.]+)", "deploy/image/pinned-versions")
    assert find(r'CEPH_HEADERS_VERSION "(.*)"', "spdk/ceph/acconfig.h") == pinned
