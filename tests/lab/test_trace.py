import gzip
import json
import sys

import pytest

import aimdo
from aimdo.lab import jsonl
from aimdo.lab.records import USES
from aimdo.lab.trace import shipped
from tests.support import ROOT

RECORDED = ["diffusion", "llm", "moe", "pipeline"]
BY_HAND = """\
{"type": "aimdo trace", "version": 1, "note": "café"}
{"type": "hardware", "link": 12e9}
{"type": "model", "id": 7, "name": "net"}
{"type": "weight", "id": 30, "model": 7, "name": "a", "nbytes": 4096}
{"type": "weight", "id": 10, "model": 7, "name": "b", "nbytes": 8192}
{"type": "begin", "model": 7}
{"type": "use", "weight": 10, "device_us": 50}
{"type": "use", "weight": 30, "offset": 1024, "nbytes": 512, "host_us": 2.5, "waits": true}
{"type": "end", "model": 7}
{"type": "finish"}
"""


@pytest.fixture
def load(tmp_path):
    def load(data):
        (tmp_path / "t.jsonl").write_bytes(data.encode() if isinstance(data, str) else data)
        return aimdo.Trace.load(tmp_path / "t.jsonl")

    return load


def test_a_file_of_version_1_means_what_it_says(load):
    trace = load(BY_HAND)
    assert [tuple(event[:7]) for event in trace.events[1:3]] == [
        ("use", 1, 0, 8192, 0, 50, False),
        ("use", 0, 1024, 512, 2.5, 0, True),
    ]
    assert (trace.note, trace.hardware.link, aimdo.simulate(trace).uploaded_bytes) == ("café", 12e9, 12288)


@pytest.mark.parametrize("name", ["t.jsonl", "t.jsonl.GZ"])
def test_saving_and_loading_change_nothing(tmp_path, name):
    trace = aimdo.Trace.load("pipeline")
    trace.save(tmp_path / name)
    assert aimdo.Trace.load(str(tmp_path / name)) == trace and len(trace.decisions) > 1000
    opener = gzip.open if name.endswith("GZ") else open
    with opener(tmp_path / name) as file:
        assert all(isinstance(json.loads(line), dict) for line in file)
    assert [path.name for path in tmp_path.iterdir()] == [name]


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: gzip.compress(text.encode("utf-8-sig")),
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\n" + text.replace("\n", " \n\t\n"),
        lambda text: text.rstrip(),
        lambda text: text.replace('"type": "use"', '"Type": "USE"').replace("4096", "4096.0"),
    ],
)
def test_as_people_save_it(load, change):
    assert load(change(BY_HAND)) == load(BY_HAND)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 3', "line 1: .*version 3.*Upgrade"),
        ("aimdo trace", "other", "line 1: this is no trace"),
        ("12e9", '12e9, "page_size": 3', "line 2: 'page_size' must be a multiple of 4096"),
        ('"name": "net"', '"name": "net", "size": 5000', "line 5: this weight ends past the size of 'net'"),
        ("12e9", "0", "line 2: 'link' must be at least 1"),
        ('"name": "net"', '"nmae": "net"', "line 3: unknown field 'nmae'"),
        ('"version": 1', '"version": 1, "notes": ""', "line 1: unknown field 'notes'"),
        ("12e9}", '12e9}\n{"type": "hardware"}', 'line 3: there is a line of type "hardware" already'),
        ('"weight": 10', '"weight": 10, "subject": 30', "line 7: unknown field 'subject'"),
        ('"finish"}', '"finish", "device_us": 5}', "line 10: unknown field 'device_us'"),
        (', "nbytes": 4096', "", "line 4: 'nbytes' is missing"),
        ('"id": 10', '"id": 30', "line 5: .*id 30 already"),
        ('"begin"', '"start"', "line 6: unknown type 'start'"),
        ('"weight": 10', '"weight": 11', "line 7: no earlier line declares a weight with the id 11"),
        ("50}", "NaN}", "line 7: 'device_us' must be a number"),
        ("50}", "-1}", "line 7: 'device_us' must be a number"),
        ("50}", "50,}", "line 7: .*not JSON"),
        ("50}", "[" * 20000, "line 7: "),
        ("50}", "50" + " " * jsonl.LONGEST_LINE + "}", "line 7: .*at most 65536 characters"),
        ("512", "4000", "line 8: this use ends past the 4096 bytes of 'a'"),
        ("true", '"yes"', "line 8: 'waits' must be a boolean"),
        ('{"type": "finish"}\n', "", "line 9: the trace is cut off"),
        ('"finish"}', '"finish"}\n{}', "line 11: there is more after"),
    ],
    ids=lambda text: text[:20],
)
def test_a_wrong_line_is_named(load, old, new, message):
    with pytest.raises(ValueError, match=r"t\.jsonl', " + message):
        load(BY_HAND.replace(old, new))


