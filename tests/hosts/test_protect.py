"""What `protect` does before any host is involved."""

import pytest
from torch import nn

import safetrain
from safetrain import ConfigurationError


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "fp61"}, "Did you mean 'fp16'"),
        ({"policy": "mnd"}, "Did you mean 'mend'"),
        ({"max_skips": 0}, "above 0"),
        ({"max_skip": 3}, "Did you mean 'max_skips'"),
        ({"max_grad_norm": 1.0}, "still clips the gradients"),
        ({"loss_scale": 1024}, "Pass LossScale"),
        ({"also_restore": [3]}, "holds a int"),
        ({"output_dir": 3}, "path of a folder"),
        ({"save_incidents": -1}, "above 0"),
    ],
)
def test_bad_options_are_refused_at_once(options, message):
    with pytest.raises(ConfigurationError, match=message):
        safetrain.protect(nn.Linear(1, 1), **options)


def test_what_is_no_host_is_refused():
    with pytest.raises(ConfigurationError, match="cannot protect a dict"):
        safetrain.protect({})
