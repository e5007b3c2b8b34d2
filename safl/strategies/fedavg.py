"""FedAvg (McMahan et al., arXiv:1602.05629) on FedSaSync's loop, where it is M = N."""

from safl.strategies.fedsasync import FedSaSync


class FedAvg(FedSaSync):
    waits_for_all = True
