"""These fail when a private name that safl relies on moves."""

import inspect
import subprocess
import sys
import time

from flwr.app import Message, RecordDict
from flwr.server.superlink.fleet.vce import vce_api
from flwr.supercore import constant
from flwr.superlink.grid import HttpGrid, InMemoryGrid

from safl import flower_internals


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
    assert "state.store_message_res(" in inspect.getsource(vce_api)
    assert "self.state = state_factory.state()" in inspect.getsource(InMemoryGrid)


def test_a_message_with_other_content_has_all_that_flower_gives_one():
    flower_internals.claim_server_identity()
    message, content = Message(RecordDict(), 5, "train", group_id="3"), RecordDict()
    own = flower_internals.with_content(message, content)
    assert vars(own).keys() == vars(message).keys()
    assert own.content is content
    assert own.metadata == message.metadata and own.metadata is not message.metadata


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
