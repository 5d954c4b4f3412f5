"""A pytest plugin for runs under an emulator or a sanitizer: another build of the kernels, and fewer cases."""

import importlib.util
import itertools
import random
import sys


def pytest_addoption(parser):
    parser.addoption("--kernels-from", metavar="FILE", help="a build of quantkit._native to test")
    parser.addoption("--cases", type=int, default=0, help="run at most so many cases of each test")
    parser.addoption("--cases-seed", type=int, default=0, help="chooses those cases")


def load_kernels(file):
    if file:
        spec = importlib.util.spec_from_file_location("quantkit._native", file)
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def pytest_load_initial_conftests(early_config):
    load_kernels(early_config.known_args_namespace.kernels_from)


def pytest_collection_finish(session):
    if most := session.config.getoption("cases"):
        rng, kept = random.Random(session.config.getoption("cases_seed")), []
        for _, group in itertools.groupby(session.items, lambda item: (item.path, item.originalname)):
            cases = list(group)
            kept += rng.sample(cases, min(most, len(cases)))
        session.items[:] = kept
