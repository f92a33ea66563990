"""Other libraries' errors, as the user sees them."""

import numpy as np
import pytest
from nvidia.dali import fn, pipeline_def

from ssd.errors import brief, is_out_of_memory


def dali_error(operator):
    @pipeline_def(batch_size=1, num_threads=1, device_id=None)
    def graph():
        return operator(fn.external_source(lambda: [np.zeros(6, np.uint8)]))

    with pytest.raises(Exception, match="Critical error") as caught:
        graph().run()
    return caught.value


def test_the_cause_of_an_error_of_dalis_is_kept():
    said = brief(dali_error(lambda values: fn.reshape(values, shape=[4])))
    assert "Critical error" not in said and "volume" in said


def test_dalis_lack_of_memory_is_recognised():
    assert is_out_of_memory(
        RuntimeError("Critical error in pipeline:\nencountered:\n\nCan't allocate 64 bytes on device 0.")
    )
    assert not is_out_of_memory(dali_error(lambda values: fn.reshape(values, shape=[4])))
