from unittest import mock

import pytest
import torch


@pytest.fixture
def calls():
    """The calls of headway. transformers' one maker of dense masks fails, unless eager attention asks."""
    from tests.integrations.transformers.harness import masking_utils, watching

    make = masking_utils.sdpa_mask

    def guarded(**request):
        assert "config" in request, "a dense mask was made"
        return make(**request)

    with watching() as calls, mock.patch.object(masking_utils, "sdpa_mask", guarded):
        yield calls
    assert calls.called
    for call in calls.call_args_list:
        assert not isinstance(call.kwargs.get("mask"), torch.Tensor)
