import pytest

from aris_kernels.selfcheck import create_noise_source
from implementations import assert_matches, every_implementation


@every_implementation
@pytest.mark.parametrize(
    ("patches", "channels", "patch_size", "placement"),
    [((1, 1, 1), 4, 3, (0, 0, 3)), ((2, 5, 7), 64, 3, (6, 3, 27)), ((1, 9, 3), 60, 2, (0, 12, 18))],
    ids=str,
)
def test_fold_matches_reference(implementation, dtype, patches, channels, patch_size, placement):
    noise = create_noise_source(dtype, seed=1)
    tokens, features = (
        noise(*patches, channels * patch_size**2),
        noise(patches[0], 12, 12, channels),
    )
    assert_matches(implementation, dtype, "fold", tokens, features, *placement)
