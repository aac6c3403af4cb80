"""The rows of `aris doctor --check`."""

from aris_deploy.diagnosis.parity import check_parity
from aris_deploy.runtime.backends.selection import inspect_hardware


def test_reference_is_not_compared_with_itself_on_cpu():
    results = list(check_parity(["reference", "torch"], inspect_hardware("cpu")))
    assert {result.subject.split(",")[0] for result in results} == {"bundled", "shallow HAT-ARIS"}
    assert not [result for result in results if "reference" in result.subject]
    assert all(result.passed for result in results)
