"""Sources for inputs that are not pictures: rows of a `.npy` file, sound, and folders of either."""

import itertools
import math
import time
from collections.abc import Iterator

import numpy as np

from edge_tta_runtime.errors import InputError
from edge_tta_runtime.info import Array, Input
from edge_tta_runtime.sizes import MIB

from ...preprocess import frames
from .base import Frame, Reading, Source
from .files import Listing, suffix
from .media import Media

_GAP_SECONDS = 0.1  # timestamps that jump by more than this mark a hole in the sound


def _mapped(path: str) -> Array:
    try:
        return np.atleast_1d(np.load(path, mmap_mode="r", allow_pickle=False))
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"cannot read {path} as a .npy file of numbers: {error}") from error


def _held_bytes(spec: Input) -> int:
    return 12 * spec.frame_bytes + 3 * MIB


class Rows(Source):
    """One frame for each row of an array. A row with NaN in it stands for a frame that is missing."""

    def __init__(self, path: str, spec: Input, reading: Reading) -> None:
        super().__init__(path, spec, reading)
        self.files = [path]
        array = _mapped(path)
        self._single = array.shape == spec.shape or (spec.kind == "image" and array.shape[2:] in ((), (3,)))
        self._count = 1 if self._single else len(array)
        self.total = len(range(0, self._count, reading.stride))
        layout = array.shape if self._single or not array.size else array.shape[1:]
        self.decoder_bytes = _held_bytes(spec) + (
            2 * math.prod(layout) * array.itemsize if array.flags.c_contiguous else array.nbytes
        )
        try:
            frames.check(np.broadcast_to(np.zeros((), array.dtype), layout), spec)
        except InputError as error:
            raise type(error)(f"{path}, of shape {array.shape}: {error}") from error
        if spec.kind == "image":
            self.decoder_bytes += frames.working_bytes(array if self._single else array[0], [spec])

    def __iter__(self) -> Iterator[Frame]:
        first = self.count
        self.count += self._count
        for number in range(-first % self.reading.stride, self._count, self.reading.stride):
            # Mapped afresh each time, or the whole file would become resident.
            row = np.array(_mapped(self.name)[... if self._single else number])
            if np.isfinite(row).all():
                pixels, geometries, _ = frames.convert(row, self.spec)
                yield Frame(
                    first + number, None, pixels[0], geometry=geometries[0] if self.spec.kind == "image" else None
                )
            else:
                self.skipped += 1


class Audio(Media):
    """Windows of samples in [-1, 1], as long as the input: end to end from a recording, the latest if live."""

    medium = "audio"

    def __init__(self, place: str, spec: Input, reading: Reading) -> None:
        self.length, self._channels = max(spec.shape), math.prod(spec.shape) // max(spec.shape)
        if self._channels > 2:
            raise InputError(
                f"the input {spec.name!r} has shape {spec.shape}, which is not a waveform. Give it a .npy file"
            )
        self.sample_rate, self._count = reading.sample_rate or 0, 0
        super().__init__(place, spec, reading)
        self.rate = self.sample_rate / self.length
        self.decoder_bytes = _held_bytes(spec) + self.connection.index_bytes

    def connected(self) -> None:
        self.sample_rate = self.sample_rate or self.connection.stream.codec_context.sample_rate
        if not self.sample_rate:
            raise InputError(f"{self.name} does not state its sample rate. Give --sample-rate")

    @property
    def time_axis(self) -> int:
        return self.spec.shape.index(self.length)

    def _blocks(self) -> Iterator[tuple[float | None, Array]]:
        import av

        stream, resampler, layout = self.connection.stream, None, None
        for packet in itertools.chain(self.connection, [None]):
            try:
                sounds = stream.codec_context.decode(packet)
            except av.FFmpegError:
                self.skipped += 1
                continue
            for sound in [*sounds, *([None] if packet is None and resampler else [])]:
                if sound is not None and layout != (layout := (sound.format.name, sound.layout.name, sound.rate)):
                    resampler = av.AudioResampler("fltp", rate=self.sample_rate)
                assert resampler is not None
                stamp = None if sound is None or sound.pts is None else float(sound.pts * stream.time_base)
                for block in resampler.resample(sound):
                    samples = np.nan_to_num(block.to_ndarray())
                    mixed = (
                        samples.mean(axis=0, keepdims=True) if self._channels == 1 else samples[[0, 1 % len(samples)]]
                    )
                    yield stamp, mixed
                    stamp = None

    def _window(self, start: float, samples: Array) -> Iterator[Frame]:
        padded = np.zeros((self._channels, self.length), np.float32)
        padded[:, : samples.shape[1]] = samples
        first = self.time_axis == 0
        self._count += 1
        if (self._count - 1) % self.reading.stride == 0:
            window = (padded.T if first else padded).reshape(self.spec.shape)
            yield Frame(self._count - 1, start, window, arrived=time.monotonic())

    def frames(self) -> Iterator[Frame]:
        start, held = self.start_seconds, np.zeros((self._channels, 0), np.float32)
        for stamp, block in self._blocks():
            if stamp is not None and abs(stamp - start - held.shape[1] / self.sample_rate) > _GAP_SECONDS:
                if held.size:
                    yield from self._window(start, held)
                start, held = stamp, held[:, :0]
            held = np.concatenate([held, block], axis=1)
            while held.shape[1] >= self.length + self.live:
                step = held.shape[1] - self.length if self.live else self.length
                yield from self._window(
                    start + self.live * step / self.sample_rate,
                    held[:, -self.length :] if self.live else held[:, :step],
                )
                start, held = start + step / self.sample_rate, held[:, step:]
        if not self.live and held.size and (not self._count or held.shape[1] >= self.length / 4):
            yield from self._window(start, held)


class Clips(Source):
    """One frame for each file: an array, or the start of a sound."""

    def __init__(self, name: str, files: Listing, spec: Input, reading: Reading) -> None:
        super().__init__(name, spec, reading)
        self.files, self.total = files, len(range(0, len(files), reading.stride))
        self.decoder_bytes = _held_bytes(spec)
        self.left_out = files.left_out

    def __iter__(self) -> Iterator[Frame]:
        for number, path in itertools.islice(enumerate(self.files), 0, None, self.reading.stride):
            try:
                frame = next(iter((Rows if suffix(path) == ".npy" else Audio)(path, self.spec, self.reading)), None)
            except InputError as error:
                self.skipped += 1
                self.left_out["unreadable"] += 1
                if self.skipped == self.total:
                    raise
                self.event("damaged", f"skipped frame {number}: {error}")
            else:
                if frame is not None:
                    yield Frame(number, None, frame.pixels, path)
