"""The label in an encrypted volume's first MiB, by which any card tells the right key from a wrong one."""

import errno
import hmac
import secrets

import msgspec

from control.model.errors import GatewayError, require

MAGIC = b"CEPH-NIC-XTS\n"
DATA_OFFSET = 1 << 20

_FORMAT = 1


class _Label(msgspec.Struct):
    format: int
    block_size: int
    salt: str
    key_check: str


def _key_check(key: bytes, salt: str) -> str:
    return hmac.new(key, MAGIC + salt.encode(), "sha256").hexdigest()


def make(key: bytes, block_size: int) -> bytes:
    salt = secrets.token_hex(16)
    return MAGIC + msgspec.json.encode(_Label(_FORMAT, block_size, salt, _key_check(key, salt)))


def verify(block: bytes, key: bytes, block_size: int) -> None:
    try:
        label = msgspec.json.decode(block.removeprefix(MAGIC).rstrip(b"\0"), type=_Label)
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise GatewayError(errno.EUCLEAN, "The volume's encryption label is damaged") from None
    require(label.format == _FORMAT, "The volume was encrypted by a newer agent", errno.EUCLEAN)
    right = hmac.compare_digest(label.key_check.encode(), _key_check(key, label.salt).encode())
    require(right, "Wrong key: the volume was encrypted with another", errno.EKEYREJECTED)
    # The block is the cipher's unit, so any other size would decrypt to garbage.
    require(label.block_size == block_size, f"It was encrypted in {label.block_size}-byte blocks, not {block_size}")
