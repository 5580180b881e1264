"""The benchmark's logic. No test here asserts anything about a time that was measured."""

import json
import subprocess
import sys
import weakref
from dataclasses import dataclass, replace

import pytest
import torch
import zoo
from PIL import Image
from transformers import AutoModelForImageTextToText
from typer.testing import CliRunner

import contrafuse as cf
from contrafuse.bench.baseline import batched
from contrafuse.bench.cli import app
from contrafuse.bench.latency import bandwidth, cases, entrants, memory, shapes, throughput, workload
from contrafuse.bench.latency.figures import FASTEST, OWN_PLAIN, Row, compare
from contrafuse.bench.latency.instructions import restricted
from contrafuse.bench.latency.measure import measure
from contrafuse.bench.latency.sample import Sample
from contrafuse.bench.latency.settings import Decoding, Entrant, Settings
from contrafuse.bench.output import table
from contrafuse.runtime.tasks import TaskReader

TINY = Settings(shape="tiny", dtype="float32", device="cpu", new_tokens=6, rounds=1)
ENGINE = Entrant("contrafuse", "engine")
PENALISED = Decoding(temperature=0.9, top_p=0.8, repetition_penalty=1.3)


@dataclass(frozen=True)
class Rude(cf.Method):
    def plan(self, context):
        return cf.Plan((cf.Contrast(cf.Variant("rude", query="{query} Hurry up."), 1.0),))


@pytest.fixture(scope="module")
def tiny():
    return workload.load(TINY)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("private") / "small-llava"
    for part in zoo.load("llava"):
        part.save_pretrained(path)
    return path


def command(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False).stdout


def answer(work, entrant, method):
    if entrant.kind == "engine":
        return entrants.engine_run(work, entrants.wrap(work, entrant), entrant, method)()
    return entrants.peer_run(work, entrant, method)()


@pytest.mark.parametrize(
    ("shape", "published"),
    [("llava-1.5-7b", 7_063_427_072), ("qwen3-vl-8b", 8_767_123_696), ("qwen3-vl-2b", 2_127_532_032)],
)
def test_a_shape_has_as_many_parameters_as_its_checkpoint(shape, published):
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(shapes.CONFIGS[shape]())
    assert model.num_parameters() == published


def test_a_qwen_shape_has_its_buffers_and_decodes_like_transformers(monkeypatch):
    config = shapes._qwen3_vl(shapes._stack(3, 16, 16, 8), shapes._qwen3_tower(1, 64, 16, [0]), tied=True)
    monkeypatch.setitem(shapes.CONFIGS, "qwen3-vl-2b", lambda: config)
    monkeypatch.setattr(workload, "_QWEN_GRID", (1, 4, 4))
    work = workload.load(replace(TINY, shape="qwen3-vl-2b", image_count=2, new_tokens=3))
    usual = AutoModelForImageTextToText.from_config(config)
    torch.testing.assert_close(dict(work.model.named_buffers()), dict(usual.named_buffers()))
    assert work.model.num_parameters() == usual.num_parameters()
    ours, theirs = (answer(work, e, cf.Plain()) for e in (ENGINE, Entrant("peer", "generate")))
    assert ours.token_ids == theirs.token_ids


@pytest.mark.parametrize(
    "method",
    [
        cf.Plain(),
        cf.TPCD(),
        cf.VCD(),
        cf.ICD(),
        cf.Blur(),
        cf.PAI(),
        cf.Devils(),
        cf.DoLa(),
        cf.DeCo(),
        cf.Negative("Guess."),
        cf.Combined(cf.Devils(), cf.VCD()),
    ],
    ids=lambda method: method.name,
)
def test_entrants_do_equal_work_on_a_shape(tiny, method):
    kinds = ["loop", "batched"] if method.name != "plain" else ["generate"]
    ours = answer(tiny, ENGINE, method)
    assert len(set(ours.token_ids)) > 1
    for kind in kinds:
        theirs = answer(tiny, Entrant(kind, kind), method)
        assert theirs.token_ids == ours.token_ids
        assert len(theirs.steps) == len(ours.steps) == TINY.new_tokens - 1


@pytest.mark.parametrize("interface", ["generate", "chat"])
def test_entrants_do_equal_work_with_a_processor(folder, interface):
    settings = replace(TINY, shape=None, model=str(folder), interface=interface, image_count=2)
    work = workload.load(replace(settings, prompt_tokens=200))
    assert work.prompt_tokens == pytest.approx(200, abs=4)
    for method, kind in [(cf.Plain(), "generate"), (cf.TPCD(), "loop"), (cf.Blur(), "loop")]:
        assert answer(work, ENGINE, method).token_ids == answer(work, Entrant(kind, kind), method).token_ids
    replies = entrants.asker(
        work, cf.Engine(work.model, work.processor), replace(ENGINE, requests=3), cf.Plain()
    )()
    assert [reply.stats.vision_passes for reply in replies] == [1, 1, 1]


