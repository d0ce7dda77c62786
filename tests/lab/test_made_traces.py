"""Traces that were not recorded: built by hand, imported, interleaved and estimated."""

import copy
import gzip

import numpy
import pytest
import torch
import transformers

import aimdo
from tests.support import FUSED_EXPERTS, Chain, MiB

ROUTING = [[[0, 3], [1, 2]], [[3, 1], [2, 0]]]
TABLE = "step,layer,expert\n" + "".join(
    f"{step},{layer},{expert}\n"
    for step, layers in enumerate(ROUTING)
    for layer, picks in enumerate(layers)
    for expert in picks
)


def uses(trace):
    return [(trace.weights[e.subject].name, e.offset, e.nbytes) for e in trace.events if e.kind == "use"]


def built(name="model", steps=3, held="1MiB"):
    builder = aimdo.TraceBuilder("rtx 4090", page_size="2MiB")
    model = builder.model(name)
    dense, stack = (
        builder.weight(model, "layers.0.q", "4MiB"),
        builder.weight(model, "layers.0.up", "2MiB", experts=4),
    )
    builder.memory(held)
    for step in range(steps):
        with builder.step(model):
            builder.use(dense, device_us=1000, waits=True)
            builder.hint(step=step)
            builder.use(stack, step % 4)
    return builder.build()


def test_a_built_trace_replays_and_is_saved_whole(tmp_path):
    (trace := built()).save(tmp_path / "t")
    assert aimdo.Trace.load(tmp_path / "t") == trace and trace.hardware.link == 24e9
    result = aimdo.simulate(trace, "lru")
    assert [step.uploaded_bytes for step in result.steps] == [6 * MiB, 2 * MiB, 2 * MiB] and result.seconds > 0.003


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda b: b.use(1), "1 is no weight"),
        (lambda b: b.use(0, 4), "4 is no expert of 'w': there are 4"),
        (lambda b: b.use(0, host_us=-1), "microseconds"),
        (lambda b: b.use(0, device_us=float("nan")), "microseconds"),
        (lambda b: b.weight("m", "w", 1), "'m' is no model"),
        (lambda b: b.weight(0, "w", "1MiB", experts=5000), "from 2 to 1024"),
        (lambda b: b.hint(x=object()), "a hint holds"),
        (lambda b: aimdo.TraceBuilder("Voodoo"), "unknown card 'Voodoo'.*RTX 4090"),
        (lambda b: aimdo.TraceBuilder({"link": "pcie3"}), "a card has link, memory"),
    ],
)
def test_a_mistake_is_named_and_adds_nothing(mistake, message):
    builder = aimdo.TraceBuilder()
    builder.weight(builder.model("m"), "w", "1MiB", experts=4)
    before = builder.build()
    with pytest.raises(ValueError, match=message):
        mistake(builder)
    assert builder.build() == before


def test_a_routing_table_becomes_uses_of_experts():
    trace = aimdo.trace_from_routing(numpy.array(ROUTING), "4MiB", dense_size="1MiB", experts=8)
    first = [
        ("layers.0.attention", 0, MiB),
        ("layers.0.experts", 0, 4 * MiB),
        ("layers.0.experts", 12 * MiB, 4 * MiB),
    ]
    assert uses(trace)[:3] == first and len(uses(trace)) == 12 and trace.weights[1].nbytes == 32 * MiB
    assert aimdo.simulate(trace, "lru").uploaded_bytes == (2 + 6 * 4) * MiB


@pytest.mark.parametrize(
    "data",
    [
        TABLE.encode(),
        TABLE.replace("\n", "\r\n").encode("utf-8-sig"),
        TABLE.replace("\n", "\r").encode(),
        TABLE.replace(",", ";").upper().encode(),
        TABLE.replace(",", "\t").replace("step", "Token").encode(),
        ("# a comment\n\n" + TABLE.replace(",", ", ") + "\n,,\n").encode(),
        TABLE.replace("\n", ',"a,b"\n').encode(),
        TABLE.replace("3\n", "3.0\n").strip().encode(),
    ],
)
@pytest.mark.parametrize("name", ["t.csv", "t.csv.GZ"])
def test_a_table_as_people_save_it(tmp_path, data, name):
    (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith("GZ") else data)
    assert aimdo.trace_from_routing(tmp_path / name, "2MiB") == aimdo.trace_from_routing(ROUTING, "2MiB")


