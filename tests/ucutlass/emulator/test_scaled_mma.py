"""The block-scaled mma.sync of sm_120a, against CuTe's layouts and the PTX manual's selectors."""

import pytest
import torch

from ucutlass.emulator import Emulator

pytestmark = pytest.mark.wide
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
FORMATS = {"mxfp8": 32, "mxfp4": 32, "nvfp4": 16}


@pytest.fixture
def emulator():
    torch.manual_seed(0)
    return Emulator(gpu="rtx-5090")


def operand(format, rows):
    """The bytes of its elements, those of each element's scale, and its values, all with K first."""
    k, group = 32 if format == "mxfp8" else 64, FORMATS[format]
    if format == "mxfp8":
        values = torch.randint(-4, 5, (k, rows)).float()
        codes = values.to(torch.float8_e4m3fn).view(torch.uint8)
    else:
        codes = torch.randint(16, (k, rows), dtype=torch.uint8)
        values = E2M1[codes.long()]
    if format == "nvfp4":
        scales = (torch.randint(1, 16, (k // group, rows)) / 4).to(torch.float8_e4m3fn)
    else:
        scales = (2.0 ** torch.randint(-3, 4, (k // group, rows))).to(torch.float8_e8m0fnu)
    bits = scales.view(torch.uint8).repeat_interleave(group, 0)
    return codes, bits, values * scales.float().repeat_interleave(group, 0)


@pytest.mark.parametrize("format", FORMATS)
def test_cutes_atoms_multiply_exactly(call, format):
    (a, sa, left), (b, sb, right) = operand(format, 16), operand(format, 8)
    d = torch.randint(-4, 5, (8, 16)).float()
    expected, reads = right.T @ left + d, {"a": a, "b": b, "sa": sa, "sb": sb}
    arguments = *reads.values(), d, list(FORMATS).index(format)
    assert call("scaled_mma.product", *arguments, reads=reads, scratch={"d": d}) == 0
    assert torch.equal(d, expected)


def test_the_selectors_choose_a_byte_and_the_lanes_of_each_quad(call):
    by_a, by_b, rows = torch.zeros(16, 8), torch.zeros(16, 8), torch.arange(16)[:, None]
    assert call("scaled_mma.selected", by_a, 1, scratch={"d": by_a}) == 0
    assert call("scaled_mma.selected", by_b, 0, scratch={"d": by_b}) == 0
    assert torch.equal(by_a, (2.0 ** (rows % 8 * 4 + 2 + rows // 8)).expand(16, 8))
    assert torch.equal(by_b, (2.0 ** (torch.arange(8) * 4 + 3 - 32)).expand(16, 8))
