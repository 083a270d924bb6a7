"""Adapt inside an OpenCV loop: python opencv.py people.etta 0"""

import sys

import cv2

import edge_tta

bundle, source = sys.argv[1:]
capture = cv2.VideoCapture(int(source) if source.isdecimal() else source)

with edge_tta.load(bundle, memory="256MiB", bgr=True, background=True) as adapter:
    while (frame := capture.read()[1]) is not None:
        print(adapter.task.record(adapter(frame)))
