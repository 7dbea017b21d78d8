"""Export marks: the entries of an image's metadata that name the namespaces made of it. The format is upstream's."""

from collections.abc import Callable
from dataclasses import dataclass

from control.store.ceph import OmapObject

MARKS_KEY = "metadata_NVME_IMAGE_IDENTIFICATION"
_SEPARATOR = "___"


@dataclass(frozen=True)
class Mark:
    """Old marks lack the last two fields."""

    group: str
    nqn: str = ""
    uuid: str = ""
    fsid: str = ""
    image_id: str = ""

    def __str__(self) -> str:
        return "_".join((self.group, self.nqn, self.uuid, self.fsid, self.image_id)).rstrip("_")

    def inherited(self, fsid: str, image_id: str) -> bool:
        """A clone, a copy or a mirror has its source's metadata. An old mark may be inherited without showing it."""
        return self.fsid not in ("", fsid) or self.image_id not in ("", image_id)


def parse_marks(value: bytes) -> list[Mark]:
    marks = []
    for entry in filter(None, value.decode(errors="replace").split(_SEPARATOR)):
        fields = entry.split("_")
        # When upstream rewrites an old mark, it fills the missing fields with this word.
        marks.append(Mark(*fields[:3], *("" if field == "None" else field for field in fields[3:5])))
    return marks


def rewrite_marks(header: OmapObject, rewrite: Callable[[list[Mark]], list[Mark]]) -> list[Mark]:
    while True:
        old = header.get(MARKS_KEY).get(MARKS_KEY, b"")
        marks = rewrite(parse_marks(old))
        new = _SEPARATOR.join(map(str, marks)).encode()
        if new == old or header.write({MARKS_KEY: old}, {MARKS_KEY: new} if new else {}, [] if new else [MARKS_KEY]):
            return marks