def test_int8_is_timed_beside_full_precision_and_a_shape_gets_no_drafts(tmp_path):
    options = "--shape tiny --device cpu --new-tokens 40 --rounds 1 --no-memory --method plain --peer none"
    command("latency", *options.split(), "--quantize", "int8", "-o", tmp_path / "out.json")
    rows = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert [(row["entrant"], row["passes_per_token"] >= 1) for row in rows] == [
        ("contrafuse", True),
        ("contrafuse int8", True),
    ]


def test_a_twin_differs_from_the_engine_in_its_one_option(folder, monkeypatch):
    asked, job = [], TaskReader.job
    monkeypatch.setattr(TaskReader, "job", lambda self, task: asked.append(job(self, task)) or asked[-1])
    work = {"methods": ("plain",), "peers": (), "new_tokens": 3, "rounds": 1, "interface": "chat"}
    report = measure(Settings(str(folder), twins=("logprobs", "submit", "drafts"), **work))
    seen = [(one.options.logprobs, one.on_step is not None) for one in asked[-4:]]
    assert seen == [(None, False), (5, False), (None, True), (None, False)]
    assert [(cost.entrant, cost.against) for cost in report.costs] == [
        (f"contrafuse, {twin}", "contrafuse") for twin in ("logprobs", "submit", "drafts")
    ]


def test_drafts_are_counted_on_other_photographs(folder, tmp_path):
    images = [tmp_path / f"{seed}.png" for seed in range(5)]
    for seed, image in enumerate(images):
        zoo.picture(seed).save(image)
    options = ["--model", folder, "--method", "vcd", "--max-new-tokens", 30, "-o", tmp_path / "out.json"]
    assert "2 photographs one at a time, after 3 others" in command(
        "drafts", *images, "--earlier", 3, *options
    )
    (row,) = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert row["same_answers"] == 2 and row["undrafted_tokens_per_pass"] <= min(1, row["tokens_per_pass"])
    for message, *given in [("given twice", *images, images[0], "--earlier", 3), ("takes all 5", *images)]:
        with pytest.raises(cf.InputError, match=message):
            command("drafts", *given, *options)


def test_entrants_sample_alike(tiny):
    samples = [answer(tiny, Entrant(k, k, PENALISED), cf.Plain()) for k in ("engine", "generate", "loop")]
    assert samples[0].token_ids == samples[1].token_ids == samples[2].token_ids
    assert samples[0].token_ids != answer(tiny, ENGINE, cf.Plain()).token_ids


@pytest.mark.parametrize(
    ("method", "kind"), [(cf.Plain(), "generate"), (cf.Plain(), "loop"), (cf.VCD(), "loop")]
)
def test_entrants_search_the_same_beams(method, kind):
    work = workload.load(replace(TINY, new_tokens=12))
    ours, theirs = (answer(work, Entrant(k, k, Decoding(num_beams=3)), method) for k in ("engine", kind))
    assert ours.token_ids == theirs.token_ids != answer(work, ENGINE, method).token_ids
    assert len(ours.steps) == len(theirs.steps) == 11


def test_beams_are_compared_with_generate_and_with_greedy_decoding(tmp_path):
    options = "--shape tiny --device cpu --new-tokens 3 --rounds 1 --no-memory --method plain --peer generate"
    assert "num_beams=3" in command("latency", *options.split(), "--num-beams", 3, "-o", tmp_path / "b.json")
    report = json.loads((tmp_path / "b.json").read_text())
    assert {r["against"] for r in report["speedups"] + report["costs"]} == {
        "model.generate",
        FASTEST,
        "greedy",
    }


@pytest.mark.parametrize("kind", ["loop", "batched"])
def test_a_random_trigger_has_one_seed_for_all_entrants(tiny, monkeypatch, kind):
    monkeypatch.setattr(tiny, "settings", replace(TINY, new_tokens=24))
    method = cf.HTDC(trigger="random", random_rate=0.5, lambda_v=9.0)
    ours, theirs = (answer(tiny, entrant, method) for entrant in (ENGINE, Entrant(kind, kind)))
    assert (ours.token_ids, ours.trigger_rate) == (theirs.token_ids, theirs.trigger_rate)


