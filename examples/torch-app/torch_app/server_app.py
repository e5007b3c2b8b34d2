import torch
from flwr.app import ArrayRecord, ConfigRecord, MetricRecord
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

from torch_app import task

app = ServerApp()


@app.main()
def main(grid, context):
    config = context.run_config
    result = FedAvg(fraction_evaluate=config["fraction-evaluate"]).start(
        grid=grid,
        initial_arrays=ArrayRecord(task.Net().state_dict()),
        train_config=ConfigRecord({"lr": config["learning-rate"]}),
        num_rounds=config["num-server-rounds"],
        evaluate_fn=evaluate_centrally,
    )
    torch.save(result.arrays.to_torch_state_dict(), "final_model.pt")


def evaluate_centrally(server_round, arrays):
    model = task.Net()
    model.load_state_dict(arrays.to_torch_state_dict())
    loss, accuracy = task.test(model, task.load_test_data())
    return MetricRecord({"loss": loss, "accuracy": accuracy})
