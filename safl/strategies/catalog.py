"""The strategies that `name` can choose. Reading this imports none of them."""

STRATEGIES = {
    "FedSaSync": "fedsasync:FedSaSync",
    "FedAvg": "fedsasync:FedSaSync",
    "FedProxSaSync": "fedproxsasync:FedProxSaSync",
    "AutoSaSync": "autosasync:AutoSaSync",
    "Levelled": "levelled:Levelled",
    "AdaSync": "adaptive:AdaSync",
    "BackupWorkers": "adaptive:BackupWorkers",
    "FedAvgM": "fedavgm:SemiAsyncFedAvgM",
    "FedAsync": "fedasync:FedAsync",
    "FedBuff": "fedbuff:FedBuff",
    "CA2FL": "ca2fl:CA2FL",
    "AFL-Sim": "aflsim:AFLSim",
    "AREA": "aflsim:AREA",
    "FedSA": "fedsa:FedSA",
    "SAFA": "safa:SAFA",
    "FedCS": "fedcs:FedCS",
    "Local": "local:Local",
}

# These differ only in when they take the same mean.
AVERAGING = ("FedSaSync", "FedAvg", "FedProxSaSync")
WAITING_FOR_ALL = ("FedAvg", "FedCS", "Local")
CHOOSING_DEGREE = ("AutoSaSync", "BackupWorkers")
WITHOUT_DEGREE = (*WAITING_FOR_ALL, *CHOOSING_DEGREE, "FedAsync", "SAFA")
# These wait for M different clients.
WAITING_FOR_DEGREE = (*AVERAGING, "FedSA", "FedAvgM", "Levelled", "AdaSync")
DECAYING = ("FedAsync", "FedBuff")
