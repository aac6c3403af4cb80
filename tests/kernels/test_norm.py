import pytest

from aris_kernels.selfcheck import create_noise_source
from implementations import assert_matches, every_implementation


@every_implementation
@pytest.mark.parametrize(
    ("shape", "width"), [((1, 1, 5), 5), ((2, 9, 576), 576), ((3, 5, 7, 192), 180)], ids=str
)
def test_norm_and_add_norm_match_reference(implementation, dtype, shape, width):
    noise = create_noise_source(dtype, seed=1)
    hidden_states, branch, weights = (
        noise(*shape, gain=5),
        noise(*shape),
        (noise(width), noise(width)),
    )
    gate = noise(shape[0], *[1] * (len(shape) - 2), shape[-1])
    assert_matches(implementation, dtype, "norm", hidden_states, *weights)
    assert_matches(implementation, dtype, "add_norm", hidden_states, branch, None, *weights)
    assert_matches(implementation, dtype, "add_norm", hidden_states, branch, gate, *weights)


@every_implementation
def test_norm_with_variance_near_epsilon_matches_reference(implementation, dtype):
    noise = create_noise_source(dtype, seed=1)
    assert_matches(implementation, dtype, "norm", noise(2, 3, 24, gain=0.003), noise(24), noise(24))
