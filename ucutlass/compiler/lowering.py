"""Checks a program, and lowers it to kernel sources and a launch plan. Compiles nothing, needs no torch."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Mapping, Set
from dataclasses import dataclass, replace
from importlib import resources
from typing import Any

from ucutlass.codegen.cost import StageCost
from ucutlass.codegen.encoding import encode_argument, encode_tensor, encode_torch_op
from ucutlass.codegen.layouts import PackedLayout
from ucutlass.codegen.template import Context, Read, Template
from ucutlass.compiler.gathers import Choice, fused_gathers
from ucutlass.compiler.rivals import best_template
from ucutlass.compiler.slices import Slices
from ucutlass.compiler.targets import target_row, typical_gpu
from ucutlass.compiler.uses import Uses
from ucutlass.errors import ProgramError
from ucutlass.gpus import Gpu
from ucutlass.language import ir
from ucutlass.language.kinds.map import Output, helper_map
from ucutlass.language.layouts import contiguous, reshaped
from ucutlass.language.precisions import least_exact
from ucutlass.language.printer import format_stage
from ucutlass.language.stages import Typed, TypedStage
from ucutlass.language.terms import Term
from ucutlass.language.types import check_types
from ucutlass.runtime.plan import Launch, LaunchPlan, Source, TensorInput, TorchCall, code_lines, new_tensors


@dataclass(frozen=True)
class Scheduled:
    """A stage with its template and configuration. It is one launch of the plan, of the source `kernel`.

    `serves` names the program's stage that this is, or that it helps as a copy before or a reduction after.
    One that `is_constant` reads only weights, and runs again only if they change.
    """

    stage: TypedStage
    template: Template[Any, Any]
    config: Any
    context: Context
    kernel: str
    serves: str
    is_helper: bool
    is_constant: bool

    def cost(self, gpu: Gpu) -> StageCost:
        cost = self.template.cost(self.stage, self.config, gpu)
        if gather := self.context.gather:
            cost = gather.cost(cost, self.stage, self.config.options, self.context.typed, gpu)
        return replace(cost, kind="copy" if self.context.is_copy else cost.kind, serves=self.serves)


@dataclass(frozen=True)
class Lowered:
    """`scheduled` is in the order of the plan's launches.

    The stages that are `absorbed` have no launch: concatenations whose parts are stored in place, and rows
    that a GEMM gathers. `wholes` gives the concatenation that holds each tensor which lies in a slice.
    """

    typed: Typed
    scheduled: tuple[Scheduled, ...]
    plan: LaunchPlan
    builds: Mapping[str, Source]
    absorbed: Mapping[str, Scheduled]
    wholes: Mapping[str, str]

    @property
    def sources(self) -> dict[str, str]:
        """The C++ of each kernel, by the name that `builds` and the plan have for it."""
        return {name: source.code for name, source in self.builds.items()}

    @property
    def program(self) -> ir.Program:
        return self.typed.program

    @functools.cached_property
    def stages(self) -> dict[str, Scheduled]:
        """The program's own stages by name, without the helpers that the compiler has added."""
        own = {each.serves: each for each in self.scheduled if not each.is_helper} | dict(self.absorbed)
        return {name: own[name] for name in self.typed.stages}

    @property
    def configs(self) -> dict[str, Any]:
        return {name: each.config for name, each in self.stages.items()}

    @property
    def precision(self) -> str | None:
        """The least exact mode of any stage. A stage without one computes in fp32."""
        return least_exact(stage.precision or "fp32" for stage in self.typed.stages.values())

    @property
    def launches(self) -> int:
        """How many of our kernels a call launches, once the weights are packed."""
        return sum(each.template.launches(each.config) for each in self.scheduled if not each.is_constant)


@functools.cache
def headers() -> dict[str, str]:
    files = sorted(resources.files("ucutlass").joinpath("cuda").iterdir(), key=lambda file: file.name)
    return {file.name: file.read_text(encoding="utf-8") for file in files if file.name.endswith(".cuh")}


