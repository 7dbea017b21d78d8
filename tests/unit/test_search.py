"""Finding an unbound namespace's image while a pool is unwell."""

import asyncio
import errno
from types import SimpleNamespace

import pytest

from control.model.errors import GatewayError
from control.model.records import ImageId, ImageSpec
from control.store import search
from control.store.images import Provenance

UUID, IMAGE = "0f0e0d0c-0b0a-4908-8706-050403020100", ImageId(7, "", "1234")


class OnePool:
    """Stands in for `Images`. The pool has the marked image, and answers once it is `well`."""

    def __init__(self, name, fails):
        self.well, self.fails, self.waiting = asyncio.Event(), fails, 0
        self.directory = SimpleNamespace(
            pool_id={name: IMAGE.pool_id}.get,
            pool_ids=lambda: [IMAGE.pool_id],
            version=lambda *_: (name, 1),
            all_ids=lambda *_: [IMAGE],
        )

    def provenance(self, _image_id):
        return Provenance(own=frozenset({UUID}))

    async def threads(self, function, *arguments):
        if function is self.directory.version and not self.well.is_set():
            if self.fails:
                raise GatewayError(errno.EIO, "Ceph failed")
            self.waiting += 1
            await self.well.wait()
        return function(*arguments)


@pytest.mark.parametrize("fails", [False, True], ids=["hangs", "fails"])
@pytest.mark.parametrize("pool_name", ["rbd", "renamed"])
def test_an_image_is_found_once_its_pool_answers_and_retries_hold_one_thread(monkeypatch, pool_name, fails):
    monkeypatch.setattr(search, "_POOL_WAIT_SEC", 0.05)

    async def scenario():
        pool = OnePool(pool_name, fails)
        finder = search.Search(SimpleNamespace(state=SimpleNamespace(by_uuid={})), pool)
        namespace = SimpleNamespace(uuid=UUID, image=ImageSpec("rbd", "", "image"))
        for _ in range(3):
            with pytest.raises(GatewayError):
                await finder.image_for(namespace, None, Provenance())
        assert pool.waiting <= 1
        pool.well.set()
        await asyncio.sleep(0)
        assert await finder.image_for(namespace, None, Provenance()) == (IMAGE, True)

    asyncio.run(scenario())
