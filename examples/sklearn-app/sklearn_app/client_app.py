import warnings

import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

app = ClientApp()
PIXELS, LABELS = load_digits(return_X_y=True)


def model_and_rows(message, context):
    model = LogisticRegression(max_iter=context.run_config["local-epochs"], warm_start=True)
    model.classes_ = np.arange(10)
    model.coef_, model.intercept_ = message.content["arrays"].to_numpy_ndarrays()
    node = context.node_config
    rows = np.array_split(np.arange(len(LABELS)), node["num-partitions"])[node["partition-id"]]
    return model, *np.split(rows, [len(rows) * 4 // 5])


@app.train()
def train(message, context):
    model, rows, _ = model_and_rows(message, context)
    with warnings.catch_warnings(action="ignore"):  # so few iterations do not converge
        model.fit(PIXELS[rows] / 16, LABELS[rows])
    arrays = ArrayRecord([model.coef_, model.intercept_])
    content = RecordDict({"arrays": arrays, "metrics": MetricRecord({"num-examples": len(rows)})})
    return Message(content, reply_to=message)


@app.evaluate()
def evaluate(message, context):
    model, _, rows = model_and_rows(message, context)
    inputs, labels = PIXELS[rows] / 16, LABELS[rows]
    loss = log_loss(labels, model.predict_proba(inputs), labels=model.classes_)
    metrics = {"test_logloss": loss, "accuracy": model.score(inputs, labels)}
    content = RecordDict({"metrics": MetricRecord(metrics | {"num-examples": len(rows)})})
    return Message(content, reply_to=message)
