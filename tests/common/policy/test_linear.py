import pytest
import torch
from torch.nn.functional import linear

from prime_common.policy.loading.linear import multiply


@pytest.mark.parametrize("with_bias", [False, True])
@pytest.mark.parametrize("rows", [(0,), (1,), (37,), (1, 37), (3, 5)])
def test_a_large_product_and_its_gradients_are_those_of_torch(rows, with_bias):
    torch.manual_seed(0)
    operands = [torch.randn(shape, requires_grad=True) for shape in ((*rows, 200), (400, 200), (400,))[: 2 + with_bias]]
    gradient = torch.randn(400, *rows).movedim(0, -1)
    ours, theirs = multiply(*operands), linear(*operands)
    found, expected = (torch.autograd.grad(outputs, operands, gradient) for outputs in (ours, theirs))
    torch.testing.assert_close((ours, *found), (theirs, *expected), atol=1e-4, rtol=1e-4)
