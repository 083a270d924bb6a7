"""Non-maximum suppression as it is defined. It needs only NumPy, since the kernels are tested under emulation too."""

import numpy as np


def plain_nms(boxes, classes, iou=0.45):
    """The places of the boxes that stay, of some that come best first."""

    def area(box):
        return max(box[2] - box[0], 0) * max(box[3] - box[1], 0)

    def overlap(one, other):
        shared = area([*map(max, one[:2], other[:2], strict=True), *map(min, one[2:], other[2:], strict=True)])
        return shared / (area(one) + area(other) - shared)

    boxes, kept = np.asarray(boxes).tolist(), []
    for index, box in enumerate(boxes):
        if all(classes[index] != classes[other] or overlap(box, boxes[other]) <= iou for other in kept):
            kept.append(index)
    return kept