@pytest.mark.parametrize("data", [BY_HAND.encode()[:-1], gzip.compress(BY_HAND.encode())], ids=["text", "gzip"])
def test_a_file_that_is_cut_anywhere_is_an_error_with_a_line(load, data):
    for length in range(len(data)):
        with pytest.raises(ValueError, match=r"line \d+: "):
            load(data[:length])


def test_other_bytes_are_refused(load):
    with pytest.raises(ValueError, match="line 1: this is not UTF-8"):
        load(BY_HAND.encode("latin-1"))
    with pytest.raises(FileNotFoundError, match=r"no file 'flux'.*'diffusion'"):
        aimdo.Trace.load("flux")


def test_a_save_that_fails_leaves_the_old_file(load, tmp_path):
    trace = load(BY_HAND)
    trace.events[1] = trace.events[1]._replace(host_us=float("nan"))
    with pytest.raises(ValueError, match="JSON"):
        trace.save(tmp_path / "t.jsonl")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [BY_HAND.encode()]


@pytest.mark.skipif(sys.platform != "linux", reason="it needs a folder that not even root can write to")
def test_a_save_that_is_refused_names_the_users_file():
    with pytest.raises(OSError, match=r"'/proc/run\.jsonl'$"):
        aimdo.Trace().save("/proc/run.jsonl")


def test_each_shipped_trace_says_how_it_was_made():
    made = ["routing-code", "routing-languages", "routing-prose", "serving"]
    assert shipped() == [*RECORDED, *made]
    for trace in map(aimdo.Trace.load, RECORDED):
        assert "weights are random" in trace.note and "H100" in trace.hardware.name
    assert all("times are estimated" in aimdo.Trace.load(name).note for name in made)


@pytest.mark.parametrize("name", [*RECORDED, "released"])
def test_a_file_that_the_first_release_wrote_loads_whole_and_replays(tmp_path, name):
    def lines(path):
        return [json.loads(line) for line in gzip.decompress(path.read_bytes()).splitlines()]

    path = ROOT / ("tests/data" if name == "released" else "aimdo/lab/traces") / f"{name}.jsonl.gz"
    (trace := aimdo.Trace.load(path)).save(tmp_path / "again.gz")
    (header, hardware, *rest), again = lines(path), lines(tmp_path / "again.gz")
    new_fields = dict.fromkeys(["unpack", "evict_us", "refuse_us", "event_us"], 0)
    assert header["version"] == 1 and again == [header | {"version": 2}, hardware | new_fields, *rest]
    assert aimdo.simulate(trace, "spread").used_bytes == sum(e.nbytes for e in trace.events if e.kind in USES)


def test_real_routing_has_recency():
    """A token uses more of the last token's experts than of a distant one's. In "moe" it does not."""

    def overlaps(name):
        trace, steps = aimdo.Trace.load(name), []
        for event in trace.events:
            steps += [set()] * (event.kind == "begin")
            if event.kind == "use" and trace.weights[event.subject].slice_bytes:
                steps[-1].add(event[1:3])
        near, far = (sum(len(steps[n] & steps[n - gap]) for n in range(48, 96)) for gap in (1, 45))
        return near / far

    assert overlaps("routing-prose") > 1.1 > overlaps("moe")
