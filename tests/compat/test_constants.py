"""A drop-in takes a number as a tensor, and never loses that tensor's derivative in silence."""

import pytest
import torch

from headway.compat import flash_attn, flash_attn_3, flash_attn_4, sdpa

CALLS = [
    (sdpa.scaled_dot_product_attention, "scale"),
    *(
        (x.flash_attn_func, name)
        for x in (flash_attn, flash_attn_3, flash_attn_4)
        for name in ("softmax_scale", "softcap")
    ),
]


@pytest.mark.parametrize(("function", "name"), CALLS)
def test_a_tensor_serves_as_a_number_unless_it_has_a_derivative(function, name):
    q, number = torch.randn(1, 4, 2, 16, generator=torch.Generator().manual_seed(0)), torch.tensor(0.5)

    def attend(x):
        out = function(q, q, q, **{name: x})
        return out[0] if isinstance(out, tuple) else out

    assert torch.equal(attend(number), attend(0.5))
    with pytest.raises(NotImplementedError, match=f"{name} has no forward-mode derivative"):
        torch.func.jvp(attend, (number,), (number,))
    with pytest.raises(TypeError, match=f"{name} .*no gradient"):
        attend(number.requires_grad_())