@pytest.mark.parametrize(
    ("routing", "message"),
    [
        (b"", "line 1: the heading must have"),
        (b"step,layer,expert\n", "no picks"),
        (b"step,layer,expert\n0,0,1\n0,x,1\n", "line 3: a layer is a whole number"),
        (b"step,layer,expert\n0,0\n", "line 2: this has 2 fields"),
        (b"step,layer,expert\n0,0,1,2\n", "line 2: this has 4 fields"),
        (b"step,layer,expert,expert\n", "two columns 'expert'"),
        (TABLE.encode("utf-16"), "not UTF-8"),
        (b"a" * 100_000, "fewer than 65536 characters"),
        ([[0, 1]], "three levels"),
        (numpy.array([[[False, True]]]), "no mask"),
        ([[[-1]]], "an expert is a whole number from 0 to 1023"),
    ],
    ids=lambda given: str(given)[:20],
)
def test_a_bad_table_is_refused_with_its_cause(tmp_path, routing, message):
    if isinstance(routing, bytes):
        (tmp_path / "t.csv").write_bytes(routing)
        routing = tmp_path / "t.csv"
    with pytest.raises(ValueError, match=message):
        aimdo.trace_from_routing(routing, "2MiB")


def order(trace):
    return [event.subject for event in trace.events if event.kind == "begin"]


def test_traces_take_turns():
    first, second = built(steps=5), built(steps=2, held="3MiB")
    trace = aimdo.interleave([first, second], turn=[2, 1])
    assert order(trace) == [0, 0, 1, 0, 0, 1, 0] and [model.name for model in trace.models] == [
        "model",
        "model #2",
    ]
    assert [event.nbytes for event in trace.events if event.kind == "memory"] == [MiB, 3 * MiB]
    assert aimdo.simulate(trace).uploaded_bytes == sum(aimdo.simulate(t).uploaded_bytes for t in (first, second))
    drawn, again, other = (
        order(aimdo.interleave([first, second], weights=[3, 1], turns=400, seed=s)) for s in (0, 0, 1)
    )
    assert drawn == again != other and 80 < sum(drawn) < 120


@pytest.mark.parametrize(
    "options",
    [{"turn": 0}, {"turn": [1]}, {"weights": [1, 0]}, {"turns": 10**9}, {"turns": -1}, {"traces": "llm"}],
)
def test_bad_turns_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        aimdo.interleave(**{"traces": [built(), built()]} | options)


SMALL = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
}


@pytest.mark.parametrize("kind", ["Llama", "Mixtral", "Qwen3Moe"])
def test_an_estimate_has_the_uses_of_a_recording(host, kind):
    config = getattr(transformers, f"{kind}Config")(vocab_size=4096, moe_intermediate_size=32, **SMALL)
    model, routing = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config)).bfloat16(), []
    for name, module in model.named_modules():
        if name.endswith(".experts"):
            model.set_experts_implementation(FUSED_EXPERTS)
            module.register_forward_pre_hook(lambda module, given: routing[-1].append(given[1][0].tolist()))
    aimdo.offload(model, device="cpu")
    with aimdo.record() as recorded:
        for token in range(3):
            routing.append([])
            model(torch.tensor([[token]]))
    estimated = aimdo.estimate_trace(config, steps=3, routing=routing if routing[0] else None)
    assert sorted(uses(estimated)) == sorted(uses(recorded))


def test_the_time_follows_the_card_and_the_work():
    with torch.device("meta"):
        model = Chain(8, 8192).bfloat16()

    def ms(card, rows):
        trace = aimdo.estimate_trace(
            model, card, inputs=torch.empty(rows, 8192, dtype=torch.bfloat16, device="meta")
        )
        return aimdo.simulate(trace).step_seconds * 1e3

    assert 1 < ms("T4", 1) / (8 * 2 * 8192**2 / 320e6) < 1.6 and 1 < ms("T4", 8192) / (16 * 8192**3 / 65e9) < 1.8
    assert ms("T4", 8192) > 10 * ms("H100", 8192)


def test_a_config_in_a_folder_with_a_context(tmp_path):
    transformers.LlamaConfig(**SMALL).save_pretrained(tmp_path)
    short, long = (aimdo.estimate_trace(tmp_path, context=context).events[0].nbytes for context in (0, 100_000))
    assert long - short > 100_000 * 2 * 2 * 256 * 2  # the keys and values


