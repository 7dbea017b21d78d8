import re
from pathlib import Path

from control import __version__


def test_the_package_and_the_three_images_have_one_version():
    dockerfile = (Path(__file__).parents[2] / "Dockerfile").read_text()
    assert re.findall(r"ARG VERSION=(\S+)", dockerfile) == [__version__]
    assert re.findall(r"ARG VERSION\nLABEL org\.opencontainers\.image\.version=(\S+)", dockerfile) == ["${VERSION}"] * 3
