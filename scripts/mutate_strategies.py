"""Changes each constant and operator of the built-in strategies, one at a time, and counts how many
of those changes outdate a stored run. It fails if the store misses one.

Only the checks that every record has take part: its settings, the strategy's parameters and the
trials of safl/store/behaviour.py. What the trials do not use is judged by a run's rehearsal.
Arguments name some of the files, such as `fedbuff`.
"""

import ast
import importlib
import os
import signal
import sys
import warnings
from collections import Counter
from importlib.machinery import SourceFileLoader
from pathlib import Path

from safl.files import resource
from safl.strategies.catalog import STRATEGIES

NOT_STRATEGIES = ("__init__", "catalog", "stock", "buffers", "settings")
SHARED = ("dispatches",)  # its functions also serve strategies that have none of its classes
FILES = [
    *(path for path in sorted(resource("safl/strategies").glob("*.py"))),
    *map(resource, ("safl/staleness.py", "safl/server/options.py", "safl/server/parts.py")),
]
FILES = [path for path in FILES if path.stem not in NOT_STRATEGIES]
CONTENDERS = [
    *({"name": name} for name in STRATEGIES),
    {"name": "AFL-Sim", "memory": "gradients"},
    {"name": "AFL-Sim", "synchronous": True},
    {"name": "FedBuff", "staleness_decay": "hinge"},
    {"name": "FedBuff", "staleness_decay": [1, 0.5]},
    {"own": ("AtOnce", "Exactly")},
    {"own": ("EachRound", "AtLeast")},
    {"own": ("TopUp", "ByForecast")},
    {"own": ()},
    *({"name": name, "round_deadline": 0.5, "train": True} for name in ("FedBuff", "CA2FL")),
]
REHEARSED = {
    "dataset_name": "boston",
    "client_rate_std": 1,
    "polling_interval": 0.5,
    "num_server_rounds": 20,
}
OTHER = {
    **{ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Div, ast.Div: ast.Mult},
    **{ast.Pow: ast.Mult, ast.FloorDiv: ast.Mult, ast.And: ast.Or, ast.Or: ast.And},
    **{ast.Lt: ast.GtE, ast.LtE: ast.Gt, ast.Gt: ast.LtE, ast.GtE: ast.Lt},
    **{ast.Eq: ast.NotEq, ast.NotEq: ast.Eq, ast.In: ast.NotIn, ast.NotIn: ast.In},
    **{ast.Is: ast.IsNot, ast.IsNot: ast.Is, ast.USub: ast.UAdd},
}
# These cannot alter any run of an Experiment: by the reason, a part of the line and of the change.
WITHOUT_EFFECT = {
    "it only decides what is refused, or how a run is labelled": [
        ("strict=True", "True"),
        ("waits_for_all =", ""),
        ("is_plain_mean =", ""),
        ("remembers_nodes =", ""),
        ("_NEUTRAL =", ""),
        ("MAX_ROUNDS = ", ""),
        ('if "semiasync_deg" in self.unused:', ""),
        ("return keyword in cls.keywords()", ""),
        ("@dataclass(frozen", ""),
        ('return None if cls.takes("semiasync_deg") else 1', "1 -> 2"),
    ],
    "it only serves estimates, rehearsals, checkpoints or the use of memory": [
        ("return min(degree, at_work)", ""),
        ("sees_matrices =", ""),
        ("return [self, *(part for part in", ""),
        ("needs_bases = False", ""),
    ],
    "an Experiment always gives that value": [
        ("timeout, configs[0]", ""),
        ('if "trigger" not in keywords', ""),
        ('setdefault("semiasync_deg", ', ""),
        ("evaluate_every: int =", ""),
        ("timeout: float = 3600", ""),
        ("num_rounds = MAX_ROUNDS if", ""),
    ],
    "the value is never read": [
        ("self.degree, self.fewest, self.loss =", "1 -> 2"),
        ("self.out_when_asked, self.ask_again_at = 0", ""),
        ("(task.arrived_at or 0)", "0 -> 1"),
        ("if fraction else 0", "0 -> 1"),
        ("np.zeros(0)", "0 -> 1"),
        ("rate: float = 1", ""),
        ("np.linalg.norm(other) or 1", "1 -> 2"),
    ],
    "it gives the same values, but for rounding": [
        ("self.merged = 0.0", ""),
        ("replies_held, bytes_held = ", ""),
        ("return max(self.replies_held", ""),
        ("for name in models[0]:", "0 -> 1"),
        ("out = np.empty(arrays[0].shape", ""),
        ("is_ours", ""),
        ("is Strategy.aggregate_train", ""),
        ("array.ndim > 1 else 1, -1)", "1 -> 2"),
        ("np.abs(left) + 1e-9", "- 1e-09"),
        ("_LEAST_SHARE_OF_PEAK = ", ""),
        ("self.peak = 0.0", ""),
        ("max(initial=0)", "0 -> 1"),
        ("self.total, self.peak = ", "0.0 -> 0.9"),
        ("if not self.rebase or sent == server_round", " and "),
        ("no_waiting = ", "0 -> 1"),
        ("self.takes_late = False", ""),  # no reply is late before the first step
    ],
    "only a user's own app or wrapped strategy gets there": [
        ("dict.fromkeys(nodes, 0.0)", ""),
        ("usable = 0 <= metric_in", ""),
        ("if self.rebase else models[0]", "0 -> 1"),
    ],
}
VERDICTS = ("missed", "outdates a run", "fails to run")


