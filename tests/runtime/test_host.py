"""Using the package leaves the host program's settings alone."""

from helpers import python

PROGRAM = """
import gc, logging, sys
from PIL import Image
limit = Image.MAX_IMAGE_PIXELS
gc.disable()
logging.disable(logging.INFO)
import ssd
ssd.load_detector(sys.argv[1], device="cpu")(sys.argv[2] + "/val/val_0000.jpg")
ssd.check_data(data=sys.argv[2], save="out")
assert (Image.MAX_IMAGE_PIXELS, gc.isenabled(), logging.root.manager.disable) == (limit, False, logging.INFO)
print("unchanged")
"""


def test_pillows_limit_the_garbage_collector_and_logging_stay_as_they_were(trained, shapes):
    assert "unchanged" in python("-c", PROGRAM, trained / "best.pt", shapes)
