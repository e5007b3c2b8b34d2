"""The ServerApp and ClientApp that `flwr run` loads. They also serve `runtime=ray`."""
