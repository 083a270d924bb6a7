"""Adapt on a Raspberry Pi's camera module until Ctrl-C, and keep what was learnt: python picamera.py people.etta"""

import contextlib
import os
import sys

from picamera2 import Picamera2

import edge_tta

STATE = "picamera.state"

with Picamera2() as camera, edge_tta.load(sys.argv[1], memory="256MiB", background=True) as adapter:
    if os.path.exists(STATE):
        adapter.load_state(STATE)
    # Picamera2's BGR888 gives arrays whose channels are red, green and blue, in that order.
    camera.configure(camera.create_video_configuration({"size": (640, 480), "format": "BGR888"}))
    camera.start()
    with contextlib.suppress(KeyboardInterrupt):
        while True:
            print(adapter.task.record(adapter(camera.capture_array())))
    adapter.save_state(STATE)
