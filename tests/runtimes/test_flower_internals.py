"""These fail when a private name that safl relies on moves."""

import inspect
import subprocess
import sys
import time

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.server.superlink.fleet.vce import vce_api
from flwr.supercore import constant
from flwr.superlink.grid import HttpGrid, InMemoryGrid

from safl import flower_internals, records
from safl.arrays import as_record


def test_messages_can_be_made_and_numbered_outside_a_server_app():
    run_id = flower_internals.claim_server_identity()
    message = Message(RecordDict(), flower_internals.FIRST_NODE_ID, "train")
    flower_internals.set_message_id(message, "7")
    assert (message.metadata.run_id, message.metadata.message_id) == (run_id, "7")
    assert message.metadata.src_node_id < flower_internals.FIRST_NODE_ID


def test_the_simulation_grid_is_recognised():
    assert flower_internals.is_simulation(object.__new__(InMemoryGrid))
    assert not flower_internals.is_simulation(object.__new__(HttpGrid))


def test_the_engine_still_makes_the_pool_that_is_widened():
    assert "with ThreadPoolExecutor() as" in inspect.getsource(vce_api.run_api)
    assert vce_api.__name__ in inspect.getsource(flower_internals)


def test_the_engine_stores_replies_where_they_are_signalled():
    assert "state.store_messages([message_reply])" in inspect.getsource(vce_api)
    assert "self.state = state_factory.state()" in inspect.getsource(InMemoryGrid)


def test_messages_made_without_checks_are_flowers_own():
    def fields(message):
        timeless = vars(message.metadata) | {"_created_at": 0, "_ttl": round(message.metadata.ttl)}
        return vars(message) | {"_metadata": timeless}

    flower_internals.claim_server_identity()
    content = RecordDict()
    theirs = Message(content, 5, "train", group_id="3")
    ours = records.instruction(content, 5, "train", "3")
    assert fields(ours) == fields(theirs)
    assert ours.metadata.created_at == pytest.approx(theirs.metadata.created_at, abs=60)
    flower_internals.set_message_id(ours, "7")
    assert fields(records.reply_to(ours, content)) == fields(Message(content, reply_to=ours))
    assert records.instruction(content, 6, "train", "4").metadata.message_id == ""


def test_records_made_without_checks_are_flowers_own():
    values = np.arange(3.0)
    theirs = RecordDict({"a": ArrayRecord({"w": Array(values)}), "c": ConfigRecord({"n": [1]})})
    made = {"a": as_record([("w", values)]), "c": records.record(ConfigRecord, {"n": [1]})}
    for ours in (records.record(RecordDict, made), copy := records.copy_content(theirs)):
        assert ours == theirs and ours.object_id == theirs.object_id
        with pytest.raises(TypeError):
            ours["c"]["n"] = None
    copy["c"]["n"].append(2)
    copy["a"]["w"].data = Array(values + 1).data
    assert theirs == records.record(RecordDict, made) and copy["a"].object_id != made["a"].object_id


def test_a_superlinks_grid_pulls_with_the_default_backoff_that_is_shortened():
    flower_internals.retry_downloads_sooner()
    backoff = inspect.signature(flower_internals.pull_objects).parameters["initial_backoff"]
    assert backoff.default == 0.02
    pulling = inspect.getsource(HttpGrid.pull_messages)
    assert "pull_objects(" in pulling and "initial_backoff" not in pulling


def test_a_process_that_a_supernode_starts_knows_its_age(tmp_path):
    assert "flwr-clientapp" in inspect.getsource(constant)
    assert flower_internals.seconds_spent_starting() == 0
    script = tmp_path / "flwr-clientapp"
    script.write_text(
        "import time; time.sleep(0.3)\n"
        "from safl.flower_internals import seconds_spent_starting as age; print(age())"
    )
    began = time.monotonic()
    age = float(subprocess.check_output([sys.executable, script]))
    assert 0.3 < age < time.monotonic() - began + 0.02  # Linux counts it in hundredths
