import random
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sky.model.gpu_names import _PLAIN_NAME, _parse, _parse_any, declared_gpus, matches, type_of

NAMES = {
    "NVIDIA GeForce GTX 1070 Ti": "1070Ti",
    "NVIDIA GeForce RTX 4070 Ti SUPER": "4070TiSUPER",
    "NVIDIA GeForce RTX 4090 Laptop GPU": "4090-Laptop",
    "GeForce GTX 1070 with Max-Q Design": "1070-Laptop",
    "NVIDIA RTX 5000 Ada Generation": "RTX5000-Ada",
    "NVIDIA RTX 2000 Ada Generation Laptop GPU": "RTX2000-Ada-Laptop",
    "NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition": "RTXPRO6000",
    "Quadro RTX 8000": "RTX8000",
    "Quadro P4000": "P4000",
    "NVIDIA RTX A2000 12GB": "A2000",
    "TITAN RTX": "TITANRTX",
    "Tesla V100-SXM3-32GB-H": "V100-32GB",
    "NVIDIA A800 80GB PCIe": "A800-80GB",
    "NVIDIAA100_SXM4_40GB": "A100",
    "GRID T4-16Q": "T4-16Q",
    "Orin (nvgpu)": "Orin",
    "TU104 [GeForce RTX 2080 Rev. A]": "2080",
    "TU102GL [Quadro RTX 6000/8000]": "RTX6000",
    "Device 20b5": "Device-20b5",
    "AMD Instinct MI300X OAM": "MI300X",
    "AMD Radeon RX 7900 XTX": "RX7900XTX",
    "AMD Radeon PRO W7900": "W7900",
    "NVIDIA A100 80GB PCIe MIG 1g.10gb": "A100-80GB-1g.10gb",
    "NVIDIA H100 NVL MIG 1c.3g.47gb": "H100-1c.3g.47gb",
}


@pytest.mark.parametrize(("reported", "expected"), NAMES.items())
def test_types_are_derived_by_rule(reported, expected):
    assert type_of(reported) == type_of(expected) == expected
    assert matches(reported, expected)
    assert matches(expected.lower().replace("-", ""), expected) or "g." in expected


def test_memory_tells_sizes_apart_when_the_name_does_not():
    assert type_of("NVIDIA A100-PG509-200", 40960) == "A100"
    assert type_of("NVIDIA A100-PG509-210", 81251) == "A100-80GB"
    assert type_of("NVIDIA T4", 15360) == "T4"


@pytest.mark.parametrize(
    ("requested", "gpu_type"),
    [
        ("gtx 1080-ti", "1080Ti"),
        ("Tesla-V100", "V100-32GB"),
        ("a100", "A100-80GB"),
        ("A100-40GB", "A100"),
        ("A100-80GB-SXM", "A100-80GB"),
        ("a100 80g", "A100-80GB"),
        ("H100-80GB", "H100"),
        ("H100-SXM", "H100"),
        ("RTXA6000", "A6000"),
        ("6000ada", "RTX6000-Ada"),
        ("7900xtx", "RX7900XTX"),
        ("A100-1g.10gb", "A100-80GB-1g.10gb"),
        ("1g.10gb", "H100-1g.10gb"),
    ],
)
def test_spellings_that_match(requested, gpu_type):
    assert matches(requested, gpu_type)


@pytest.mark.parametrize(
    "pair",
    [
        ("A100-40GB", "A100-80GB"),
        ("1080", "1080Ti"),
        ("L4", "L40"),
        ("L40", "L40S"),
        ("A10", "A100"),
        ("A10", "A10G"),
        ("A10", "A10-24Q"),
        ("RTX4000", "RTX4000-Ada"),
        ("RTX6000", "A6000"),
        ("RTX6000", "RTXPRO6000"),
        ("4090", "4090-Laptop"),
        ("A100-80GB", "A100-80GB-1g.10gb"),
        ("A100", "A100-1g.5gb"),
    ],
)
def test_different_gpus_never_match(pair):
    assert not matches(*pair)
    assert not matches(*reversed(pair))


def test_a_named_size_never_gets_another():
    assert not matches("A100-80GB", "A100")
    assert not matches("V100-16GB", "V100-32GB")


def test_any_text_gives_a_safe_resource_name():
    rng = random.Random(0)
    words = [*" ".join(NAMES).split(), *"[]()/+'\"$é_", "CPU", "memory", "_group_"]
    for _ in range(2000):
        name = type_of(rng.choice([" ", "", "-"]).join(rng.choices(words, k=rng.randint(0, 4))))
        assert re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9.-]*", name)
        assert name not in ("CPU", "GPU", "memory")


def test_declared_gpus_are_numbered_in_order_for_each_vendor():
    gpus = declared_gpus({"GTX 1080": 2, "MI210": 1, "a100-80gb": 1})
    assert [(gpu.id, gpu.type, gpu.vendor, gpu.selector, gpu.memory_mib) for gpu in gpus] == [
        ("declared-0", "1080", "nvidia", "0", None),
        ("declared-1", "1080", "nvidia", "1", None),
        ("declared-2", "MI210", "amd", "0", None),
        ("declared-3", "A100-80GB", "nvidia", "2", 81920),
    ]


@pytest.mark.parametrize("typed", ["RTXPRO6000WS", "RTXPRO6000-WK", "rtx-pro-6000-ws", "RTXPRO6000S", "RTXPRO6000SE"])
def test_an_abbreviated_edition_names_the_same_type(typed):
    assert matches(typed, type_of("NVIDIA RTX PRO 6000 Blackwell Workstation Edition"))
    assert not matches(typed, type_of("NVIDIA RTX PRO 5000 Blackwell"))


@settings(max_examples=1000)
@given(st.from_regex(_PLAIN_NAME, fullmatch=True))
def test_the_short_way_for_a_plain_name_agrees_with_the_full_rules(name):
    assert _parse(name) == _parse_any(name)
