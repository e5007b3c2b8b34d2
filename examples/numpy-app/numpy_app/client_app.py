import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

app = ClientApp()
TRUE_WEIGHTS = np.array([1.0, -2.0, 0.5])


def weights_inputs_and_errors(message, context):
    (weights,) = message.content["arrays"].to_numpy_ndarrays()
    inputs = np.random.default_rng(context.node_config["partition-id"]).normal(size=(50, 3))
    return weights, inputs, inputs @ (weights - TRUE_WEIGHTS)


@app.train()
def train(message, context):
    weights, inputs, errors = weights_inputs_and_errors(message, context)
    weights = weights - context.run_config["learning-rate"] * errors @ inputs / len(inputs)
    metrics = MetricRecord({"num-examples": len(inputs)})
    content = RecordDict({"arrays": ArrayRecord([weights]), "metrics": metrics})
    return Message(content, reply_to=message)


@app.evaluate()
def evaluate(message, context):
    *_, errors = weights_inputs_and_errors(message, context)
    metrics = MetricRecord({"loss": float(np.mean(errors**2)), "num-examples": len(errors)})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)
