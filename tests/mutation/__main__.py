"""Plants faults in a copy of the package, one at a time, and says which no test notices.

python -m tests.mutation safeguards           # Takes out each safeguard of safeguards/.
python -m tests.mutation survey               # Once, for the next: which tests run which lines.
python -m tests.mutation sample --count 100   # A seeded sample of all small faults.
"""

import argparse
import collections
import importlib
import json
import linecache
import multiprocessing
import os
import pathlib
import random
import shutil
import sys
import tempfile

import coverage
import pytest

from tests.mutation import faults
from tests.mutation.safeguards import SAFEGUARDS

ROOT = faults.PACKAGE.parent
CACHE = ROOT / ".mutation"
SURVEY = CACHE / "survey.json"
SUITES = ["tests/privacy", "tests/clipping", "tests/per_example", "tests/stored"]
SUITES += ["tests/test_argument_types.py", "tests/test_calls.py"]
_NO_TEST_RAN = "nothing: no test ran"


class Recorder:
    """A pytest plugin that keeps the seconds of each test, and the names of those that fail."""

    def __init__(self, on_start=lambda test: None):
        self.on_start, self.seconds, self.failed = on_start, collections.Counter(), []

    def pytest_runtest_logstart(self, nodeid):
        self.on_start(nodeid)

    def pytest_runtest_logreport(self, report):
        self.seconds[report.nodeid] += report.duration
        self.failed += [report.nodeid] * report.failed


def survey():
    """Lines are known by their text, so that the survey outlasts small edits."""
    tracer = coverage.Coverage(data_file=None, include=f"{faults.PACKAGE}/*")
    recorder = Recorder(tracer.switch_context)
    with tracer.collect():
        pytest.main(["-q", "--tb=short", "-m", "not slow or sweep", *SUITES], [recorder])
    tests_of = collections.defaultdict(lambda: collections.defaultdict(list))
    for path in tracer.get_data().measured_files():
        file = pathlib.Path(path).relative_to(faults.PACKAGE).as_posix()
        for number, tests in tracer.get_data().contexts_by_lineno(path).items():
            passing = [test for test in tests if test and test not in recorder.failed]
            tests_of[file][linecache.getline(path, number).strip()] += passing
    SURVEY.write_text(json.dumps({"seconds": recorder.seconds, "tests": tests_of}))


def tests_for(fault, budget):
    """The tests that run the fault's file, likeliest first, for about `budget` seconds."""
    surveyed = json.loads(SURVEY.read_text())
    by_line, seconds = surveyed["tests"][fault.file], surveyed["seconds"]
    of_the_line = set(by_line.get(fault.line, ()))
    # Likely are the stored states, and modules named for the file or that test its safeguards.
    guards = [x for x in SAFEGUARDS if x.file == fault.file]
    modules = {test.partition("::")[0] for x in guards for test in faults.tests_of(x)}
    modules.add("tests/stored/test_stored.py")
    topic = pathlib.Path(fault.file).stem.strip("_")

    def rank(test):
        module = test.partition("::")[0]
        return test not in of_the_line, module not in modules and topic not in module, seconds[test]

    chosen = []
    for test in sorted({test for tests in by_line.values() for test in tests}, key=rank):
        if budget > 0:
            chosen.append(test)
            budget -= seconds[test]
    return chosen


def first_failure(folder, tests, pipe):
    """Runs in a process of its own, which has not imported the package yet."""
    os.chdir(folder)
    sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    for name in [name for name in sys.modules if name.partition(".")[0] == "tests"]:
        del sys.modules[name]
    recorder = Recorder()
    status = pytest.main(
        ["-x", "--tb=no", "-W", "ignore::pytest.PytestWarning", *tests], [recorder]
    )
    if recorder.failed or status == pytest.ExitCode.OK:
        pipe.send(next(iter(recorder.failed), None))
    else:
        pipe.send(_NO_TEST_RAN if "optix_ops" in sys.modules else "the import")


def noticer_of(fault, tests, limit):
    """What notices the fault: a test, a crash or the time limit. `None` if nothing does."""
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".*"), dirs_exist_ok=True)
        pathlib.Path(folder, "optix_ops", fault.file).write_text(fault.source)
        receiver, sender = multiprocessing.Pipe(duplex=False)
        process = multiprocessing.Process(target=first_failure, args=(folder, tests, sender))
        process.start()
        process.join(limit)
        if process.is_alive():
            process.kill()
            return "the time limit"
        return receiver.recv() if receiver.poll() else "a crash"


def plant(cases, limit):
    """Takes each fault with its tests, and returns how many of them survive."""
    # The libraries take longer to import than most faults to notice. They start no backend yet.
    multiprocessing.set_start_method("fork")
    for library in "chex", "dp_accounting", "flax.linen", "hypothesis", "optax", "scipy.stats":
        importlib.import_module(library)
    survivors = 0
    for fault, tests in cases:
        noticer = noticer_of(fault, tests, limit)
        assert noticer != _NO_TEST_RAN, f"Some of {tests} are gone. Run the survey again."
        print(f"{'noticed' if noticer else 'SURVIVED'}  {fault.name}  [{noticer}]", flush=True)
        survivors += noticer is None
    print(f"{len(cases) - survivors} of {len(cases)} faults were noticed.")
    return survivors


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("command", choices=["survey", "safeguards", "sample"])
    parser.add_argument("--count", type=int, default=100, help="the size of the sample")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the faults' names")
    parser.add_argument("--seconds", type=float, default=60, help="of tests, for each fault")
    parser.add_argument("--tests", nargs="+", help="run these, and not the survey's choice")
    args = parser.parse_args()

    # A fault leaves most compiled programs as they were.
    os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(CACHE / "programs")
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    CACHE.mkdir(exist_ok=True)
    if args.command == "survey":
        return survey()

    def is_wanted(fault):
        return any(part in fault.name for part in args.only)

    if args.command == "safeguards":
        cases = [(faults.without(x), faults.tests_of(x)) for x in filter(is_wanted, SAFEGUARDS)]
    else:
        found = [fault for path in faults.GUARDED for fault in faults.every_fault(path)]
        print(f"There are {len(found)} small faults.")
        random.Random(args.seed).shuffle(found)
        sample = list(filter(is_wanted, found))[: args.count]
        cases = [(x, args.tests or tests_for(x, args.seconds)) for x in sample]
    return plant(cases, limit=10 * args.seconds) > 0


if __name__ == "__main__":
    sys.exit(main())
