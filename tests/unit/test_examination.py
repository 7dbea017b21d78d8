"""The doctor's findings that need what the lab lacks: NUMA, an IOMMU, Arm or a debug build."""

from control.target import examination


def machine(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def kinds(findings):
    return [finding.kind for finding in findings]


def test_cores_and_cards_on_different_numa_nodes(tmp_path):
    cpus = {f"devices/system/cpu/cpu{cpu}/node{cpu // 2}/cpulist": "" for cpu in range(4)}
    cards = {"class/net/near/device/numa_node": "0\n", "class/net/far/device/numa_node": "1\n"}
    sysfs = machine(tmp_path, cpus | cards | {"class/net/virtual/device/numa_node": "-1\n"})
    assert kinds(examination.placement(sysfs, {0}, {1}, ["near", "virtual", "absent"])) == []
    assert kinds(examination.placement(sysfs, {0}, {2}, ["near"])) == ["cross-numa"]
    assert kinds(examination.placement(sysfs, {0, 1}, set(), ["far"])) == ["cross-numa"]


def test_a_translating_iommu(tmp_path):
    modes = {"slow": "DMA-FQ\n", "quick": "identity\n"}
    sysfs = machine(tmp_path, {f"class/net/{card}/device/iommu_group/type": mode for card, mode in modes.items()})
    assert kinds(examination.iommu(sysfs, ["quick", "absent"])) == []
    assert kinds(examination.iommu(sysfs, ["slow"])) == ["iommu"]


def test_slow_builds():
    assert kinds(examination.build({"debug": True, "slow_atomics": False})) == ["debug-build"]
    assert kinds(examination.build({"debug": False, "slow_atomics": True})) == ["no-lse"]
