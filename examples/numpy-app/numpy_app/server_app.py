import numpy as np
from flwr.app import ArrayRecord
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

app = ServerApp()


@app.main()
def main(grid, context):
    strategy = FedAvg()
    result = strategy.start(
        grid, ArrayRecord([np.zeros(3)]), context.run_config["num-server-rounds"]
    )
    np.savez("final_model.npz", *result.arrays.to_numpy_ndarrays())
