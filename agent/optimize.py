"""The main job: plan, tune, ask a model if there is one, and deliver the best verified kernel."""

import functools
from pathlib import Path

from agent import ladder
from agent.checks.verdict import Failure, Verdict
from agent.export import write_files
from agent.llm.client import Client
from agent.loop import strategies
from agent.loop.dialogue import Dialogue, Stop
from agent.planning import no_stage_verdict, steering_bound
from agent.records import Step
from agent.records.logfile import to_json
from agent.records.runlog import REPORT, RESULT, choose_folder, open_run
from agent.search.judges import Judge, cuda, ucutlass
from agent.search.regions import leave_slower_regions, own_best
from agent.search.result import Result
from agent.search.state import Observer, Search
from agent.search.summary import summarize
from agent.search.tuning import start_from_plan, try_own_program, tune_new_structures
from agent.search.workaround import (
    PatchedWorkload,
    Workaround,
    failure_from,
    find_workaround,
    is_machine_fault,
    may_have_workaround,
    plan_with_workaround,
)
from agent.settings import NO_SANDBOX, Budget, Method
from agent.workload import Workload
from agent.workload.category import category_of, shape_of
from kernelbench_tasks.evaluation.evaluate import BASELINES
from ucutlass.compiler.lowering import Lowered
from ucutlass.compiler.targets import target_of
from ucutlass.errors import InputError, SetupError, UcutlassError
from ucutlass.language.parser import parse
from ucutlass.language.printer import format_program
from ucutlass.planner.nodes import Unplannable
from ucutlass.runtime.toolchain import find_cutlass, find_nvcc
from ucutlass.tuning import store as tuned

# A program with one workaround may still fail a later check, and need another.
MOST_WORKAROUNDS = 3
JUDGES: dict[str, Judge] = {"ucutlass": ucutlass, "cuda": cuda}


def _check_setup(
    workload: Workload, budget: Budget, client: Client | None, method: Method, program: str | None
) -> None:
    target_of(workload.hardware.gpu)
    method.require_author(bool(client), program is not None)
    if client:
        client.check(needs_prices=budget.max_cost_usd is not None, needs_grammar=method.constrain)
    if program is not None:
        _check_own_program(program, workload, method)
    find_nvcc(), find_cutlass()


def _check_own_program(text: str, workload: Workload, method: Method) -> None:
    """Refuses it before anything is built."""
    if method.language != "ucutlass":
        raise InputError("--program is a μCUTLASS program", "leave out --language")
    if failure := ladder.start(text, workload).failure:
        raise InputError(failure.describe(text, "--program"))


def _describe(workload: Workload, method: Method) -> tuple[dict[str, object], dict[str, object]]:
    """Returns the settings that a resumed run must keep, and the other facts that each attempt records."""
    bound = workload.bound(None)
    identity = {
        "problem": {"name": workload.problem.name, "digest": workload.problem.digest},
        "gpu": workload.hardware.gpu.name,
        "timing": "measured" if workload.hardware.present else "estimated",
        "precision_asked": workload.settings.precision,
        "tolerance": vars(workload.tolerance),
        "seed": workload.settings.seed,
        "language": method.language,
    }
    facts = {
        "category": category_of(workload.graph),
        "shape": shape_of(bound.work),
        "flops": bound.flops,
        "bytes": bound.bytes,
    }
    return identity, facts


def _plan(search: Search) -> Lowered | None:
    """Returns None, and logs the reason, if the language has no stage for the problem."""
    search.observer.status("planning")
    try:
        search.workload, planned = plan_with_workaround(search.workload)
    except Unplannable as error:
        verdict = Verdict("", failure=Failure.of("legal", error))
    else:
        search.bound = steering_bound(search.workload, planned)
        if planned.configs:
            return planned
        verdict = no_stage_verdict(planned)
    if not search.attempts:
        search.record(verdict, "planner")
    return None


def _own_failure(search: Search) -> Failure | None:
    """The failure of the planner's program, if it was tried and no program has been verified."""
    own = [attempt for attempt in search.attempts if attempt.author in ("planner", "tuner")]
    if search.best or not own or own[-1].flags or not own[-1].errors:
        return None
    return Failure.from_json(own[-1].errors[0])


def _start(search: Search, planned: Lowered, with_model: bool) -> str:
    """Verifies and tunes the planner's program. If it fails, a plan with a workaround is tried."""
    for number in range(MOST_WORKAROUNDS + 1):
        key, stopped, failure = f"mend {number}", "no_kernel", None
        if not search.folder.find(key):
            try:
                stopped = start_from_plan(search, planned, with_model)
                failure = _own_failure(search)
            except Exception as error:
                if search.best or isinstance(error, UcutlassError) or is_machine_fault(error):
                    raise
                failure = failure_from(error, "emulate")
                search.record(Verdict(format_program(planned.program), failure=failure), "planner")
            if number == MOST_WORKAROUNDS or not (failure and may_have_workaround(failure, search.workload)):
                break
        workaround = Workaround(**search.folder.once(key, "mend", functools.partial(_find, search, failure)))
        search.warn(workaround.note)
        if not workaround.helps:
            break
        search.workload, planned = plan_with_workaround(PatchedWorkload(search.workload, workaround))
    return stopped


