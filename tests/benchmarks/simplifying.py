"""Published ONNX models, from file to file, beside onnxslim."""

import statistics
import subprocess
import sys
import time

import huggingface_hub
import numpy
import onnx
import onnxruntime

ROUNDS = 5


def sentence(dice):
    ids = dice.integers(1000, 2000, (2, 12))
    return {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}


def phonemes(dice):
    without_noise = numpy.array([0, 1, 0], "f")
    ids = dice.integers(3, 100, (1, 12))
    return {"input": ids, "input_lengths": numpy.array([12]), "scales": without_noise}


def styled_phonemes(dice):
    style = dice.normal(0, 0.1, (1, 256)).astype("f")
    return {
        "input_ids": dice.integers(1, 100, (1, 12)),
        "style": style,
        "speed": numpy.ones(1, "f"),
    }


VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
MODELS = {
    "all-MiniLM-L6-v2": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", sentence),
    "Piper": ("rhasspy/piper-voices", VOICE, phonemes),
    "Kokoro-82M": ("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx", styled_phonemes),
}


def count(graph):
    inner = (each.g for node in graph.node for each in node.attribute if each.HasField("g"))
    return sum(node.op_type != "Constant" for node in graph.node) + sum(map(count, inner))


def seconds(words):
    start = time.perf_counter()
    subprocess.run(words, check=True, capture_output=True)
    return time.perf_counter() - start


def first_output(path, inputs):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options).run(None, inputs)[0]


def report(folder):
    print("\n| Model | Nodes | regraft leaves | onnxslim | regraft, s | onnxslim | Ratio | Error |")
    print("|---" * 8 + "|")
    ours, theirs = folder / "ours.onnx", folder / "theirs.onnx"
    for name, (repository, file, make_inputs) in MODELS.items():
        given = huggingface_hub.hf_hub_download(repository, file)
        commands = (
            ["regraft", "rewrite", given, "-r", "onnx_simplify", "-o", ours],
            [sys.executable, "-m", "onnxslim", given, theirs],
        )
        rounds = [[seconds(words) for words in commands] for _ in range(ROUNDS)]
        own, peer = map(statistics.median, zip(*rounds, strict=True))
        nodes = " | ".join(f"{count(onnx.load(path).graph):,}" for path in (given, ours, theirs))
        inputs = make_inputs(numpy.random.default_rng(0))
        error = abs(first_output(ours, inputs) - first_output(given, inputs)).max()
        print(f"| {name} | {nodes} | {own:.2f} | {peer:.2f} | {own / peer:.2f} | {error:.0e} |")
