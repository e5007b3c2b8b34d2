import numpy as np
from flwr.app import ArrayRecord
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

app = ServerApp()


@app.main()
def main(grid, context):
    arrays = ArrayRecord([np.zeros((10, 64)), np.zeros(10)])
    strategy = FedAvg(fraction_train=0.8, fraction_evaluate=1.0)
    strategy.start(grid, arrays, num_rounds=context.run_config["num-server-rounds"])
