from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from torch_app import task

app = ClientApp()


def model_and_loaders(message, context):
    model, node = task.Net(), context.node_config
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    shard = node["partition-id"], node["num-partitions"]
    return model, *task.load_data(*shard, context.run_config["batch-size"])


@app.train()
def train(message, context):
    model, loader, _ = model_and_loaders(message, context)
    epochs, rate = context.run_config["local-epochs"], message.content["config"]["lr"]
    loss = task.train(model, loader, epochs, rate)
    metrics = MetricRecord({"train_loss": loss, "num-examples": len(loader.dataset)})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


@app.evaluate()
def evaluate(message, context):
    model, _, loader = model_and_loaders(message, context)
    loss, accuracy = task.test(model, loader)
    metrics = {"eval_loss": loss, "eval_acc": accuracy, "num-examples": len(loader.dataset)}
    return Message(RecordDict({"metrics": MetricRecord(metrics)}), reply_to=message)