@pytest.mark.parametrize(("parameters", "beta"), [((), 0), (("beta=0.2", "tpcd.beta=0.2"), 0.2)])
def test_tpcd_is_timed_without_its_mask_unless_one_is_set(parameters, beta):
    settings = replace(TINY, new_tokens=2, methods=("tpcd", "tpcd-gated"), parameters=parameters, peers=())
    methods = measure(settings).subject.methods
    assert methods["tpcd"]["beta"] == methods["tpcd-gated"]["tpcd"]["beta"] == beta


def test_a_peer_sits_out_a_method_that_it_lacks():
    assert not cases.has_baseline(cf.Combined(cf.Devils(), Rude()))
    case = cases.Case("devils", cf.Devils(), "devils")
    assert [entrants.takes_part(Entrant(k, k), case) for k in ("batched", "compiled")] == [True, False]


@pytest.mark.parametrize(("warm", "passes"), [(False, [1, 1]), (True, [1, 0, 1, 0])])
def test_only_a_warm_run_finds_its_image_cached(tiny, monkeypatch, warm, passes):
    engine, seen = cf.Engine(tiny.model), []
    generate = engine.generate
    monkeypatch.setattr(engine, "generate", lambda **given: seen.append(generate(**given)) or seen[-1])
    run = entrants.engine_run(tiny, engine, replace(ENGINE, warm=warm), cf.TPCD())
    run()
    run()
    assert [output.replies[0].stats.vision_passes for output in seen] == passes


@pytest.mark.parametrize(("max_batch", "width"), [(2, 2), (1, 1)])
def test_a_batch_is_credited_only_with_the_requests_that_ran_together(tiny, max_batch, width):
    """Two images fit one pass on any device, so their requests can start together."""
    engine = cf.Engine(tiny.model, max_batch=max_batch)
    sample = entrants.engine_run(tiny, engine, replace(ENGINE, requests=2), cf.TPCD(beta=0))()
    assert sample.width == width


def test_thresholds_give_the_trigger_rates_asked_for():
    methods = ("htdc", "htdc-riding", "tpcd-gated")
    report = measure(replace(TINY, new_tokens=40, methods=methods, trigger_rates=(0, 5.3, 20), peers=()))
    assert {row.method: row.trigger_rate for row in report.rows} == {
        "htdc-never": 0,
        "htdc 5.3%": 0.05,
        "htdc 20%": 0.2,
        "htdc-riding 5.3%": 0.05,
        "plain": 0,
        "tpcd-gated": 0,
    }
    passes = {row.method: row.passes_per_token for row in report.rows}
    assert passes["htdc-never"] == passes["htdc-riding 5.3%"] == 1 < passes["htdc 20%"]


@pytest.mark.parametrize("kind", ["loop", "batched"])
@pytest.mark.parametrize("method", [cf.HTDC(), cf.HTDC(trigger="margin"), cf.M3ID()], ids=lambda m: m.name)
def test_a_peer_triggers_on_the_steps_that_it_is_given(tiny, kind, method):
    for schedule in ([False] * 6, [False, True, True] * 2):
        sample = entrants.peer_run(tiny, Entrant(kind, kind), method, schedule)()
        assert sample.trigger_rate == sum(schedule) / 6
        probes = 0 if kind == "batched" else 1 if method.name == "m3id" else 2
        assert sample.forward_passes == 6 + probes * sum(schedule)


def test_peers_repeat_the_triggers_of_the_engine_where_rounding_parts_them(monkeypatch):
    monkeypatch.setattr("contrafuse.bench.baseline.formulas.hesitation", lambda *_: 0.0)
    report = measure(replace(TINY, methods=("htdc",), trigger_rates=(50,), peers=("loop",)))
    ours, theirs = (row.trigger_rate for row in report.rows)
    assert ours == theirs > 0
    assert report.tuning_s is not None


def test_a_run_that_fails_late_has_saved_its_rounds_and_let_go_of_the_model(monkeypatch):
    models, saved = weakref.WeakSet(), []

    def random_model(*arguments):
        models.add(model := shapes.random_model(*arguments))
        return model

    def peaks(*_):
        raise MemoryError(f"{len(models)} models alive")

    monkeypatch.setattr(workload, "random_model", random_model)
    monkeypatch.setattr(memory, "is_measurable", lambda device: True)
    monkeypatch.setattr(memory, "peaks", peaks)
    with pytest.raises(MemoryError, match="0 models"):
        measure(replace(TINY, methods=("plain", "vcd"), rounds=2, memory=True), saved.append)
    assert [(r.settings.rounds, len(r.rows[0].request_ms_by_round)) for r in saved] == [(1, 1), (2, 2)]