class _Lowering:
    """Builds the plan step by step. Its `typed` gains the tensors and dimensions that kernels add.

    The tensors `apart` lie in no concatenation. `misfits` collects those that should not have.
    """

    def __init__(self, uses: Uses, apart: Set[str]) -> None:
        typed = uses.typed
        program, self.target = typed.program, target_row(typed.program.target)
        self.types, self.strides, self.roots = dict(typed.types), dict(typed.strides), dict(typed.roots)
        self.typed = replace(typed, types=self.types, strides=self.strides, roots=self.roots)
        self.steps: list[Launch | TorchCall] = []
        self.step_reads: list[set[str]] = []
        self.sources: dict[str, Source] = {}
        self.kernels: dict[str, str] = {}
        self.scheduled: list[Scheduled] = []
        # For each packed tensor that is up to date, the tensor that it stands for.
        self.packed: dict[str, str] = {}

        # It gains the packed layouts of weights.
        self.origins, self.exposed = dict(typed.weights.origins), typed.weights.exposed
        self.may_write = bool(typed.fallbacks) or any(stage.updates for stage in typed.stages.values())

        self.gpu, self.uses = typical_gpu(program.target), uses
        self.absorbed, self.misfits = dict[str, Scheduled](), set[str]()
        self.choose_templates()
        packed = {name for name, layouts in self.wanted.items() if all(layouts)}
        self.slices = Slices(uses, self.gpu, apart, packed)
        self.unaligned = self.slices.unaligned()
        for original, place in self.slices.places.items():
            for name in uses.synonyms(original):
                self.strides[name] = self.slices.strides(place, self.types[name].shape)
        if self.slices.places:
            self.choose_templates()

    def choose_templates(self) -> None:
        """Also finds the layouts in which they read each tensor."""
        typed, program, self.choices = self.typed, self.typed.program, dict[str, Choice]()
        for stage in typed.stages.values():
            # A stage that no template accepts is reported when it is lowered.
            with contextlib.suppress(ProgramError):
                self.choices[stage.name] = Choice(stage, best_template(self.target, stage, typed, self.gpu))
        self.gathered = dict(fused_gathers(typed, self.uses, self.choices, self.target, self.gpu))
        for readers in self.gathered.values():
            self.choices |= readers
        self.reads = {name: list(x.template.reads(x.stage, typed)) for name, x in self.choices.items()}
        ops = (op for op in program.statements if isinstance(op, ir.TorchOp))
        plain = map(Read, ir.names_read((program.returns, *(op.arguments for op in ops))))
        self.wanted: dict[str, list[PackedLayout | None]] = defaultdict(list)
        for read in (*(read for reads in self.reads.values() for read in reads), *plain):
            if (layout := None if read.view else read.layout) not in self.wanted[read.tensor]:
                self.wanted[read.tensor].append(layout)

    def root(self, name: str) -> str:
        return self.roots.get(name, name)

    def declare(self, tensor: ir.Tensor, new_dim: tuple[str, int]) -> None:
        program = replace(self.typed.program, dims=(*self.typed.program.dims, new_dim))
        self.typed = replace(self.typed, program=program)
        self.types[tensor.name] = tensor.type
        self.strides[tensor.name] = contiguous(program.extents(tensor.type.shape))

    def add_torch_op(self, op: ir.TorchOp) -> None:
        params = sorted(self.origins.get(op.results[0].name, ()))
        self.steps.append(
            {**encode_torch_op(op, dict(self.typed.program.dims), self.typed.read), "once": params}
        )
        # A slice that no step reads must not keep its concatenation alive.
        slices = (r.name for r in op.results if self.uses.original(r.name) in self.slices.places)
        self.step_reads.append({*ir.names_read(op.arguments) & self.types.keys(), *params, *slices})

    def add_view(self, read: Read) -> None:
        view = ir.Tensor(read.viewed, ir.TensorType(self.types[read.tensor].dtype, read.view))
        self.declare(view, read.new_dim)
        extents, self.roots[view.name] = self.typed.program.extents, self.root(read.tensor)
        before = extents(self.types[read.tensor].shape), self.strides[read.tensor]
        self.strides[view.name] = reshaped(*before, extents(read.view)) or self.strides[view.name]
        sizes = tuple(ir.Number(-1) if dim == read.new_dim[0] else ir.size_of((dim,)) for dim in read.view)
        self.add_torch_op(ir.TorchOp((view,), "reshape.default", (ir.Name(read.tensor), sizes)))

    def add_copy(self, name: str, layout: PackedLayout, reader: ir.Stage) -> None:
        type = self.types[name]
        load = Term("load", shape=type.shape, name=name)
        action = (
            f"{'Splits' if layout.split else 'Copies'} {type.dtype} into aligned rows of {layout.element}"
        )
        comment = f"{action}{', transposed' * layout.transposed}."
        context = Context(self.typed, {name: [layout]}, self.may_write, comment, is_copy=True)
        self.add_stage(helper_map(Output(name, type, load), load, reader), context, reader.name)

    def add_stage(
        self,
        stage: TypedStage,
        context: Context,
        helps: str | None = None,
        template: Template[Any, Any] | None = None,
    ) -> None:
        template = template or self.target.template_for(stage)
        config = template.choose(stage, context, self.gpu)
        for read in () if helps else self.reads[stage.name]:
            if read.view:
                self.add_view(read)
            if read.layout and read.stored not in self.packed:
                self.add_copy(read.viewed, read.layout, stage.node)
        label, launch, unit, finish, prepare = template.emit(stage, config, context)
        slices = self.slices.redirect(launch)
        self.misfits.update(self.slices.misfits(launch, self.typed, template.stores_slices))
        if prepare:
            self.add_stage(prepare[1], replace(context, is_copy=True), helps or stage.name, prepare[0])

        source = unit.source(self.target.arch, self.target.nvcc_flags)
        # Repeated layers differ in nothing but their comments.
        kernel = self.kernels.setdefault(
            "\n".join(code_lines(source.code)), f"{label}_{len(self.sources)}.cu"
        )
        self.sources.setdefault(kernel, source)
        reads, results = [item["name"] for item in launch["operands"]], [r["name"] for r in launch["results"]]
        # A map of positions alone reads nothing, and is as constant as its source.
        origins = [self.origins.get(self.root(name)) for name in reads or results]
        is_kept = not (slices or self.exposed.intersection(map(self.root, results)))
        is_constant = bool(origins) and None not in origins and is_kept
        params = sorted(set().union(*filter(None, origins))) if is_constant else []
        self.origins |= {name: frozenset(params) for name in results if is_constant}
        self.steps.append(
            {**launch, "kernel": kernel, "stage": helps or stage.name, "once": params, "release": []}
        )
        self.step_reads.append({*reads, *params, *stage.updates, *slices})
        self.scheduled.append(
            Scheduled(stage, template, config, context, kernel, helps or stage.name, bool(helps), is_constant)
        )

        offered = (Read(name, layout) for name in stage.values for layout in context.wanted[name] if layout)
        self.packed |= {read.stored: read.tensor for read in offered if read.stored in results}
        if stage.updates:
            self.forget_copies()
        for alias, name in stage.aliases.items():
            result = ir.Tensor(alias, self.types[name])
            self.add_torch_op(ir.TorchOp((result,), "alias.default", (ir.Name(name),)))
        if finish:
            for partials in finish.partials:
                self.declare(partials, finish.new_dim)
            after = replace(context, typed=self.typed, comment=finish.comment, gather=None)
            self.add_stage(finish.stage, after, stage.name)

    def forget_copies(self) -> None:
        """Drops packed copies after an op that may overwrite any tensor.

        A result that was stored only in its packed layout is out of the op's reach.
        """
        declared = {
            result["name"] for step in self.steps for result in (*step["results"], *new_tensors(step))
        }
        declared |= {tensor.name for tensor in self.typed.program.tensors}
        self.packed = {name: tensor for name, tensor in self.packed.items() if tensor not in declared}

    def add_concatenation(self, name: str) -> None:
        """Stores the parts that are not in place yet."""
        whole = self.slices.absorbed[name]
        for number, (part, place) in enumerate(self.slices.copies[name]):
            stored, dim = f"{name}:part{number}", f"{name}:length{number}"
            stage = whole.stage_of(part, stored, dim, self.typed)
            self.declare(ir.Tensor(stored, stage.outputs[0].type), (dim, part.length.at(self.typed.program)))
            self.slices.places[stored] = place
            self.strides[stored] = self.strides[place.whole]
            comment = f"Stores {part.source or 'a part'} in its slice of {name}."
            self.add_stage(stage, Context(self.typed, self.wanted, self.may_write, comment), name)
        if name in self.slices.places:
            self.add_torch_op(self.slices.view(name))

    def add_own_stage(self, node: ir.Stage) -> None:
        name, stage = node.name, self.typed.stages[node.name]
        stage, template, gather = self.choices.get(name) or Choice(stage, self.target.template_for(stage))
        comment = format_stage(node)
        context = Context(self.typed, self.wanted, self.may_write, comment, False, self.unaligned, gather)
        if name not in self.slices.absorbed and name not in self.gathered:
            self.add_stage(stage, context, None, template)
            return
        config = template.choose(stage, context, self.gpu)
        self.absorbed[name] = Scheduled(stage, template, config, context, "", name, False, False)
        if name in self.slices.absorbed:
            self.add_concatenation(name)

    def add_statement(self, statement: ir.Statement) -> None:
        if isinstance(statement, ir.Stage):
            self.add_own_stage(statement)
            return
        self.add_torch_op(statement)
        if not self.typed.is_view(statement) and statement.results[0].name not in self.origins:
            self.forget_copies()

    def plan(self) -> LaunchPlan:
        """Each step releases the buffers that it is the last to read, for later steps to reuse."""
        program = self.typed.program
        needed = ir.names_read(program.returns)
        for step, reads in zip(reversed(self.steps), reversed(self.step_reads), strict=True):
            step["release"] = sorted(reads - needed)
            needed = needed - {result["name"] for result in step["results"]} | reads
        dims = dict(program.dims)
        return {
            "inputs": [
                TensorInput(**encode_tensor(item))
                if isinstance(item, ir.Tensor)
                else {"name": item.name, "value": encode_argument(item.value, dims)}
                for item in program.inputs
            ],
            "params": [{**encode_tensor(param), "attribute": param.attribute} for param in program.params],
            "arch": program.target.arch,
            "runs_on": sorted(map(list, self.target.runs_on)),
            "pinned": {},
            "above_one": [],
            "steps": self.steps,
            "returns": [name.name for name in program.returns],
        }


def lower(program: ir.Program) -> Lowered:
    """Raises ProgramError, with all the errors that can be found, for a program that breaks a rule."""
    typed, errors = check_types(program)
    uses, apart = Uses(typed), set[str]()
    while True:
        lowering = _Lowering(uses, apart)
        for statement in typed.program.statements:
            with ProgramError.noted_in(errors):
                lowering.add_statement(statement)
        ProgramError.raise_any(errors)
        # Only a kernel's launch shows whether it can use a slice as it lies.
        if lowering.misfits <= apart:
            break
        apart |= lowering.misfits
    wholes = {name: place.whole for name, place in lowering.slices.places.items()}
    return Lowered(
        typed, tuple(lowering.scheduled), lowering.plan(), lowering.sources, lowering.absorbed, wholes
    )
