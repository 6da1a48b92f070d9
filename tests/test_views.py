import numpy as np
import pytest

from ioulab.evaluation.views import MIRRORED_VIEWS, SHIFTED_VIEWS, ViewPredictor
from ioulab.imaging.letterbox import InputGeometry
from ioulab.inference.predictor import Predictor
from ioulab.utils.boxes import Candidates
from ioulab.utils.nms import NmsConfig


class WhiteFinder:
    """A back end that finds the white part of each input, and remembers where."""

    stride = 32
    fixed_batch = None
    is_on_cpu = False

    def __init__(self):
        self.corners = []

    def forward(self, pixels):
        return pixels

    def candidates(self, pixels, _size, _confidence):
        return [self.find(image) for image in pixels]

    def find(self, image):
        rows, columns = np.nonzero(image[..., 0] > 200)
        boxes = [[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]] if len(rows) else []
        self.corners += [tuple(box[:2]) for box in boxes]
        return Candidates(np.array(boxes, np.float32).reshape(-1, 4), np.ones((len(boxes), 1), np.float32))


@pytest.mark.parametrize("geometry", [InputGeometry.square(160), InputGeometry.square(64, tile=128)])
def test_every_view_moves_an_object_in_the_input_and_gives_its_box_back(geometry):
    box = [276, 160, 320, 200]  # at the corner that a shift would push out
    pixels = np.zeros((200, 320, 3), np.uint8)
    pixels[160:200, 276:320] = 255
    backend = WhiteFinder()
    for view in (*SHIFTED_VIEWS, *MIRRORED_VIEWS):
        predictor = ViewPredictor.of(Predictor(backend, geometry, NmsConfig(0.25, 0.45, 10)), view)
        ((_, detections),) = predictor.predict([(None, predictor.prepare(pixels, (320, 200)))])
        assert detections.boxes.tolist() == [pytest.approx(box)]
    assert len(set(backend.corners)) >= 8
