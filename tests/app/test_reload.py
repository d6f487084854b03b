"""SIGHUP and --watch, on real servers. Each model here multiplies by a factor, so an answer shows which one gave it."""

import contextlib
import hashlib
import http.client
import json
import os
import shutil
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import psutil
import pytest
import tritonclient.http as triton
from onnx import TensorProto, helper, numpy_helper

from app import reloading
from app.reloading import ModelFolder
from app.settings import MIB
from ops.inprocess import Function
from opserve import Client, NotFoundError
from tests.calling import HOLDING_PLUGIN, client_of, connected, head, holding, metric, reply_on
from tests.command import opserve
from tests.serving import serving, wait_until

BODY = b'{"inputs": [{"dtype": "float32", "shape": [1], "data": "AACAPw=="}], "encoding": "list"}'


def scaling(factor, size=1):
    """y = x · factor, by way of two weights that cancel only if they are of one version."""
    weights = {"twice": np.full(size, 2 * factor, np.float32), "once": np.full(1, factor, np.float32)}
    nodes = [
        helper.make_node("Mul", ["x", "twice"], ["wide"]),
        helper.make_node("ReduceMax", ["wide"], ["a"]),
        helper.make_node("Mul", ["x", "once"], ["b"]),
        helper.make_node("Sub", ["a", "b"], ["y"]),
    ]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1]) for name in "xy")
    graph = helper.make_graph(nodes, "scaling", [x], [y], [numpy_helper.from_array(w, n) for n, w in weights.items()])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])


