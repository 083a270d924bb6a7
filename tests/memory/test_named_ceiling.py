import pytest

import edge_tta
from edge_tta.memory import system
from edge_tta.memory.ceiling import Ceiling
from media import BUNDLE


@pytest.mark.parametrize("resident_mib", [65.0, 65.8, 66.2])
def test_a_named_ceiling_serves_a_run_that_starts_a_few_pages_larger(monkeypatch, resident_mib):
    def load(start_mib, memory):
        monkeypatch.setattr(Ceiling, "usage", lambda self: system.Usage(*[int(start_mib * 2**20)] * 3))
        return edge_tta.load(BUNDLE, "frozen", memory=memory, whole_process=True, threads=1)

    with pytest.raises(edge_tta.CeilingError) as refusal:
        load(resident_mib, "67MiB")
    with load(resident_mib + 0.4, refusal.value.needed_bytes) as adapter:
        assert adapter.plan.planned_bytes <= refusal.value.needed_bytes
