import json
import os
import time
from types import SimpleNamespace

import pytest

from tools.peers.gpu import report, sampling
from tools.peers.gpu.cases import DECODES, PREFILLS, STORES, Task, Timing
from tools.peers.gpu.ours import Ours, time_ours
from tools.peers.gpu.workers import Entrant, time_peers

SHORT, LONG, BATCH = (Task(case, "turboquant_k8v4") for case in DECODES)


def test_sizes_are_written_as_the_bench_writes_them():
    cases = (DECODES[2], *STORES, PREFILLS[0], PREFILLS[3])
    assert [case.size for case in cases] == ["32x8k", "64", "8k", "1x32k:16", "1x32k:2k"]


@pytest.mark.parametrize("size", [362_496, 13 << 20, sampling.COLD_BYTES, 1 << 30])
def test_just_enough_other_data_passes_between_two_uses_of_a_copy(size):
    others = sampling.cold_copies(size) - 1
    assert (others - 1) * size < sampling.COLD_BYTES <= others * size


class FakeGraph:
    """Its first and third replays are slow."""

    def __init__(self, order, seconds_per_call):
        self.order, self.seconds, self.replays = order, len(order) * seconds_per_call, 0

    def replay(self):
        self.replays += 1
        return self.seconds * (1.5 if self.replays in (1, 3) else 1)


def test_short_calls_are_recorded_in_whole_rotations_and_outliers_ignored():
    seconds, graph = sampling.seconds_per_call(lambda order: FakeGraph(order, 1e-5), copies=3)
    assert seconds == pytest.approx(1e-5)
    assert graph.order == [0, 1, 2] * (len(graph.order) // 3)
    assert graph.seconds > sampling.LEAST_REPLAY_SECONDS / 2


@pytest.mark.parametrize(("to_beat", "samples"), [(0.1, 1), (0.9, sampling.SAMPLES)])
def test_only_a_hopeless_setting_is_cut_short(to_beat, samples):
    seconds, graph = sampling.seconds_per_call(lambda order: FakeGraph(order, 1), 2, to_beat)
    assert (seconds, graph.replays) == (1, 1 + samples)


def entrant(name, **settings):
    """Each setting is a function from a case to its seconds."""

    def trials(case):
        for setting, seconds in settings.items():
            yield SimpleNamespace(
                setting=setting,
                rehearse=lambda: None,
                measure=lambda _, seconds=seconds: (seconds(case), 1e-3),
            )

    return Entrant(name, [SHORT, LONG, BATCH], lambda: SimpleNamespace(trials=trials))


def refuse(*_):
    raise ValueError("wrong output")


def test_a_peer_that_fails_loses_only_its_own_times():
    timings = time_peers(
        [
            Entrant("missing", [SHORT], refuse),
            Entrant("aborts", [SHORT], lambda: os._exit(4)),
            entrant("crashes", only=lambda case: os._exit(3) if case == LONG.case else 1),
            entrant("mixed", bad=refuse, good=lambda case: 2),
        ],
        timeout=30,
    )
    assert [(t.peer, t.time_us or t.failure) for t in timings] == [
        ("missing", "ValueError: wrong output"),
        ("aborts", "its process ended with status 4"),
        ("crashes", 1e6),
        *[("crashes", "its process ended with status 3")] * 2,
        *[("mixed", "ValueError: wrong output"), ("mixed", 2e6)] * 3,
    ]


def test_a_peer_that_hangs_is_given_up():
    timings = time_peers([entrant("hangs", only=lambda case: time.sleep(600))], timeout=0.2)
    assert [t.failure for t in timings] == ["no answer in 0.2 s"] * 3


def fake_command(folder, body):
    path = folder / "kvfold"
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def test_our_rows_survive_a_failing_case_but_a_wrong_output_has_no_time(tmp_path):
    def printed(size, ok, errors):
        facts = {"options": f"--format={SHORT.format} --size={size}", "processor": "a GPU"}
        return json.dumps(facts | {"rows": [{"output_ok": ok}], "errors": errors})

    body = f"echo '{printed('1x8k', True, [])}\n{printed('1x32k', False, ['NaN'])}'; exit 1"
    ours = time_ours(fake_command(tmp_path, body), [SHORT, LONG], 30)
    assert ours == Ours("a GPU", {SHORT: {"output_ok": True}}, ["NaN"])


def test_each_task_is_one_line_of_options_and_a_crash_is_reported(tmp_path):
    tasks = [SHORT, SHORT, Task(STORES[0], "fp8"), Task(DECODES[0], "turbo3", paged=False)]
    (failure,) = time_ours(fake_command(tmp_path, "cat >&2; exit 2"), tasks, 30).failures
    assert failure.splitlines() == [
        "status 2: --format=turboquant_k8v4 --size=1x8k",
        "--format=fp8 --op=store --tokens=64",
        "--format=turbo3 --size=1x8k --layout=separate --page-size=unpaged",
    ]


def test_ratios_use_the_fastest_setting_that_passed():
    bf16 = Task(SHORT.case, "bf16")
    timings = [
        Timing("vLLM", LONG, failure="crashed"),
        Timing("vLLM", SHORT, "slow", 100.0, 1e-3),
        Timing("vLLM", SHORT, "fast", 80.0, 2e-3),
        Timing("vLLM", SHORT, "wrong", failure="NaN"),
        Timing("flash", bf16, "", 30.0, 1e-3),
        Timing("cuDNN", bf16, "", 20.0, 1e-3),
    ]
    ours = Ours("a GPU", {SHORT: {"time_us": 10.0, "floor_us": 5.0, "cold": False}})
    lines = [" ".join(x.split()) for x in report.table(report.summarize(timings, ours)).split("\n")]
    assert lines[2:] == [
        "decode 1x8k k8v4 5.0 10.0* 80.0 8.00x 2.00x 2.0e-03 vLLM fast",
        "decode 1x8k bf16 - - 30.0 - - 1.0e-03 flash",
        "decode 1x8k bf16 - - 20.0 - - 1.0e-03 cuDNN",
        "decode 1x32k k8v4 - - - - - - vLLM FAILED",
        "FAILED vLLM turboquant_k8v4: crashed (decode 1x32k)",
        "FAILED vLLM turboquant_k8v4: NaN (decode 1x8k wrong)",
    ]