def put(path, factor, size=1):
    """Returns the revision."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content := scaling(factor, size).SerializeToString())
    return hashlib.sha256(content).hexdigest()[:12]


def turn(link, target):
    link.with_name(".turning").symlink_to(target)
    link.with_name(".turning").rename(link)


def hang_up(server):
    count = server.log.count("Reloaded")
    os.killpg(server.process.pid, signal.SIGHUP)  # As a terminal does, to the workers too.
    wait_until(lambda: server.log.count("Reloaded") > count)


def factor_served(server, name="m"):
    with Client(server.url, retries=0) as client, contextlib.suppress(NotFoundError):
        return client.model(name)([1]).item()


def ask(connection):
    connection.request("POST", "/v1/models/m", BODY)
    reply = connection.getresponse()
    answer = json.loads(reply.read())
    assert reply.status == 200, answer
    return answer["outputs"][0]["data"][0], answer["model_revision"]


def connection_to(server):
    """Unlike most clients, this one never tries again and never looks whether its connection is still open."""
    return contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=60))


def test_under_load_every_request_is_answered_by_the_version_that_it_names(tmp_path):
    revisions, done = {1: put(tmp_path / "m.onnx", 1)}, threading.Event()

    def call(keeps_alive, answers):
        with connection_to(server) as connection:
            while not done.is_set():
                answers.append(ask(connection))
                if not keeps_alive:
                    connection.close()

    with serving(models=tmp_path, workers=2) as server, ThreadPoolExecutor(6) as pool:
        heard = [[] for _ in range(6)]
        callers = [pool.submit(call, index % 3, answers) for index, answers in enumerate(heard)]
        try:
            wait_until(lambda: all(heard))
            for factor in range(2, 8):
                revisions[factor] = put(tmp_path / "m.onnx", factor)
                hang_up(server)
                wait_until(lambda: any(c.done() for c in callers) or all(a[-1][0] == factor for a in heard))  # noqa: B023
        finally:
            done.set()
        for caller, answers in zip(callers, heard, strict=True):
            caller.result()
            assert set(answers) == set(revisions.items())
        with client_of(server) as client:
            wait_until(lambda: metric(client, "requests_total", target="model:m") == sum(map(len, heard)))
            assert metric(client, "reloads_total", outcome="ok") == 6
            assert metric(client, "model_info") == metric(client, "model_info", revision=revisions[7]) == 1
        wait_until(lambda: len(server.workers) == 2)
        assert "Traceback" not in server.log and "WARNING" not in server.log


def test_idle_connections_outlive_their_workers(tmp_path):
    first = put(tmp_path / "m.onnx", 1)
    with serving(models=tmp_path, workers=2) as server, contextlib.ExitStack() as stack:
        connections = [stack.enter_context(connection_to(server)) for _ in range(400)]
        assert {ask(connection) for connection in connections} == {(1, first)}
        silent, old = stack.enter_context(connected(server)), server.workers
        second = put(tmp_path / "m.onnx", 2)
        hang_up(server)
        wait_until(lambda: not {*old} & {*server.workers})
        assert {ask(connection) for connection in connections} == {(2, second)}
        silent.sendall(head("/v1/models/m", len(BODY)) + BODY)
        assert reply_on(silent).json()["model_revision"] == second


def test_requests_under_way_finish_and_bound_the_sets_of_workers(tmp_path):
    models, request = tmp_path / "models", head("/v1/models/m", len(BODY)) + BODY
    first = put(models / "m.onnx", 1)
    with serving(models=models, plugin=HOLDING_PLUGIN) as server, contextlib.ExitStack() as stack:
        sending = [stack.enter_context(connected(server, request[:cut])) for cut in (10, -10)]
        held = []
        for factor in (2, 3, 4):
            held.append(stack.enter_context(connected(server, holding(tmp_path / f"job{factor}"))))
            wait_until((tmp_path / f"job{factor}").exists)
            put(models / "m.onnx", factor)
            hang_up(server)
            assert factor_served(server) == factor
        put(models / "m.onnx", 5)
        server.process.send_signal(signal.SIGHUP)
        for caller, cut in zip(sending, (10, -10), strict=True):
            caller.sendall(request[cut:])
            assert reply_on(caller).json()["model_revision"] == first
        assert (len(server.workers), factor_served(server)) == (4, 4)
        (tmp_path / "job2").unlink()
        wait_until(lambda: factor_served(server) == 5)
        server.process.terminate()
        for factor in (3, 4):
            (tmp_path / f"job{factor}").unlink()
        assert [reply_on(caller).json()["outputs"][0]["data"] for caller in held] == [[2]] * 3
        assert server.process.wait(30) == 0
        assert "Traceback" not in server.log


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux tells a process's share of shared pages.")
def test_the_weights_stay_shared_and_the_old_ones_are_freed(tmp_path):
    weight_bytes = 48 * MIB

    def memory():
        """Of all processes together, less what they share with other programs' files."""
        wait_until(lambda: len(server.workers) == 3)
        rollups = [psutil.Process(pid).memory_maps() for pid in (server.process.pid, *server.workers)]
        return sum(part.pss for parts in rollups for part in parts if part.path in ("[anon]", "[heap]"))

    put(tmp_path / "m.onnx", 1, weight_bytes // 4)
    with serving(models=tmp_path, workers=3) as server:
        assert factor_served(server) == 1
        before = memory()
        for factor in (2, 3, 4):
            put(tmp_path / "m.onnx", factor, weight_bytes // 4)
            hang_up(server)
        assert factor_served(server) == 4
        assert memory() < before + weight_bytes // 2
        (tmp_path / "m.onnx").unlink()
        hang_up(server)
        assert factor_served(server) is None
        assert memory() < before - weight_bytes // 2


def test_a_broken_file_leaves_the_old_model_serving_and_says_so(tmp_path):
    revision = put(tmp_path / "m.onnx", 1)
    with serving(models=tmp_path, workers=2) as server, client_of(server) as client:
        (tmp_path / "m.onnx").write_bytes(scaling(2).SerializeToString()[:100])
        (tmp_path / "never.onnx").write_text("no model")
        put(tmp_path / "fine.onnx", 3)
        hang_up(server)
        assert [factor_served(server, name) for name in ("m", "never", "fine")] == [1, None, 3]
        assert f"'m' failed, so version 1, revision {revision} goes on serving: 'Cannot load" in server.log
        assert [metric(client, "model_stale", model=name) for name in ("m", "fine")] == [1, 0]
        assert (metric(client, "broken_models"), metric(client, "reloads_total", outcome="failed")) == (2, 1)
        assert client.get("/readyz").status_code == 200
        assert "/v1/models/fine" in client.get("/openapi.json").json()["paths"]
        wait_until(lambda: metric(client, "requests_total", target="model:fine") == 1)

        wait_until(lambda: len(server.workers) == 2)
        for worker in server.workers:
            os.kill(worker, signal.SIGKILL)
        assert factor_served(server) == 1

        put(tmp_path / "m.onnx", 2)
        (tmp_path / "never.onnx").unlink()
        hang_up(server)
        assert factor_served(server) == 2
        assert metric(client, "model_stale") == metric(client, "broken_models") == 0


def test_watching_follows_a_volume_of_kubernetes(tmp_path):
    put(tmp_path / "..first/m.onnx", 1)
    (tmp_path / "..data").symlink_to("..first")
    (tmp_path / "m.onnx").symlink_to("..data/m.onnx")
    with serving("--watch", models=tmp_path, workers=2) as server, client_of(server) as client:
        put(tmp_path / "..second/m.onnx", 2)
        shutil.copystat(tmp_path / "..first/m.onnx", tmp_path / "..second/m.onnx")
        turn(tmp_path / "..data", "..second")
        shutil.rmtree(tmp_path / "..first")
        wait_until(lambda: factor_served(server) == 2)

        whole = scaling(3).SerializeToString()
        with (tmp_path / "m.onnx").open("wb", buffering=0) as file:
            file.write(whole[:100])
            wait_until(lambda: metric(client, "model_stale", model="m"))
            assert factor_served(server) == 2
            file.write(whole[100:])
        wait_until(lambda: factor_served(server) == 3)


def test_every_interface_says_which_version_answered(tmp_path):
    put(tmp_path / "m/1/model.onnx", 1)
    with (
        serving(models=tmp_path) as server,
        client_of(server) as plain,
        Client(server.url) as client,
        triton.InferenceServerClient(f"127.0.0.1:{server.port}") as other,
    ):
        revision = put(tmp_path / "m/7/model.onnx", 2)
        hang_up(server)
        for verb in ("", "/gradient", "/plan"):
            answer = plain.post(f"/v1/models/m{verb}", content=BODY).json()
            assert (answer["model_version"], answer["model_revision"]) == ("7", revision)
        model = client.model("m")
        for outputs in (model.run([1]), model.gradient([1], gradients_only=True).outputs):
            assert (outputs.model_version, outputs.model_revision) == ("7", revision)
        assert (model.describe()["revision"], client.op("Neg").run(1).model_version) == (revision, None)
        x = triton.InferInput("x", [1], "FP32").set_data_from_numpy(np.ones(1, np.float32))
        for name in ("m", "m.gradient"):
            answer = other.infer(name, [x]).get_response()
            assert (answer["model_version"], answer["parameters"]) == ("7", {"model_revision": revision})


def test_sigterm_ends_a_reload_that_hangs(tmp_path):
    with serving(models=tmp_path, drain_seconds=0) as server:
        os.mkfifo(tmp_path / "m.onnx")
        server.process.send_signal(signal.SIGHUP)
        with (tmp_path / "m.onnx").open("wb"), Client(server.url) as client:
            assert client.op("Neg")(1) == -1
            server.process.terminate()
            assert server.process.wait(30) == 0


def test_without_models_there_is_nothing_to_reload_or_watch():
    with serving() as server, Client(server.url, retries=0) as client:
        os.killpg(server.process.pid, signal.SIGHUP)
        wait_until(lambda: "nothing to reload" in server.log)
        assert client.op("Neg")(1) == -1
    refused = opserve("serve", "--watch")
    assert refused.returncode == 2 and "--models" in refused.stderr


@pytest.fixture
def at_once(monkeypatch):
    monkeypatch.setattr(reloading, "SETTLE_SECONDS", 0)


def reloaded(folder):
    folder.reload(folder.changes())
    return {
        name: Function(model.graph).run([np.ones(1, np.float32)])["y"].item() for name, model in folder.models.items()
    }


def test_no_part_of_a_file_passes_for_the_whole(tmp_path, at_once):
    put(tmp_path / "m.onnx", 1)
    folder, whole = ModelFolder(tmp_path, False), scaling(2).SerializeToString()
    for length in range(len(whole)):
        (tmp_path / "m.onnx").write_bytes(whole[:length])
        assert (reloaded(folder), [*folder.faults]) == ({"m": 1}, ["m"])


def test_a_file_that_is_still_being_overwritten_is_not_served(tmp_path, monkeypatch):
    put(tmp_path / "m.onnx", 1)
    folder, whole = ModelFolder(tmp_path, False), scaling(2).SerializeToString()
    middle = whole.index(b"once", whole.index(np.float32(4).tobytes()))
    with (tmp_path / "m.onnx").open("r+b", buffering=0) as file:
        file.write(whole[:middle])
        onnx.checker.check_model(tmp_path / "m.onnx")
        monkeypatch.setattr(
            reloading.time, "sleep", lambda _: (file.write(whole[middle:]), os.utime(file.name, (1, 1)))
        )
        assert (reloaded(folder), folder.faults) == ({"m": 1}, {"m": "Its files are still being written."})
    monkeypatch.undo()
    assert (reloaded(folder), folder.faults) == ({"m": 2}, {})


def test_external_weights_are_watched_and_part_of_the_revision(tmp_path, at_once):
    for factor in (1, 2):
        (tmp_path / str(factor)).mkdir()
        path = tmp_path / f"{factor}/m.onnx"
        onnx.save(scaling(factor), path, save_as_external_data=True, location="weights", size_threshold=0)
    (served := tmp_path / "served").mkdir()
    folder, revisions = ModelFolder(served, False), set()
    shutil.copy(tmp_path / "1/m.onnx", served)
    assert reloaded(folder) == {}
    for factor in (1, 2):
        (served / "weights").write_bytes((tmp_path / f"{factor}/weights").read_bytes())
        os.utime(served / "weights", (factor, factor))
        assert [folder.settled_changes(), folder.settled_changes()] == [set(), {"m"}]
        assert reloaded(folder) == {"m": factor}
        revisions.add(folder.models["m"].revision)
    assert len(revisions) == 2 and not folder.settled_changes()
    os.truncate(served / "weights", 6)
    assert (reloaded(folder), [*folder.faults]) == ({"m": 2}, ["m"])


def test_what_has_not_changed_is_kept(tmp_path, at_once):
    for release, factor in (("a", 1), ("b", 2)):
        put(tmp_path / release / "same.onnx", 9)
        put(tmp_path / release / "m.onnx", factor)
    turn(tmp_path / "current", "a")
    folder = ModelFolder(tmp_path / "current", False)
    same = folder.models["same"]
    assert not folder.changes()
    turn(tmp_path / "current", "b")
    assert reloaded(folder) == {"m": 2, "same": 9} and folder.models["same"] is same


@pytest.mark.parametrize(
    "damage",
    [
        lambda models: (models / "m/1/model.onnx").unlink(),
        lambda models: (models / "m/config.pbtxt").write_text("version_policy {"),
        lambda models: put(models / "m.onnx", 2),
        lambda models: ((models / "m/2").mkdir(), (models / "m/2/model.onnx").touch()),
        lambda models: (shutil.rmtree(models / "m"), (models / "m").symlink_to("absent")),
        shutil.rmtree,
    ],
    ids=["emptied", "bad config", "twin", "bad new version", "dangling link", "no folder"],
)
def test_a_damaged_folder_keeps_its_model_until_it_is_mended(tmp_path, at_once, damage):
    put((models := tmp_path / "models") / "m/1/model.onnx", 1)
    folder = ModelFolder(models, False)
    damage(models)
    for _ in range(2):
        assert (reloaded(folder), len(folder.faults)) == ({"m": 1}, 1)
    assert not folder.settled_changes()
    shutil.rmtree(models, ignore_errors=True)
    put(models / "m/1/model.onnx", 3)
    assert (reloaded(folder), folder.faults) == ({"m": 3}, {})
