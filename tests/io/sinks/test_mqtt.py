"""Against a real Mosquitto on loopback."""

import contextlib
import getpass
import json
import os
import re
import signal
import subprocess
import time

import jinja2
import pytest
from paho.mqtt import client as paho

import detectors
import edge_tta
from edge_tta.io.pipeline import Pipeline
from edge_tta.io.sinks import broker
from edge_tta.io.sinks.mqtt import Mqtt
from edge_tta.io.sources import Frame
from serving import PATH, free_port, invoke, is_listening, squares, until

LABELS = ['r"ed }} {{ 1/0', "blü/#"]
PASSWORD = "hunter2@/#"
NAME, TOPIC = "back yard/+", "home/box/back%20yard%2F%2B"


class Mosquitto:
    def __init__(self, folder):
        self.port, self._settings = free_port(), folder / "mosquitto.conf"
        self.url = f"mqtt://box:{PASSWORD}@127.0.0.1:{self.port}/home/box"
        subprocess.run(["mosquitto_passwd", "-b", "-c", folder / "logins", "box", PASSWORD], check=True)
        self._settings.write_text(
            f"listener {self.port} 127.0.0.1\npassword_file {folder / 'logins'}\nuser {getpass.getuser()}\n"
        )
        self.process, self.closing = None, contextlib.ExitStack()

    def start(self):
        self.process = subprocess.Popen(
            ["mosquitto", "-c", self._settings], env={"PATH": PATH}, stderr=subprocess.DEVNULL
        )
        self.closing.callback(self.kill)
        until(lambda: is_listening(self.port))

    def kill(self):
        self.process.kill()
        self.process.wait()

    def listen(self):
        """Gives each topic's payloads, as they come."""
        heard, client, subscribed = {}, paho.Client(paho.CallbackAPIVersion.VERSION2), []
        client.username_pw_set("box", PASSWORD)
        client.on_message = lambda _, __, message: heard.setdefault(message.topic, []).append(message.payload.decode())
        client.on_subscribe = lambda *_: subscribed.append(True)
        client.connect("127.0.0.1", self.port)
        client.subscribe("#")
        client.loop_start()
        self.closing.callback(client.disconnect)
        until(lambda: subscribed)
        return heard


@pytest.fixture
def mosquitto(tmp_path):
    server = Mosquitto(tmp_path)
    with server.closing:
        yield server


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return detectors.bundle(tmp_path_factory.mktemp("bundle"), labels=LABELS)


@pytest.fixture
def stream(bundle, mosquitto):
    with edge_tta.load(bundle, "frozen", threads=1) as adapter, contextlib.closing(Mqtt(mosquitto.url)) as sink:
        yield Pipeline(adapter).add(None, [sink], camera=NAME)


def show(stream, squares):
    pixels = detectors.scene(stream.frames)[0]
    pixels[32 * squares :] = 120
    stream.answer(Frame(stream.frames, None, pixels, arrived=time.monotonic()))


def test_results_come_when_they_change_with_events_and_availability(mosquitto, stream):
    mosquitto.start()
    heard = mosquitto.listen()
    stream.open_sinks()
    stream.sinks[0].start()
    until(lambda: heard.get(f"{TOPIC}/status"))
    for count in (2, 2, 2, 1, 1, 0):
        show(stream, count)
    stream.camera.event("disconnected", "lost it")
    until(lambda: heard[f"{TOPIC}/status"] == ["offline", "online", "offline"])
    results = [json.loads(payload) for payload in heard[f"{TOPIC}/result"]]
    assert [(result["frame"], result["counts"]) for result in results] == [
        (0, dict.fromkeys(LABELS, 1)),
        (3, {LABELS[0]: 1}),
        (5, {}),
    ]
    assert json.loads(heard[f"{TOPIC}/event"][0]).items() >= {"camera": NAME, "kind": "disconnected"}.items()

    entities = {}
    for topic in filter(lambda topic: topic.startswith("homeassistant/"), heard):
        assert re.fullmatch(r"homeassistant/(binary_)?sensor/[\w-]+/[\w-]+/config", topic, re.ASCII)
        config = json.loads(heard[topic][0])
        assert config["state_topic"] == f"{TOPIC}/result" and all(
            own["topic"] in heard for own in config["availability"]
        )
        entities[config["name"]] = jinja2.Template(config["value_template"]).render(value_json=results[1])
    assert entities == {"Result": LABELS[0], "Adapted": "OFF", LABELS[0]: "1", LABELS[1]: "0"}


@pytest.mark.parametrize("outage", ["absent", "stalled"])
def test_a_broker_that_is_away_costs_no_frames_or_memory_and_then_hears_the_present(mosquitto, stream, outage):
    connection = stream.sinks[0]._broker
    if outage == "stalled":
        mosquitto.start()
    stream.open_sinks()
    stream.sinks[0].start()
    if outage == "stalled":
        until(lambda: connection._connected)
        mosquitto.process.send_signal(signal.SIGSTOP)
    for index in range(400):
        show(stream, 1 + index % 2)
        stream.camera.event("change", "fog", 0)
    assert len(connection._queue) + len(connection._client._out_messages) < broker.BACKLOG + 20
    mosquitto.process.send_signal(signal.SIGCONT) if outage == "stalled" else mosquitto.start()
    heard = mosquitto.listen()
    until(lambda: json.loads(heard.get(f"{TOPIC}/result", ["{}"])[-1]).get("frame") == 399)
    until(lambda: heard.get(f"{TOPIC}/status", [""])[-1] == "online")


def test_a_short_run_leaves_its_last_result_and_goes_offline(mosquitto, bundle, tmp_path):
    mosquitto.start()
    log = invoke(bundle, squares(tmp_path / "a.mp4", 3), "--method=frozen", "--mqtt", mosquitto.url, "-o", os.devnull)
    heard = mosquitto.listen()
    until(lambda: heard.get("home/box/status", [""])[-1] == "offline" and "home/box/camera/result" in heard)
    assert "hunter2" not in log + json.dumps(heard)


def test_a_wrong_login_is_named_and_stops_nothing(mosquitto, stream, caplog):
    mosquitto.start()
    with contextlib.closing(broker.Broker(mosquitto.url.replace("hunter2", "hunter3"))) as refused:
        refused.start()
        until(lambda: "Check the login" in caplog.text)
    assert "hunter" not in caplog.text


@pytest.mark.parametrize("url", ["a:hunter2@127.0.0.1", "mqtt://a:hunter2", "http://127.0.0.1", "mqtt://127.0.0.1/a+"])
def test_an_address_that_cannot_be_used_is_refused_without_being_shown(url):
    with pytest.raises(edge_tta.InputError, match="--mqtt") as caught:
        Mqtt(url)
    assert "hunter2" not in str(caught.value)
