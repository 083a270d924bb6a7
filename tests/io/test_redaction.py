import pytest

from edge_tta.io.redaction import redact, redact_address


@pytest.mark.parametrize(
    ("address", "shown"),
    [
        ("rtsp://admin:hunter2@camera/stream", "rtsp://***@camera/stream"),
        (
            "rtsp://admin:p@ss/hunter2#@camera:554/Streaming/Channels/101",
            "rtsp://***@camera:554/Streaming/Channels/101",
        ),
        ("rtsp://admin:a hunter2@camera/stream1", "rtsp://***@camera/stream1"),
        ("rtsp://admin:1234 hunter2@camera", "rtsp://***@camera"),
        ("rtsp://admin:pa=ss'hunter2@[fe80::1]:554/", "rtsp://***@[fe80::1]:554/"),
        ("rtsp:/admin:hunter2@camera/stream", "rtsp:/***@camera/stream"),
        ("rtsp//admin:hunter2@camera/stream", "***@camera/stream"),
        ("rtsp://admin:hunter2/stream", "rtsp://***"),
        ("admin:hunter2@camera/x", "***@camera/***"),
        ("//admin:hunter2@camera/live", "//***@camera/live"),
        ("camera/video.cgi?psw=hunter2", "camera/video.cgi?***"),
        ("10.0.0.9:554/user=admin&password=hunter2", "10.0.0.9:554/***"),
        ("http://camera/video.cgi?user=admin&psw=hunter2&size=2", "http://camera/video.cgi?***"),
        ("http://camera/video.cgi?password=a'hunter2\"b", "http://camera/video.cgi?***"),
        ("http://camera/video.cgi?password='a hunter2'&b=1", "http://camera/video.cgi?***"),
        ("http://camera/video.cgi?password=a@hunter2", "http://camera/***"),
        ("http://camera:80/video.cgi?password=a@hunter2", "http://***"),
        ("http://camera/live#hunter2", "http://camera/live#***"),
        ("rtsp://camera/user=admin_password=hunter2_channel=1.sdp", "rtsp://camera/***"),
        ("rtsp://camera/admin/hunter2/stream", "rtsp://camera/***"),
        ("rtsp://camera/123456/main", "rtsp://camera/***"),
        ("rtmp://camera/live/hunter2", "rtmp://camera/live/***"),
        ("srt://camera:9000?passphrase=hunter2", "srt://camera:9000?***"),
    ],
)
def test_only_the_safe_parts_of_an_address_are_shown(address, shown):
    assert redact_address(address) == shown
    for sentence in ("cannot open '{}': refused", "unexpected argument ({})", "lost {}; reconnecting", "gate={}"):
        assert redact(sentence.format(address)) == redact(sentence.format(shown)) == sentence.format(shown)


@pytest.mark.parametrize(
    "text",
    [
        "metrics at http://127.0.0.1:9100/metrics",
        "write to gate@example.org about rtsp://gate.local:554/stream, or me@example.org",
        "an rtsp:// or http:// address",
        "cannot read photos/day=1/cat@2x.png: it is not an image. Is it damaged? Give --set lr=0.1",
        "timm:resnet50.tv_in1k on file:///clips/a.mp4",
    ],
)
def test_other_text_is_left_as_it_is(text):
    assert redact(text) == text


def test_the_name_of_a_file_is_shown_whole(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "10:30@gate.mp4").touch()
    assert redact_address("10:30@gate.mp4") == redact("10:30@gate.mp4") == "10:30@gate.mp4"
    assert redact_address("/clips/day=1/*.mp4") == "/clips/day=1/*.mp4"