def mutants(path):
    """Each changed tree, with its line number and a description. It is valid until the next."""
    tree = ast.parse(path.read_text())
    for node in computing_nodes(tree):
        for field, changed in changes(node):
            before, text = getattr(node, field), ast.unparse(node)
            setattr(node, field, changed)
            yield tree, node.lineno, f"{text} -> {ast.unparse(node)}"
            setattr(node, field, before)


def computing_nodes(node):
    """All but annotations, and the checks that refuse bad input."""
    body = getattr(node, "body", None)
    if isinstance(node, ast.If | ast.For) and is_refusal(body[-1]):
        return
    yield node
    for field, value in ast.iter_fields(node):
        for child in value if isinstance(value, list) else [value]:
            if isinstance(child, ast.AST) and field not in ("annotation", "returns"):
                yield from computing_nodes(child)


def is_refusal(node):
    return isinstance(node, ast.Raise) or (isinstance(node, ast.If) and is_refusal(node.body[-1]))


def changes(node):
    match node:
        case ast.Constant(bool(value)):
            yield "value", not value
        case ast.Constant(int(value)):
            yield "value", value + max(1, value // 4)
        case ast.Constant(float(value)):  # a guard against rounding is raised to where it acts
            yield "value", 0.8 * value if value > 1e-5 else 0.9
        case ast.Name("min" | "max" as name):
            yield "id", {"min": "max", "max": "min"}[name]
        case ast.Compare(ops=[first, *rest]):
            yield "ops", [OTHER[type(first)](), *rest]
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            yield "operand", ast.copy_location(ast.UnaryOp(ast.Not(), operand), operand)
        case ast.BinOp(op=op) | ast.AugAssign(op=op) | ast.BoolOp(op=op) | ast.UnaryOp(op=op):
            if type(op) in OTHER:
                yield "op", OTHER[type(op)]()


def own_strategy(names):
    """Of the dispatch and the trigger with these names, or else a rule that takes at least M."""
    from safl.strategies.fedbuff import FedBuff
    from safl.strategies.strategy import Strategy

    parts = importlib.import_module("safl.parts")  # afresh, and not the package's old attribute

    class Rule(FedBuff):
        asynchronous = takes_exactly = False

    class Joined(Strategy):
        def __init__(self, **options):
            dispatch, trigger = (getattr(parts, name) for name in names)
            degree = [] if trigger is parts.ByForecast else [3]
            super().__init__(dispatch(), trigger(*degree), parts.Mean(), **options)

    return Joined if names else Rule


def record(settings):
    from safl.experiments.assembly import Work, build_strategy, play_virtually, strategy_parameters
    from safl.experiments.experiment import Experiment
    from safl.store.fingerprint import fingerprint, of_code

    if "own" in settings:
        settings = {"name": own_strategy(settings["own"]), "train": False}
    if "train" in settings:
        experiment = Experiment(**REHEARSED | settings)
        judged_by = fingerprint(experiment, play_virtually(Work(experiment)))
    else:
        judged_by = of_code(experiment := Experiment(**settings))
    about = {"parameters": strategy_parameters(experiment), "fingerprint": judged_by}
    parts = build_strategy(Work(experiment)).stateful_parts()
    modules = {kind.__module__.rpartition(".")[2] for part in parts for kind in type(part).__mro__}
    return experiment, about, modules


def verdict(path, tree, stored):
    """It is reached in a process of its own, which imports safl afresh with that one change."""
    if not (child := os.fork()):
        signal.alarm(30)
        try:
            os._exit(int(is_noticed(path, tree, stored)))
        finally:
            os._exit(2)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return VERDICTS[code if code in (0, 1) else 2]


def is_noticed(path, tree, stored):
    warnings.simplefilter("ignore")
    get_code, changed = SourceFileLoader.get_code, compile(tree, str(path), "exec")
    SourceFileLoader.get_code = lambda self, name: (
        changed if Path(self.path) == path else get_code(self, name)
    )
    for name in [name for name in sys.modules if name.startswith("safl.")]:
        del sys.modules[name]
    what_changed = importlib.import_module("safl.store.fingerprint").what_changed
    heirs = [each for each in stored if path.stem in each[3]]
    for settings, resolved, about, _ in stored if path.stem in SHARED or not heirs else heirs:
        experiment, now, _ = record(settings)
        if experiment.settings() != resolved:
            return True
        if what_changed(experiment, about, now["fingerprint"], None):
            return True
    return False


def stored_records():
    records = [(settings, *record(settings)) for settings in CONTENDERS]
    return [(settings, each.settings(), *rest) for settings, each, *rest in records]


def is_without_effect(line, change):
    pairs = (pair for pairs in WITHOUT_EFFECT.values() for pair in pairs)
    return any(in_line in line and in_change in change for in_line, in_change in pairs)


def main(names):
    stored, counts = stored_records(), Counter()
    for path in (path for path in FILES if not names or path.stem in names):
        lines = path.read_text().splitlines()
        for tree, line, change in mutants(path):
            found = verdict(path, tree, stored)
            if found == "missed" and is_without_effect(lines[line - 1], change):
                found = "alters no run"
            if found == "missed":
                print(f"{path.name}:{line}: {change}", flush=True)
            counts[found] += 1
    print(f"{counts.total()} changes: {dict(counts)}")
    return counts


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:])["missed"] > 0)