def test_the_compiled_peer_traces_once_and_keeps_what_a_cuda_graph_needs_in_place(tiny, monkeypatch):
    moving = []

    def backend(graph, inputs):
        # A CUDA graph copies every other input at each replay, and is refused if it writes to one.
        fixed = [isinstance(x, torch.nn.Parameter) or hasattr(x, "_dynamo_static_input_type") for x in inputs]
        moving.append(sorted(tuple(x.shape) for x, static in zip(inputs, fixed, strict=True) if not static))
        return graph.forward

    step = torch.compile(batched._forward, backend=backend, fullgraph=True, dynamic=False)
    monkeypatch.setattr(batched, "_compiled_forward", lambda device: step)
    for method in (cf.TPCD(), cf.VCD(), cf.ICD()):  # all on one static cache
        theirs = answer(tiny, Entrant("compiled", "compiled"), method)
        assert theirs.token_ids == answer(tiny, ENGINE, method).token_ids
    assert moving == [[(2, 1), (2, 1), (2, 128)]]  # the tokens, their positions and the mask


def test_a_parameter_goes_to_the_methods_that_have_it():
    methods = cases.parse(["plain", "vcd", "icd"], ["alpha=3", "noise-step=7"])
    assert methods == {"plain": cf.Plain(), "vcd": cf.VCD(alpha=3, noise_step=7), "icd": cf.ICD(alpha=3)}


def test_figures_and_ratios():
    def row(label, entrant, *runs):
        samples = [Sample([0] * 4, steps, total, sum(steps), 8, 0.5, 1, 40.0) for total, steps in runs]
        return Row.of(label, entrant, samples, first_run_s=99.0, decoder_bytes=40)

    ours = row("tpcd", ENGINE, (10, [1, 1, 4]), (11, [1, 1, 4]), (500, [90, 90, 90]))
    assert (ours.first_token_ms, ours.request_ms) == (5000, 11000)
    assert (ours.step_median_ms, ours.step_p95_ms, ours.step_mean_ms) == pytest.approx((1000, 3700, 2000))
    assert (ours.passes_per_token, ours.bandwidth_share) == (2, 0.5)
    rows = [
        ours,
        row("plain", ENGINE, (5.5, [1, 1, 1])),
        row("tpcd", Entrant("loop", "loop"), (44, [12, 12, 12])),
        row("tpcd", Entrant("batched", "batched"), (55, [6, 6, 6])),
    ]
    speedups, costs = compare(rows, [cases.Case("tpcd", cf.TPCD(), "tpcd")], [ENGINE.name])
    assert {r.against: (r.first_token, r.decoding, r.request) for r in speedups + costs} == {
        "loop": pytest.approx((1.6, 6, 4)),
        "batched": pytest.approx((7.4, 3, 5)),
        FASTEST: pytest.approx((1.6, 3, 4)),
        OWN_PLAIN: pytest.approx((2, 2, 2)),
    }


def test_a_step_reads_the_layers_and_the_head_but_not_the_embeddings(tiny):
    layer = 4 * 64 * 64 + 3 * 64 * 128 + 2 * 64
    assert bandwidth.decoder_bytes(tiny.model) == 4 * (4 * layer + 64 + 512 * 64)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_peak_holds_what_the_run_allocated_and_nothing_from_before(monkeypatch):
    def allocate(work, entrant, megabytes):
        return lambda: torch.ones(megabytes << 18)

    monkeypatch.setattr(entrants, "peer_run", allocate)
    large, small = memory._peaks(TINY, Entrant("loop", "loop"), [200, 1], torch.get_num_threads())
    assert (large - small) >> 20 == pytest.approx(200, abs=20)


def test_an_instruction_set_holds_for_the_run_only():
    native = pytest.importorskip("contrafuse.ops.native")
    before = native.instruction_sets()
    with restricted("portable"):
        assert native.instruction_sets() == ["portable"]
    assert native.instruction_sets() == before


