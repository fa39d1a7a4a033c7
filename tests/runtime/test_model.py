import gc
import os
import pickle
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import poem_compile
from poem_runtime import PoemError, load
from tiny_models import SEGMENTER, clouds, compiled, expected, onnx_model


@pytest.fixture(scope="module")
def model():
    return load(compiled())


def thread_count():
    return len(os.listdir("/proc/self/task"))


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_any_count_on_any_threads_gives_numpy_s_answer(threads):
    classifier, segmenter = load(compiled(), threads), load(compiled(SEGMENTER), threads)
    tile = classifier.manifest.arena.tile
    for count in (1, 2, tile - 1, tile, tile + 1, 5000, 3):
        batch = clouds(3, count, seed=count)
        assert_array_equal(classifier(batch), expected(batch)[0], strict=True)
        assert_array_equal(classifier(batch[1]), expected(batch[1])[0], strict=True)
        assert_array_equal(segmenter(batch, category=[1, 0, 1]), expected(batch, [1, 0, 1])[0], strict=True)
        assert_array_equal(segmenter(batch[0], category="lamp"), expected(batch[0], 1)[0], strict=True)


def test_ten_million_points_are_all_used(model):
    few = clouds(1, 40)[0]
    many = np.resize(few[:20], (10_000_000, 3))
    many[-20:] = few[20:]
    assert (expected(few)[0] != expected(few[:20])[0]).any()
    assert_array_equal(model(many), expected(few)[0])


def test_any_real_array_is_accepted(model):
    cloud = clouds(1, 50)[0]
    unaligned = np.frombuffer(b"\0" + cloud.tobytes(), np.float32, offset=1).reshape(-1, 3)
    read_only = np.frombuffer(cloud.tobytes(), np.float32).reshape(-1, 3)
    forms = (cloud.astype(">f4"), cloud.astype(float), np.asfortranarray(cloud), cloud[::-1], cloud.tolist())
    for form in (*forms, unaligned, read_only):
        assert_array_equal(model(form), expected(cloud)[0])


@pytest.mark.parametrize(
    ("points", "reason"),
    [
        (np.zeros((0, 3)), "cloud is empty"),
        (np.zeros((0, 5, 3)), "batch is empty"),
        (np.zeros((3, 100)), r"expected points of shape \(points, 3\).*\(3, 100\)"),
        (np.zeros(3), "expected points of shape"),
        (np.zeros((1, 1, 5, 3)), "expected points of shape"),
        (np.zeros((5, 3), complex), "real numbers"),
        ("scan.ply", "real numbers"),
        (None, "real numbers"),
        ([[0, 0, 0], [0, 0]], "not an array"),
        ([[0, 0, 0]] * 99 + [[0, 0, np.nan]], "must be finite"),
        ([[[0, 0, 0]], [[-np.inf, 0, 0]]], "cloud 1: .*must be finite"),
        ([[1e300, 0, 0]], "too large for float32"),
        (np.broadcast_to(np.float32(0), (10**10, 3)), "at most .* points"),
    ],
)
def test_bad_input_is_a_clear_error_and_harms_nothing(model, points, reason):
    with pytest.raises(PoemError, match=reason):
        model(points)
    assert_array_equal(model(clouds(1, 9)), expected(clouds(1, 9))[0])


@pytest.mark.parametrize(
    ("category", "reason"),
    [(None, "needs the object's category"), (2, "unknown"), (-1, "unknown"), (0.5, "unknown"), ([0, 1], "each of 3")],
)
def test_a_bad_category_is_refused(category, reason):
    with pytest.raises(PoemError, match=reason):
        load(compiled(SEGMENTER))(clouds(3, 4), category)


@pytest.mark.parametrize("threads", [0, -1, 257, 1.5, "2"])
def test_a_bad_thread_count_is_refused(threads):
    with pytest.raises(PoemError, match="threads must be from 1 to 256"):
        load(compiled(), threads)


def test_a_foreign_graph_keeps_its_own_shape():
    foreign = load(poem_compile.compile(onnx_model(None, channels_first_points=40)))
    batch = clouds(1, 40)
    assert_array_equal(foreign(batch.transpose(0, 2, 1)), expected(batch)[0], strict=True)
    with pytest.raises(PoemError, match=r"\(3, 40\)"):
        foreign(batch)


def test_python_threads_share_a_model():
    shared = load(compiled(), threads=2)
    batches = [clouds(2, 50 + 37 * seed, seed=seed) for seed in range(40)]
    with ThreadPoolExecutor(6) as pool:
        for batch, logits in zip(batches * 3, pool.map(shared, batches * 3), strict=True):
            assert_array_equal(logits, expected(batch)[0])


def test_a_call_releases_the_interpreter_lock(model):
    """With a switch interval this long, the other thread can run only if the call itself lets go."""
    cloud, go, ran = clouds(1, 100_000)[0], threading.Event(), []
    other = threading.Thread(target=lambda: ran.append(go.wait()))
    other.start()
    model(cloud)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        go.set()
        released = any(model(cloud) is not None and ran for _ in range(200))
    finally:
        sys.setswitchinterval(interval)
        other.join()
    assert released


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_gets_workers_of_its_own():
    threaded, batch = load(compiled(), threads=3), clouds(2, 900)
    answer = threaded(batch)
    child = os.fork()
    if not child:
        try:
            fine = np.array_equal(threaded(batch), answer) and thread_count() == 3
            del threaded
            os._exit(0 if fine else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert_array_equal(threaded(batch), answer)


def test_idle_workers_sleep_and_end_with_the_model():
    artifact = compiled()
    gc.collect()
    before, files = set(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))
    threaded = load(artifact, threads=4)
    threaded(clouds(1, 900))
    workers = set(os.listdir("/proc/self/task")) - before
    assert len(workers) == 3

    def eventually(condition):
        return any(condition() or time.sleep(0.01) for _ in range(1000))

    def asleep(worker):
        with open(f"/proc/self/task/{worker}/status") as status:
            return "sleeping" in status.read()

    assert eventually(lambda: all(map(asleep, workers)))
    del threaded
    assert eventually(lambda: not workers & set(os.listdir("/proc/self/task")))
    assert len(os.listdir("/proc/self/fd")) == files


def test_models_loaded_in_turn_keep_their_own_code(monkeypatch):
    cloud = clouds(1, 30)[0]
    kept = [load(compiled()), load(compiled(SEGMENTER))]
    monkeypatch.delattr(os, "memfd_create")
    kept.append(pickle.loads(pickle.dumps(kept[0])))
    assert_array_equal(kept[1](cloud, 0), expected(cloud, 0)[0])
    assert_array_equal(kept[0](cloud), kept[2](cloud))


def test_a_trace_gives_a_layer_s_bits(model):
    cloud = clouds(1, 250)[0]
    output, taps = model.trace(cloud)
    logits, signs = expected(cloud)
    (number,) = (number for number in taps if model.manifest.kernels[number].tap.channels == 128)
    bits, seen = taps[number]
    assert seen.any()
    assert_array_equal(np.unpackbits(bits[seen], axis=1, count=128, bitorder="little"), (signs > 0)[: len(seen)][seen])
    assert_array_equal(output[0], logits)
