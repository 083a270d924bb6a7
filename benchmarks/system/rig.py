"""What the system benchmarks run against, all on loopback: RTSP cameras, and the clips that they show."""

import contextlib
import itertools
import json
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np

import edge_tta
from edge_tta.evaluation.box_labels.boxes import COUNTED, Truth
from edge_tta.evaluation.camera.sensor import Sensor
from edge_tta.evaluation.scores.boxes import MeanAveragePrecision, match
from edge_tta_runtime.info import Array

Record = Mapping[str, Any]

LOGIN = "camera:hunter2"
SHIFTS = ("fog", "night", "smear")
CLEAR_FRAMES, SHIFTED_FRAMES = 100, 300


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as spare:
        return int(spare.getsockname()[1])


def write_h264(path: Path, frames: Iterable[Array], width: int, height: int) -> None:
    """Without B-frames, as cameras send it."""
    with av.open(str(path), "w", "mp4") as file:
        settings = {"preset": "veryfast", "tune": "zerolatency", "g": "15", "b": "4M", "threads": "1"}
        stream = file.add_stream("libx264", 15, settings)
        stream.codec_context.width, stream.codec_context.height = width, height
        for pixels in frames:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        file.mux(stream.encode())


def shifted_clip(video: Path, shift: str | None, height: int, folder: Path, length: int = 1) -> Path:
    """The start of a fixed view in 16:9: clear, and then under a simulated shift. It is made once."""

    def frames() -> Iterator[Array]:
        sensor = Sensor((360, 640, 3), 0)
        with av.open(str(video)) as file:
            pictures = itertools.islice(file.decode(video=0), length * (CLEAR_FRAMES + SHIFTED_FRAMES))
            for index, frame in enumerate(pictures):
                pixels = frame.to_ndarray(width=640, height=360, format="rgb24")
                yield sensor(pixels, shift if index >= length * CLEAR_FRAMES else None, 3)

    path = folder / f"{video.stem}-{shift or 'clear'}-{height}p{f'-{length}' * (length > 1)}.mp4"
    if not path.exists():
        write_h264(folder / "partial", frames(), height * 16 // 9, height)
        (folder / "partial").replace(path)
    return path


def scorer(bundle: str, clear: Sequence[Record]) -> Callable[[Sequence[Record]], float]:
    """AP50 of a detector's records, where the labels are its own records of the same frames when they are `clear`."""

    def columns(record: Record) -> list[Array]:
        boxes, scores, ids = ([each[key] for each in record["detections"]] for key in ("box", "confidence", "class_id"))
        return [np.reshape(boxes, (-1, 4)), np.array(scores), np.array(ids, int)]

    def ap50(records: Sequence[Record]) -> float:
        tallies = [match(*columns(record), truth) for record, truth in zip(records, truths, strict=True)]
        return float(score.pooled(tallies)(np.ones((1, len(tallies))))[0, 1])

    with edge_tta.load(bundle, "frozen") as adapter:
        score = MeanAveragePrecision(adapter.task)
    score.labelled = False
    truths = [Truth(boxes, ids, np.full(len(ids), COUNTED)) for boxes, _, ids in map(columns, clear)]
    return ap50


class Camera:
    """MediaMTX, and a thread that keeps publishing a clip to it."""

    def __init__(self, mediamtx: str, folder: Path, clip: Path, rate: int) -> None:
        port = free_port()
        user, password = LOGIN.split(":")
        settings = dict.fromkeys(("rtmp", "hls", "webrtc", "srt"), False)
        settings |= {"rtspAddress": f"127.0.0.1:{port}", "rtspTransports": ["tcp"], "paths": {"camera": {}}}
        rights = [{"action": "publish"}, {"action": "read"}]
        settings["authInternalUsers"] = [{"user": user, "pass": password, "permissions": rights}]
        (folder / f"{port}.yml").write_text(json.dumps(settings))
        self.url, self._folder, self._rate = f"rtsp://{LOGIN}@127.0.0.1:{port}/camera", folder, rate
        self._command = [mediamtx, str(folder / f"{port}.yml")]
        self._closed, self.publishing = False, threading.Event()
        self._clip = clip
        self.start()
        self._thread = threading.Thread(target=self._publish)
        self._thread.start()

    def start(self) -> None:
        self.server = subprocess.Popen(self._command, cwd=self._folder, stdout=subprocess.DEVNULL)

    def _publish(self) -> None:
        while not self._closed:
            with contextlib.suppress(av.FFmpegError), av.open(str(self._clip)) as clip:
                packets = [(bytes(packet), packet.is_keyframe) for packet in clip.demux() if packet.size]
                with av.open(self.url, "w", "rtsp", options={"rtsp_transport": "tcp"}) as sink:
                    stream, start = sink.add_stream_from_template(clip.streams.video[0]), time.monotonic()
                    for index, (data, is_keyframe) in enumerate(itertools.cycle(packets)):
                        if self._closed:
                            return
                        time.sleep(max(0, start + index / self._rate - time.monotonic()))
                        start = max(start, time.monotonic() - index / self._rate - 0.5)  # no catching up after a stall
                        packet = av.Packet(data)
                        packet.stream, packet.time_base, packet.is_keyframe = (
                            stream,
                            Fraction(1, self._rate),
                            is_keyframe,
                        )
                        packet.pts = packet.dts = index
                        sink.mux(packet)
                        self.publishing.set()
            self.publishing.clear()
            time.sleep(0.1)

    def close(self) -> None:
        self._closed = True
        self.server.kill()
        self.server.wait()
        self._thread.join()
