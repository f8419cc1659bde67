"""An assertion on the summary of a model's observations."""

import numpy as np

from jaxbridge._core.observations import ObservedArray, summarize_arrays


def assert_summary_of(summary, values, is_complete):
    expected = summarize_arrays([ObservedArray(values)], is_complete)
    assert (summary.num_values, summary.is_complete) == (len(values), is_complete)
    np.testing.assert_array_equal(summary.checksum, expected.checksum)