def _find(search: Search, failure: Failure | None) -> dict[str, object]:
    assert failure
    search.observer.status("finding a plan that passes")
    return find_workaround(search.workload, failure, search.deadline)._asdict()


def _converse(dialogue: Dialogue) -> str:
    search, stopped = dialogue.search, "attempts"
    try:
        strategies.BY_NAME[search.method.strategy](dialogue)
    except Stop as stop:
        stopped = str(stop)
    tune_new_structures(search)
    if (best := search.best) and best.rank_ms and best.sol_ms:
        dialogue.remember("program", best.program, best.rank_ms / best.sol_ms)
    return stopped


def _keep_tuning(search: Search) -> None:
    """Stores the best program for the torch.compile back end, unless it has chosen types of its own."""
    draft, gpu = search.workload.draft, search.workload.hardware.gpu
    try:
        if (best := own_best(search)) and not best.chosen_types:
            tuned.remember(draft, parse(best.program), gpu.name, best.verified == "gpu")
    except OSError as error:
        search.warn(f"the tuning cannot be kept in {tuned.store()}: {error.strerror}")


def _search(search: Search, client: Client | None, probe: bool, program: str | None) -> str:
    method, present = search.method, search.workload.hardware.present
    planned = _plan(search) if method.language == "ucutlass" else None
    if method.language == "ucutlass" and planned is None:
        return "no_kernel"
    dialogue = Dialogue(search, client) if client and search.budget.attempts else None
    if dialogue and not present:
        search.observer.note("there is no GPU to measure on: the model will work from estimates")
    if dialogue and method.language == "cuda":
        search.observer.note(NO_SANDBOX)
    if dialogue and probe:
        dialogue.probe()

    search.restore_best()
    stopped = _start(search, planned, bool(dialogue)) if planned and method.planner else "attempts"
    if program is not None:
        stopped = try_own_program(search, program)
    if dialogue:
        stopped = _converse(dialogue)
    if planned and method.memory:
        _keep_tuning(search)
    if search.best and present:
        leave_slower_regions(search)
        search.time_beside(search.best, search.model_source, BASELINES)
    # Without a kernel, it still matters whether more budget could find one.
    return stopped if search.best or dialogue else "no_kernel"


def _finish(search: Search, stopped: str) -> Result:
    folder = search.folder
    folder.add_step(Step(f"stop {len(folder.steps)}", "stop", {"stopped": stopped}))
    result = Result.of(search, stopped)
    lines = "".join(f"- {line}\n" for line in summarize(result))
    program = f"\n```\n{result.attempt.program}```\n" if result.verified else ""
    report = f"# {result.problem}\n\n{lines}{program}"
    write_files(folder.path, {RESULT: to_json(result.to_json(), indent=2) + "\n", REPORT: report})
    return result


def optimize(
    workload: Workload,
    budget: Budget | None = None,
    client: Client | None = None,
    out: Path | None = None,
    observer: Observer | None = None,
    method: Method | None = None,
    *,
    resume: bool = False,
    probe: bool = True,
    program: str | None = None,
) -> Result:
    """Ctrl-C ends the run with the best result so far.

    With `resume`, the run in `out` goes on until `budget` is spent, counting what it has spent already.
    A caller that has seen the client work can turn off `probe`, the small call that checks it.
    A `program` of the caller's own is tried and tuned after the planner's.
    """
    budget, observer, method = budget or Budget(), observer or Observer(), method or Method()
    path = choose_folder(out, workload.problem.name, resume)
    _check_setup(workload, budget, client, method, program)
    with open_run(path, *_describe(workload, method), observer.logged) as folder:
        if resume:
            found = f"{len(folder.attempts)} attempts" if folder.steps else "no run, so a new one starts"
            observer.note(f"{path} holds {found}")
        if client is None and any(step.tokens for step in folder.steps):
            observer.note("the run has used a model, and goes on without one: repeat --model and its flags")
        asked = {"method": method.to_json(), "budget": vars(budget), "model": client and client.to_json()}
        folder.add_step(Step(f"start {len(folder.steps)}", "start", {**folder.context, **asked}))
        search = Search(workload, budget, method, JUDGES[method.language], folder, observer)
        try:
            return _finish(search, _search(search, client, probe, program))
        except KeyboardInterrupt:
            search.restore_best()
            return _finish(search, "interrupted")
        except (InputError, SetupError) as error:
            if search.best is None:
                raise
            _finish(search, "error")
            raise type(error)(f"{error.message}\nThe best kernel so far is in {path}", error.hint) from None
