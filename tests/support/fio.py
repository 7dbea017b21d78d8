"""Verified I/O from the guest's kernel, for as long as something else goes on."""

import json

from .waiting import wait_for

_JOB = (
    "fio --name=job --ioengine=libaio --direct=1 --iodepth=4 --rw=randwrite --bs=16k --rate_iops=100 --time_based "
    "--runtime=3600 --verify=crc32c --verify_backlog=32 --verify_fatal=1 --verify_state_save=0 "
    "--output-format=json --output=/tmp/fio.json"
)


class GuestFio:
    """Any error fails the `with`. Afterwards `longest_pause_s` is the slowest command's latency."""

    def __init__(self, guest, device):
        self.guest, self.device, self.longest_pause_s = guest, device, None

    def _writes(self):
        script = f"test ! -e /tmp/fio.status || {{ cat /tmp/fio.*; exit 1; }}; cat /sys/block/{self.device[5:]}/stat"
        return int(self.guest.run(script).stdout.split()[4])

    def progress(self):
        goal = self._writes() + 50
        wait_for(lambda: self._writes() >= goal, "fio's writes", interval_s=0.3)

    def __enter__(self):
        job = f"{_JOB} --filename={self.device} & echo $! >/tmp/fio.pid; wait $!; echo $? >/tmp/fio.status"
        self.guest.run(f"rm -f /tmp/fio.*; (set +e; {job}) &>/tmp/fio.out &")
        self.progress()
        return self

    def __exit__(self, failure, *_):
        if failure:
            return
        self.progress()
        end = "kill -INT $(</tmp/fio.pid); until [ -e /tmp/fio.status ]; do sleep 0.1; done; cat /tmp/fio.json"
        report = self.guest.run(end).stdout
        (job,) = json.loads(report[report.index("{") :])["jobs"]
        assert job["error"] == 0
        assert job["read"]["total_ios"], "nothing was verified"
        self.longest_pause_s = max(job[kind]["lat_ns"]["max"] for kind in ("read", "write")) / 1e9
