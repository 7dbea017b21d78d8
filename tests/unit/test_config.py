import random
from pathlib import Path

import msgspec
import pytest

from control.model.config import Config, parse_config
from control.model.errors import GatewayError

SHIPPED = Path(__file__).parents[2] / "ceph-nvmeof.conf"
RENDERED = Path(__file__).parents[1] / "data/cephadm-rendered.conf"


def test_the_shipped_file_shows_the_defaults_and_binds_to_loopback():
    config, unknown = parse_config(SHIPPED.read_text())
    assert (config, unknown) == (Config(), [])
    assert config.gateway.addr == "127.0.0.1"


def test_the_file_that_cephadm_renders_loads_with_nothing_unknown():
    config, unknown = parse_config(RENDERED.read_text())
    assert unknown == []
    assert (config.gateway.group, config.gateway.enable_auth, config.spdk.cluster_connections) == ("grp1", False, 32)
    assert config.spdk.transport_tcp_options == {"in_capsule_data_size": 8192, "max_io_qpairs_per_ctrlr": 7}


@pytest.mark.parametrize(
    "respell",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\n\n"),
        lambda text: text.replace("\nport", "\n    PORT").replace("[gateway]", "[Gateway]"),
        lambda text: text.replace("False", "no").replace("True", "ON").replace("INFO", "info"),
        lambda text: text.replace("port = 5500", "port: 5500  # management"),
        lambda text: text.replace("5500", '"5500"').replace("False", "'False'").replace("8192", '"8192"'),
        lambda text: text.replace('8192, "max', '8192,\n    "max'),
    ],
)
def test_spelling_does_not_matter(respell):
    text = RENDERED.read_text()
    assert parse_config(respell(text)) == parse_config(text)


def test_quotes_stay_only_where_they_are_part_of_an_identity():
    config, _ = parse_config("""[gateway]\ngroup = "a"\naddr = "::1"\n[spdk]\ntgt_cmd_extra_args = "-m" "1" """)
    assert (config.gateway.group, config.gateway.addr, config.spdk.extra_args()) == ('"a"', "::1", ["-m", "1"])


def test_the_keys_that_a_newer_cephadm_renders_for_copy_are_known():
    text = "[spdk]\ncnc_enable = True\ncnc_rate_limiter_bytes = 1\ncnc_chunk_blocks = 512\ncnc_parallel_chunks = 8"
    assert parse_config(text) == (Config(), [])


def test_unknown_keys_are_reported_and_ignored():
    assert parse_config("[gateway]\nprot = 1\n[other]\nkey = 2") == (Config(), ["[gateway] prot", "[other] key"])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[gateway]\nport = 70000", "port"),
        ("[gateway]\nenable_auth = maybe", "enable_auth"),
        ("[gateway]\naddr = 10.0.0", "10.0.0"),
        ("[gateway]\nallowed_clients = 192.0.2.0/24, admin-host", "gateway. allowed_clients: 'admin-host'"),
        ("[nic]\nallowed_clients = 192.0.2.0/33", "nic. allowed_clients: '192.0.2.0/33'"),
        ("[gateway]\nport = 1\nport = 2", "already exists"),
        ("port = 1", "section"),
        ("[spdk]\niobuf_options = {small: 1}", "iobuf_options"),
        ("[spdk]\nlibrbd_core_mask = many", "librbd_core_mask"),
        ("[spdk]\ntgt_cmd_extra_args = 'open", "tgt_cmd_extra_args"),
        ("[spdk]\nbdevs_per_cluster = 1\nflat_bdevs_per_cluster = 1", "not both"),
    ],
)
def test_a_bad_value_is_refused_with_its_cause(text, cause):
    with pytest.raises(GatewayError, match=cause):
        parse_config(text)


def test_a_damaged_file_loads_or_is_refused_but_never_crashes():
    dice, original, refused = random.Random(1), RENDERED.read_text(), 0
    for _ in range(300):
        text = list(original)
        for _ in range(dice.randint(1, 4)):
            text[dice.randrange(len(text))] = dice.choice('[]{}=:#\n -0x"é\0')
        try:
            parse_config("".join(text))
        except GatewayError:
            refused += 1
    assert 0 < refused < 300


def test_every_key_is_documented():
    manual = (SHIPPED.parent / "docs/configuration.md").read_text()
    sections = [section.type for section in msgspec.structs.fields(Config) if section.name != "nic"]
    keys = {key for section in sections for key in section.__struct_fields__}
    assert {key for key in keys if f"`{key}`" not in manual} == set()
