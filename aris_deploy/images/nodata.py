"""Filling missing samples, so that they do not affect their neighbors."""

import numpy as np

from aris_deploy.core.resampling import Array

NO_DISTANCE = 2**30


def fill_missing(pixels: Array, is_missing: Array) -> Array:
    """Return a copy in which each missing sample is the nearest valid one in its row or column."""
    filled = pixels.copy()
    for index in range(pixels.shape[2]):
        band, mask = filled[..., index], is_missing[..., index]
        if mask.all():  # any value inside the other bands' range will do
            band[...] = next(iter(pixels[~is_missing][:1]), 0)
            continue
        while mask.any():  # a second pass reaches samples whose row and column are both empty
            row_distances, row_values = _find_nearest_in_rows(band, mask)
            column_distances, column_values = _find_nearest_in_rows(band.T, mask.T)
            band[...] = np.where(row_distances <= column_distances.T, row_values, column_values.T)
            mask = np.minimum(row_distances, column_distances.T) >= max(mask.shape)
    return filled


def _find_nearest_in_rows(band: Array, is_missing: Array) -> tuple[Array, Array]:
    """Return the distance and the value of the nearest valid sample, for every sample."""
    columns = np.arange(band.shape[1], dtype=np.int32)
    before = np.maximum.accumulate(np.where(is_missing, -NO_DISTANCE, columns), axis=1)
    after = np.minimum.accumulate(np.where(is_missing, NO_DISTANCE, columns)[:, ::-1], axis=1)[
        :, ::-1
    ]
    nearest = np.where(columns - before <= after - columns, before, after)
    return np.abs(nearest - columns), np.take_along_axis(band, nearest.clip(0, columns[-1]), axis=1)
