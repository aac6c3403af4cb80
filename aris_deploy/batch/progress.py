"""The progress bar of one file."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from tqdm import tqdm

from aris_deploy.runtime.renderer import ProgressCallback

DELAY_SECONDS = 0.5


@contextmanager
def show_progress(unit: str, is_enabled: bool) -> Iterator[ProgressCallback | None]:
    """Yield a callback. The bar appears only on a terminal, and only for slow work."""
    bar = None

    def update_bar(finished_count: int, total_count: int) -> None:
        nonlocal bar
        if bar is None and finished_count != total_count:
            bar = stack.enter_context(
                tqdm(
                    unit=unit,
                    unit_scale=unit == "pixel",
                    initial=finished_count,
                    leave=False,
                    delay=DELAY_SECONDS,
                    disable=None,
                )
            )
        if bar is not None:
            bar.total = total_count or None
            bar.update(finished_count - bar.n)

    with ExitStack() as stack:
        yield update_bar if is_enabled else None
