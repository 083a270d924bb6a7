"""Results as Markdown. They are kept by suite, instruction set, model and contender."""

ISA = {"avx2": "AVX2", "avxvnni": "AVX-VNNI", "avx512": "AVX-512 VNNI", "native": "this processor's widest"}
TITLES = {
    "frozen": "Frozen",
    "clip": "`auto` on a fixed camera",
    "rehearsal": "A rehearsal step",
    "video": "`auto` on video",
    "tent": "Tent",
}


def table(heads, rows, labels=1):
    lines = [heads, ["---"] * labels + ["--:"] * (len(heads) - labels), *rows]
    return "\n".join("| " + " | ".join(line) + " |" for line in lines)


def _ms(row):
    return f"{row['ms']:.{2 if row['ms'] < 10 else 1}f}"


def _sides(rows):
    """The names of edge-tta's int8 and of the fastest peer, if both ran."""
    ours = [name for name in rows if name.startswith("edge-tta") and name.endswith("int8")]
    peers = [name for name in rows if not name.startswith("edge-tta")]
    return (ours[0], min(peers, key=lambda name: rows[name]["ms"])) if ours and peers else None


def _races(by_isa):
    for isa, by_model in by_isa.items():
        yield from ((title, ISA[isa], rows, *sides) for title, rows in by_model.items() if (sides := _sides(rows)))


def _summary(suite, by_isa):
    heads = ["model", "instruction set", "fastest peer", "its ms", "edge-tta int8, ms", "speed-up"]
    learns = suite in ("clip", "video")
    lines = [
        [
            title,
            isa,
            peer,
            _ms(rows[peer]),
            _ms(rows[ours]),
            f"{rows[peer]['ms'] / rows[ours]['ms']:.2f}",
        ]
        + [f"{rows[name]['peak_mib']:.0f}" for name in (peer, ours)]
        + [str(rows[ours]["updates"])] * learns
        for title, isa, rows, ours, peer in _races(by_isa)
    ]
    return table(heads + ["its peak, MiB", "edge-tta's peak, MiB"] + ["updates"] * learns, lines, labels=3)


def _details(isa, by_model):
    names = dict.fromkeys(name for rows in by_model.values() for name in rows)
    lines = [[name, *(_ms(rows[name]) if name in rows else "not run" for rows in by_model.values())] for name in names]
    return table([f"ms a frame, {ISA[isa]}", *by_model], lines)


def everything(results):
    parts = []
    for suite in (suite for suite in TITLES if suite in results):
        parts += [f"## {TITLES[suite]}", _summary(suite, results[suite])]
        if suite in ("frozen", "rehearsal", "tent"):
            parts += [_details(isa, by_model) for isa, by_model in results[suite].items()]
    return "\n\n".join(parts)


def headline(results):
    """Bars for `chart.draw`: YOLOv5n frozen and rehearsing, and Tent on ResNet-50."""
    wanted = {
        ("frozen", "YOLOv5n"): "frame to boxes",
        ("rehearsal", "YOLOv5n"): "a learning step",
        ("tent", "ResNet-50"): "Tent",
    }
    return {
        f"{title}, {wanted[suite, title]}, {isa}": [
            (label, name == ours, 1e3 / rows[name]["ms"], rows[name]["peak_mib"])
            for name, label in ((peer, "PyTorch, fastest form" if "PyTorch" in peer else peer), (ours, "edge-tta int8"))
        ]
        for suite in TITLES
        for title, isa, rows, ours, peer in _races(results.get(suite, {}))
        if (suite, title) in wanted
    }