def test_the_command_writes_a_table_json_and_a_plot(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "mine", sys.modules[__name__])
    path = tmp_path / "new" / "figures.json"
    options = "--shape tiny --device cpu --new-tokens 2 --rounds 2 --batch 2 --warm --no-memory --peer loop"
    text = command("latency", *options.split(), "--method", "tpcd,mine:Rude", "-o", path)
    assert "random weights" in text
    assert "warm caches" in text
    report = json.loads(path.read_text())
    assert {len(row["request_ms_by_round"]) for row in report["rows"]} == {2}
    assert {(ratio["method"], ratio["against"]) for ratio in report["speedups"]} == {
        *(("tpcd", rival) for rival in ("baseline loop", FASTEST, "one at a time")),
        ("mine:Rude", "one at a time"),
    }
    assert report["machine"]["versions"]["torch"] in torch.__version__
    with Image.open(path.with_suffix(".png")) as picture:
        assert picture.convert("L").getextrema()[0] < 128


def test_settings_are_reported_without_paths(folder):
    public = Settings(model=str(folder), images=(str(folder / "cat.jpg"),)).without_paths()
    assert (public.model, public.images) == ("small-llava", ("cat.jpg",))


@pytest.mark.parametrize(
    "method", ["vcd", "htdc --set trigger=random --set random_rate=0.7 --set lambda_v=9"]
)
def test_throughput_compares_the_same_rows(folder, tmp_path, method):
    for number in range(2):
        zoo.picture(number).save(tmp_path / f"{number}.png")
    rows = [{"image": f"{at % 2}.png", "text": f"Is there a {'big ' * at}cat?"} for at in range(6)]
    rows[4]["candidates"] = ["yes", "no"]  # one of the baseline's two
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    options = f"--method {method} --max-new-tokens 3 --baseline-rows 2 --dtype float32 --device cpu".split()
    command("throughput", tmp_path / "rows.json", "--model", folder, *options, "-o", tmp_path / "out.json")
    text = (tmp_path / "out.json").read_text()
    figures = [(row["rows"], row["vision_passes"], row["same_answers"]) for row in json.loads(text)["rows"]]
    assert figures == [(6, 4, 1), (6, 4, 1), (2, None, None)]
    assert str(tmp_path.parent) not in text
    assert throughput.spaced(252, 4) == [31, 94, 157, 220]
    assert throughput.spaced(2, 9) == [0, 1]


def test_llama_cpp_computes_the_decoder_it_is_given(tmp_path):
    llama_cpp = pytest.importorskip("llama_cpp")
    from contrafuse.bench.latency.llama import write_gguf

    model = shapes.random_model("tiny", torch.bfloat16, torch.device("cpu"))
    write_gguf(model, tmp_path / "tiny.gguf")
    peer = llama_cpp.Llama(str(tmp_path / "tiny.gguf"), n_threads=1, logits_all=True, verbose=False)
    peer.eval([7])  # at position 0, RoPE's layout makes no difference
    expected = model.float()(input_ids=torch.tensor([[7]])).logits[0, 0]
    torch.testing.assert_close(torch.tensor(peer.scores[0]), expected, atol=0.1, rtol=0)
    report = measure(replace(TINY, methods=("plain",), peers=("llama",)))
    assert [(r.against, r.first_token, r.request) for r in report.speedups] == [("llama.cpp", None, None)]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--model x", "either --model or --shape"),
        ("--interface chat", "no processor"),
        ("--peer vllm", "unknown peer 'vllm'"),
        ("--peer compiled --temperature 1", "neither samples"),
        ("--peer generate --method vcd", "add plain"),
        ("--peer batched --num-beams 2", "or beams"),
        ("--num-beams 2 --temperature 1", "does not sample"),
        ("--num-beams 2 --batch 2", "one request at a time"),
        ("--top-p 0.5", "--temperature"),
        ("--trigger-rate 101", "percentage"),
        ("--method plain --set alpha=1", "none of plain"),
        ("--prompt-tokens 5", "before any is added"),
        ("--method plain --prompt-tokens 4096 --new-tokens 2", "context is full"),
        ("-o figures.csv", r"\.json"),
    ],
)
def test_a_faulty_option_is_named(options, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(cf.InputError, match=cause):
        command("latency", "--shape", "tiny", *options.split())


def test_a_table_drops_empty_columns():
    assert table("T", ["a", "b", "c"], [["x", "", "1.5"]], labels=1).splitlines()[2:] == [
        "| a   |   c |",
        "| --- | --: |",
        "| x   | 1.5 |",
    ]


def test_the_demo_and_the_options_need_no_torch(tmp_path):
    code = "import sys, contrafuse.bench.cli; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=tmp_path)
    subprocess.run([sys.executable, "-m", "contrafuse.demo", "scene.png"], check=True, cwd=tmp_path)
    with Image.open(tmp_path / "scene.png") as scene:
        assert scene.size == (640, 480)