class Branching(Chain):
    def forward(self, x):
        return super().forward(x) if x.sum() > 0 else x


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: transformers.MixtralConfig(**SMALL), {}, "is a mixture.*'uniform'"),
        (
            lambda: transformers.MixtralConfig(**SMALL),
            {"routing": [[[9], [0]]]},
            "up to 9. The model has 2 layers of 8",
        ),
        (lambda: transformers.LlamaConfig(**SMALL), {"routing": "uniform"}, "picks no experts"),
        (lambda: transformers.LlamaConfig(**SMALL), {"steps": 10**9}, "too many"),
        (lambda: transformers.BartConfig(), {}, "has an encoder"),
        (lambda: Chain(1), {"inputs": torch.ones(1024)}, "is on cpu"),
        (lambda: Chain(1).to("meta"), {}, "needs `inputs`"),
        (lambda: Branching(1).to("meta"), {"inputs": torch.ones(1024)}, "cannot run on the meta device"),
    ],
)
def test_what_cannot_be_estimated_is_refused(make, options, message):
    with pytest.raises(ValueError, match=message):
        aimdo.estimate_trace(make(), **options)


def test_a_batch_draws_the_experts_of_each_token():
    config = transformers.Qwen3MoeConfig(num_experts=128, num_experts_per_tok=8, moe_intermediate_size=32, **SMALL)
    with torch.device("meta"):
        model = transformers.Qwen3MoeForCausalLM(config).bfloat16()
    trace = aimdo.estimate_trace(model, inputs=torch.zeros(8, 1, dtype=torch.long), routing="uniform", steps=20)
    assert sum(event.gathered for event in trace.events) / (20 * 4) == pytest.approx(
        128 * (1 - (15 / 16) ** 8), abs=1.5
    )


def test_each_launch_of_a_gather_crosses_the_link():
    trace = aimdo.trace_from_routing([[[1]]] * 2, "2MiB", experts=numpy.int64(4))
    first = trace.events[1]._replace(gathered=True, host_us=0.0, device_us=0.0, waits=False)
    trace.events[1:2] = [first, first._replace(offset=0, host_us=5.0)] * 3
    steps = aimdo.simulate(trace, "lru").decisions
    assert sum(each.kind == "stream" for each in steps) == 6


@pytest.mark.parametrize("gather", [True, False])
def test_a_grouped_matmul_takes_the_room_of_a_whole_stack(tmp_path, gather):
    builder = aimdo.TraceBuilder(page_size="2MiB")
    model = builder.model("m")
    stacks = [builder.weight(model, f"layers.{n}.experts", "2MiB", experts=8) for n in range(2)]
    for step in range(64):
        with builder.step(model):
            builder.use(stacks[0], step % 8), builder.use(stacks[1], step % 8)
    trace, uploaded = builder.build(), []
    for grouped in False, True:
        trace.events = [e._replace(gathered=True, grouped=grouped) if e.kind == "use" else e for e in trace.events]
        trace.save(tmp_path / "t")
        results = [
            aimdo.simulate(tmp_path / "t", "lru", size, skip=32, gather=gather) for size in ("32MiB", "64MiB")
        ]
        uploaded.append([bool(result.uploaded_bytes) for result in results])
    assert uploaded == [[False, False], [True, False]]


@pytest.mark.parametrize(("budget", "writes"), [("8MiB", 1), ("32MiB", 0)])
def test_the_host_pays_for_an_address_table_only_if_its_experts_have_moved(budget, writes):
    builder = aimdo.TraceBuilder(page_size="2MiB")
    stack = builder.weight(model := builder.model("m"), "experts", "2MiB", experts=8)
    for step in range(32):
        with builder.step(model):
            builder.use(stack, step % 8)
    trace, seconds = builder.build(), []
    trace.events = [event._replace(gathered=event.kind == "use") for event in trace.events]
    for miss_us in 10_000.0, 20_000.0:
        trace.hardware = trace.hardware._replace(miss_us=miss_us)
        seconds.append(aimdo.simulate(trace, "lru", budget, skip=16).step_seconds)
    assert seconds[1] - seconds[0] == pytest.approx(writes * (0.01 + 0.003), abs=1e-4)  # a miss, and its write


def test_a_stack_needs_room_only_for_what_is_used_at_once():
    builder = aimdo.TraceBuilder(page_size="2MiB")
    stack = builder.weight(model := builder.model("m"), "experts", "2MiB", experts=8)
    builder.memory("8MiB")
    for step in range(4):
        with builder.step(model):
            builder.use(stack, step)
    trace = builder.build()
    assert aimdo.simulate(trace, "lru", "10MiB").uploaded_bytes == 8 << 20
    trace.events = [event._replace(gathered=event.kind == "use") for event in trace.events]
    assert aimdo.simulate(trace, "lru", "8MiB").uploaded_bytes == 8 << 20
    with pytest.raises(ValueError, match=r"needs 2\.0 MiB"):
        aimdo.simulate(trace, "lru", "8MiB", gather=False)
    trace.events = [event._replace(grouped=event.gathered) for event in trace.events]
    with pytest.raises(ValueError, match=r"needs 16\.0 MiB"):
        aimdo.simulate(trace, "lru", "20MiB")
